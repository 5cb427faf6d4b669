// Whether a target has a kernel for a node, and why not.
#ifndef ONNXOPT_PASSES_TARGETS_KERNEL_MATCH_H_
#define ONNXOPT_PASSES_TARGETS_KERNEL_MATCH_H_

#include <cstdint>
#include <optional>
#include <string>

#include "onnxopt/graph.h"
#include "onnxopt/shapes.h"
#include "passes/targets/target_table.h"

namespace onnxopt {

// In the order in which they are checked, so a later one is nearer to a match.
enum class Obstacle : uint8_t {
  kNone,
  kHostOnly,  // A string, or no tensor.
  kNoKernel,
  kOpset,
  kType,
  kRank,
  kSize,
  kAttribute,
  kNotConstant,
  kDataDependentSize,
};

struct KernelMatch {
  const KernelRule* rule =
      nullptr;  // Null for control flow and for a function claimed by its body.
  Obstacle obstacle = Obstacle::kNone;
  // Names no node and no value, so that the nodes with one cause have one message.
  std::string message;

  bool ok() const { return obstacle == Obstacle::kNone; }
};

// With `opset`, answers as if the model imported that version of the node's domain.
KernelMatch MatchKernel(const TargetTable& target, const Node& node, const Shapes& shapes,
                        std::optional<int> opset = std::nullopt);

// The same as a provider of ONNX Runtime answers, from `ops` of the target.
// It keeps sequences on the GPU, and may lack control flow.
KernelMatch MatchProviderKernel(const TargetTable& target, const OpTable& ops, const Node& node,
                                const Shapes& shapes = Shapes());

// How a node on a GPU reads `slot`, under the rule that it matched.
Access GpuAccess(const KernelRule* rule, const Node& node, int slot);

// What inference found, or else what the file declares.
DType ElementTypeOf(const Value& value, const Shapes& shapes);
// Strings, sequences, maps and optionals.
bool IsHostOnly(const Value& value, const Shapes& shapes);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_TARGETS_KERNEL_MATCH_H_
