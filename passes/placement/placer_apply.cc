// Writing a solution of the cut problem into the model.
#include <algorithm>

#include "absl/strings/str_cat.h"
#include "ir/support/text.h"
#include "onnxopt/op.h"
#include "passes/placement/placer.h"
#include "passes/placement/stages.h"
#include "passes/targets/reasons.h"

namespace onnxopt {

std::string Placer::ReasonFor(const Node& node) const {
  const NodeChoice& choice = choices_[node.id()];
  if (choice.pin != nullptr) {
    return absl::StrCat(reason::kPinnedPrefix, Printable(choice.pin->pin.ToString()));
  }
  const bool min_cost = targets_.placement() == Placement::kMinCost;
  if (node.plan.side == Side::kGpu) {
    if (IsControlFlow(node)) return "control flow with GPU work";
    return min_cost ? "cheaper on the GPU" : "it has a kernel";
  }
  if (targets_.primary() == nullptr) return reason::kNoGpuTarget;
  const Role role = roles_[node.id()];
  if (role == Role::kWithItsInputs) return reason::kInputsOnHost;
  if (role != Role::kData) return reason::kShapeArithmetic;
  if (choice.candidate.target == nullptr) return choice.candidate.match.message;
  if (IsControlFlow(node)) return reason::kControl;
  if (HandsOn(node)) return reason::kHandsOn;
  return min_cost ? reason::kCheaper : reason::kPacked;
}

// Returns whether anything in the graph is on the GPU.
bool Placer::ApplyToGraph(const Graph& graph, const Solution& solution) const {
  const auto set_reads = [&](Node& node) {
    node.plan = {};
    for (const int vertex : slot_vertices_[node.id()]) {
      const bool on_gpu = vertex != kNoVertex && solution.sides[vertex] == Side::kGpu;
      const Access bytes = on_gpu ? Access::kGpu : Access::kHost;
      node.plan.reads.push_back(vertex == kNoVertex ? Access::kShape : bytes);
    }
    return std::ranges::count(node.plan.reads, Access::kGpu) > 0;
  };
  ForEachValue(graph, [&](Value& value) {
    value.plan = {};
    value.plan.side = solution.sides[writers_[value.id()]];
  });
  bool any_on_gpu = set_reads(graph.return_node());
  for (Node& node : graph.nodes()) {
    const NodeChoice& choice = choices_[node.id()];
    const int vertex = node_vertices_[node.id()];
    bool on_gpu = set_reads(node) || (vertex != kNoVertex && solution.sides[vertex] == Side::kGpu);
    for (const Graph* subgraph : node.subgraphs()) on_gpu |= ApplyToGraph(*subgraph, solution);
    any_on_gpu |= on_gpu;

    node.plan.side = on_gpu ? Side::kGpu : Side::kHost;
    if (choice.pin != nullptr) node.plan.side = choice.pin->side;
    const Target* target = choice.candidate.target ? choice.candidate.target : targets_.primary();
    node.plan.target = node.plan.side == Side::kGpu ? target->name() : kCpuTarget;
    node.plan.reason = ReasonFor(node);
  }
  return any_on_gpu;
}

std::vector<double> Placer::Apply(const Solution& solution) const {
  ApplyToGraph(model_.graph(), solution);
  for (Node* node : solution.evicted) node->plan.reason = reason::kMemory;

  ModelPlan& plan = model_.plan;
  plan = {.stage = Stage::kAssigned, .state = std::move(plan.state)};
  plan.estimated_us = solution.estimated_us;
  if (targets_.primary() != nullptr) plan.vendor = targets_.primary()->vendor();
  for (const Target* target : targets_.gpus()) plan.targets.push_back(target->name());
  for (const ResolvedPin& pin : targets_.pins()) {
    if (pin.target != nullptr && std::ranges::count(plan.targets, pin.target->name()) == 0) {
      plan.targets.push_back(pin.target->name());
    }
  }
  if (targets_.gpu_count() == 1) return {};
  return SplitIntoStages(model_, targets_, options_, *bound_, solution.room);
}

}  // namespace onnxopt
