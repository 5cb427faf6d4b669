// The table of host kernels. A new operator is one entry in its family's file under kernels/.
#ifndef ONNXOPT_RUNTIME_CPU_REGISTRY_H_
#define ONNXOPT_RUNTIME_CPU_REGISTRY_H_

#include <initializer_list>
#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "runtime/cpu/call.h"

namespace onnxopt {
class Shapes;
}  // namespace onnxopt

namespace onnxopt::cpu {

// What an operator's first input may hold.
inline constexpr unsigned kFloats = 1 << 0;
inline constexpr unsigned kIntegers = 1 << 1;
inline constexpr unsigned kBooleans = 1 << 2;
inline constexpr unsigned kStrings = 1 << 3;
inline constexpr unsigned kComplex = 1 << 4;
inline constexpr unsigned kContainers = 1 << 5;  // Sequences, optionals and maps, in any slot.
inline constexpr unsigned kNumbers = kFloats | kIntegers;
inline constexpr unsigned kTensors = kNumbers | kBooleans | kStrings | kComplex;
// The kernel calls Call::Allocate or KernelContext::SetOutput itself. Any other kernel finds its
// outputs allocated, and is not run when all of them are empty.
inline constexpr unsigned kOwnOutputs = 1 << 6;
inline constexpr unsigned kVariadic = 1 << 7;  // No input may be omitted.

using Prepared = absl::StatusOr<std::unique_ptr<KernelState>>;

struct Operator {
  std::string_view name;  // "domain::Op" outside ONNX's own domain.
  absl::Status (*run)(Call&);
  unsigned flags;
  int required_inputs = 1;
  // Called once a node. Refuses attribute values that `run` does not handle, and returns null or
  // what Call::prepared() will give.
  Prepared (*prepare)(const Node&, const Shapes&) = nullptr;
};

using Operators = absl::Span<const Operator>;

// Refuses the node unless its string attribute `key` is absent or one of `known`.
absl::Status CheckChoice(const Node& node, std::string_view key,
                         std::initializer_list<std::string_view> known);

// Refuses a fused call that is a GPU's. `sim` runs the body of that, as a check on the fusion.
absl::Status CheckHostCall(const Node& call);

Operators AttentionOperators();
Operators BinaryOperators();
Operators CastOperators();
Operators ConvolutionOperators();
Operators DetectionOperators();
Operators DeterminantOperators();
Operators EinsumOperators();
Operators FusedMatMulOperators();
Operators FusedRowOperators();
Operators GatherOperators();
Operators GeneratorOperators();
Operators MatMulOperators();
Operators MlFeatureOperators();
Operators MlSvmOperators();
Operators MlTreeOperators();
Operators MovementOperators();
Operators NormalizationOperators();
Operators PoolOperators();
Operators QuantizeOperators();
Operators RandomOperators();
Operators RecurrentOperators();
Operators ReduceOperators();
Operators RegexOperators();
Operators ResizeOperators();
Operators SamplingOperators();
Operators SelectionOperators();
Operators SequenceOperators();
Operators SignalOperators();
Operators TextOperators();
Operators UnaryOperators();
Operators UniqueOperators();
Operators WriteRowsOperators();

}  // namespace onnxopt::cpu

#endif  // ONNXOPT_RUNTIME_CPU_REGISTRY_H_
