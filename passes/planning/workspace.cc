#include "passes/planning/workspace.h"

#include <algorithm>

#include "ir/ops/state.h"
#include "onnxopt/cost.h"
#include "passes/fusion/fused.h"
#include "passes/planning/binding.h"

namespace onnxopt {

int64_t WorkspaceBytes(const Node& node, const Shapes& shapes) {
  // A share of the operands that stand in the arena, so that it never dominates the arena.
  constexpr double kShare = 1.0 / 8;
  constexpr double kMost = 4 << 20;
  constexpr int64_t kLeastUseful = 16 << 10;
  // For the parts into which a long cache is split.
  constexpr int64_t kForCaches = 1 << 20;
  if (IsPlanOp(node, kAttendOp) ||
      (FusedKindOf(node) == FusedKind::kAttention && !node.graph().model().plan.state.empty()))
    return kForCaches;
  if (!EstimateWork(node, shapes).dense) return 0;
  double operands = 0;
  for (absl::Span<Value* const> values : {node.inputs(), node.outputs()}) {
    for (const Value* value : values) {
      if (value != nullptr && shapes[*value].source != Source::kWeights) {
        operands += EstimateBytes(shapes[*value]);
      }
    }
  }
  const auto bytes = static_cast<int64_t>(std::min(kMost, operands * kShare));
  return bytes < kLeastUseful ? 0 : bytes / kArenaAlignment * kArenaAlignment;
}

}  // namespace onnxopt
