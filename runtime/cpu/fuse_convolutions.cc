#include "runtime/cpu/fuse_convolutions.h"

#include <algorithm>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "ir/ops/cost.h"
#include "passes/fusion/outline.h"
#include "passes/fusion/patterns.h"
#include "runtime/cpu/onednn.h"

namespace onnxopt {
namespace {

bool IsWorthFusing(const Node& node, const Shapes& shapes) {
  if (!node.Is("Conv") || node.input(0) == nullptr || node.input(1) == nullptr) return false;
  const Tensor* weights = node.input(1)->constant();
  return weights != nullptr && node.input(0) != node.input(1) && weights->rank() >= 3 &&
         weights->rank() <= 5 && cpu::ComputeType(weights->dtype()) == DType::kFloat32 &&
         EstimateWork(node, shapes).flops >= 2 * cpu::kLeastConvolutionWork;
}

// A call's weights are constant and its other operands are vectors or scalars, so the result of
// another call can only be its image or its residual.
bool ReadsAnyLayout(const Use& use) { return FusedKindOf(*use.node) == FusedKind::kConv; }

}  // namespace

absl::Status FuseCpuConvolutions(Model& model) {
  bool convolves = false;
  bool has_calls = false;
  ForEachNode(model.graph(), [&](const Node& node) {
    convolves |= node.Is("Conv");
    has_calls |= FusedKindOf(node).has_value();
  });
  if (!convolves || has_calls) return absl::OkStatus();

  ASSIGN_OR_RETURN(const Shapes shapes, InferShapes(model));
  std::vector<FusedGroup> groups;
  absl::flat_hash_set<const Node*> taken;
  ForEachGraph(model.graph(), [&](Graph& graph) {
    const MatchScope scope(graph, shapes, [&](const Node& node) { return !taken.contains(&node); });
    for (Node& node : graph.nodes()) {
      if (!IsWorthFusing(node, shapes)) continue;
      const std::optional<ProductMatch> match = MatchProduct(node, scope);
      if (!match) continue;
      taken.insert(match->nodes.begin(), match->nodes.end());
      groups.push_back({FusedKind::kConv, match->nodes, {match->result}});
    }
  });
  OutlineGroups(model, groups);

  ForEachNode(model.graph(), [&](const Node& node) {
    if (FusedKindOf(node) == FusedKind::kConv &&
        std::ranges::all_of(node.output()->uses(), ReadsAnyLayout)) {
      node.output()->plan.layout = Layout::kChannelsLast;
    }
  });
  return absl::OkStatus();
}

}  // namespace onnxopt
