#include "passes/report/regions.h"

#include <algorithm>

#include "onnxopt/edit.h"
#include "onnxopt/op.h"

namespace onnxopt {
namespace {

int Highest(absl::Span<Value* const> values, const std::vector<int>& levels) {
  int level = 0;
  for (const Value* value : values) {
    if (value != nullptr) level = std::max(level, levels[value->id()]);
  }
  return level;
}

void AssignRegions(const Graph& graph, int lowest, std::vector<int>& levels,
                   std::vector<std::optional<int>>& regions) {
  for (const Node& node : graph.nodes()) {
    int level = std::max(lowest, Highest(node.inputs(), levels));
    const Standing standing = StandingOf(node);
    if (!IsCopy(node) && !IsHostWait(node) && standing != Standing::kShapeArithmetic &&
        standing != Standing::kUnassigned) {
      level += static_cast<int>((level % 2 == 1) != (node.plan.side == Side::kGpu));
      regions[node.id()] = level;
    }
    const int start = level;
    for (const Graph* subgraph : node.subgraphs()) {
      AssignRegions(*subgraph, start, levels, regions);
      level = std::max(level, Highest(subgraph->outputs(), levels));
    }
    for (const Value* output : node.outputs()) {
      if (output != nullptr) levels[output->id()] = level;
    }
  }
}

}  // namespace

std::vector<std::optional<int>> FindRegions(const PlanView& view) {
  std::vector<int> levels(view.model->value_id_limit());
  std::vector<std::optional<int>> regions(view.model->node_id_limit());
  AssignRegions(view.model->graph(), 0, levels, regions);
  return regions;
}

IssueOrder::IssueOrder(const PlanView& view) : spans_(view.model->node_id_limit()) {
  Number(view.model->graph(), 0);
}

int IssueOrder::Number(const Graph& graph, int next) {
  for (const Node& node : graph.nodes()) {
    const int first = next++;
    for (const Graph* subgraph : node.subgraphs()) next = Number(*subgraph, next);
    spans_[node.id()] = {first, next - 1};
  }
  spans_[graph.return_node().id()] = {next - 1, next - 1};
  return next;
}

std::pair<int, int> IssueOrder::LiveRange(const Value& value) const {
  const Node* writer = value.producer() != nullptr ? value.producer() : value.graph().parent();
  std::pair<int, int> range = writer != nullptr ? spans_[writer->id()] : std::pair(0, 0);
  for (const Use use : value.uses()) {
    if (use.slot < std::ssize(use.node->plan.reads) && use.access() == Access::kShape) continue;
    range.second =
        std::max(range.second, spans_[AncestorIn(value.graph(), *use.node)->id()].second);
  }
  return range;
}

}  // namespace onnxopt
