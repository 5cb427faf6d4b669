// Which nodes compute sizes, counters and conditions rather than data.
#ifndef ONNXOPT_PASSES_PLACEMENT_SHAPE_ARITHMETIC_H_
#define ONNXOPT_PASSES_PLACEMENT_SHAPE_ARITHMETIC_H_

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "passes/targets/target_set.h"

namespace onnxopt {

// What the options and the targets leave open for one node.
struct NodeChoice {
  const ResolvedPin* pin = nullptr;
  Candidate candidate;

  bool pinned_to(Side side) const { return pin != nullptr && pin->side == side; }
  bool may_use_gpu() const { return candidate.target != nullptr && !pinned_to(Side::kHost); }
};

enum class Role : uint8_t {
  kData,
  kShapeArithmetic,  // Small, and follows only from shapes, counters, conditions and constants.
  kHostConstant,     // Small, follows from constants alone, and the host needs it.
  kWithItsInputs,    // Data that ONNX Runtime's rule keeps on the CPU all the same.
};

// The result and `choices` are by Node::id(). With `as_onnx_runtime`, the nodes that are not
// Role::kData are those that ONNX Runtime takes back from a GPU provider.
std::vector<Role> FindRoles(const Model& model, const Shapes& symbolic,
                            absl::Span<const NodeChoice> choices, bool as_onnx_runtime);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_PLACEMENT_SHAPE_ARITHMETIC_H_
