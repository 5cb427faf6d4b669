// Finds nodes that a target can run in place of one that it cannot.
#ifndef ONNXOPT_PASSES_LEGALIZE_CURE_H_
#define ONNXOPT_PASSES_LEGALIZE_CURE_H_

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "onnxopt/builder.h"
#include "onnxopt/target.h"
#include "passes/legalize/integers.h"

namespace onnxopt {

using HasKernel = absl::FunctionRef<bool(const Node&, const Shapes&)>;

struct Cure {
  Body body;
  bool widens = false;  // Otherwise it expands the operator.
  Whole whole = Whole::kNo;
};
using Cures = std::vector<std::pair<Node*, Cure>>;

// Changes nothing. Every node of the body has a kernel or is shape arithmetic. An error says why
// the node's expansion is of no use.
absl::StatusOr<Cure> FindCure(const Node& node, const Shapes& shapes, HasKernel has_kernel);

// Puts each body in the place of its node.
void ApplyCures(const Cures& cures, Namer& namer);

// The operators that legalize would put in the node's place, as "Abs, Add, Div".
std::optional<std::string> DescribeCure(const Node& node, const Shapes& shapes,
                                        HasKernel has_kernel);

// Whether a target has ONNX's operator `op` at `opset`, for inputs of these types.
bool HasKernelFor(const TargetSet& targets, int opset, std::string op,
                  absl::Span<const DType> inputs);

// The value of which this is another shape, or else itself.
const Value* Unviewed(const Value* value);

// The node's results follow from weights alone, or are a few sizes: it needs no GPU kernel.
bool BelongsOnHost(const Node& node, const Shapes& shapes);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_LEGALIZE_CURE_H_
