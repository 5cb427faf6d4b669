// The nodes that do the work stand in a line, in the model's order, and the line is cut into one
// stage for each GPU. All else goes with a neighbour: a view with its writer, what follows from
// weights and sizes with its first reader, and state with the node that reads it.
#include "passes/placement/stages.h"

#include <algorithm>
#include <ranges>

#include "absl/container/flat_hash_set.h"
#include "ir/ops/state.h"
#include "ir/support/text.h"
#include "onnxopt/cost.h"
#include "onnxopt/op.h"
#include "passes/placement/boundaries.h"
#include "passes/placement/line_cuts.h"
#include "passes/placement/ties.h"

namespace onnxopt {
namespace {

constexpr int kNone = -1;
constexpr int64_t kLeastTellingBytes = 256;  // Smaller weights are shared by chance.

// It labels the model twice, in the fields that hold GPUs: first with places in the line, to learn
// what crosses each, and then with the GPUs themselves.
class Stager {
 public:
  Stager(Model& model, const TargetSet& targets, const Options& options, const Shapes& shapes)
      : model_(model),
        targets_(targets),
        options_(options),
        shapes_(shapes),
        costs_(targets.costs(), shapes),
        labels_(model.node_id_limit(), kNone),
        weight_places_(model.value_id_limit(), kNone) {
    for (const StatePair& pair : model.plan.state) {
      state_.insert(pair.input);
      state_.insert(pair.output);
    }
  }

  std::vector<double> Run(absl::Span<const double> room) {
    int last = 0;
    Number(model_.graph(), /*mirrors=*/false, last);
    Spread(/*heeds_io=*/false);
    const std::vector<LinePlace> line = Describe();
    const int stages = options_.gpus.value_or(1);
    const std::vector<int> gpus = CutLine(line, stages, room, targets_.costs().copy_gb_per_s);

    ForEachNode(model_.graph(), [&](const Node& node) {
      int& label = labels_[node.id()];
      label = PinnedGpu(node).value_or(label != kNone ? gpus[label] : kNone);
    });
    Spread(/*heeds_io=*/true);
    std::vector<double> taken(targets_.gpu_count());
    for (size_t place = 0; place < line.size(); ++place) taken[gpus[place]] += line[place].bytes;
    return taken;
  }

 private:
  std::optional<int> PinnedGpu(const Node& node) const {
    const ResolvedPin* pin = targets_.PinOf(node);
    return pin != nullptr ? pin->gpu : std::nullopt;
  }

  bool IsState(const Value& value) const {
    return value.graph().parent() == nullptr && state_.contains(value.name);
  }

  // The place of the first node that reads one of this node's larger weights.
  int PlaceOfWeights(const Node& node) const {
    for (const Value* input : node.inputs()) {
      if (input != nullptr && weight_places_[input->id()] != kNone)
        return weight_places_[input->id()];
    }
    return kNone;
  }

  // A branch that reads the weights of an earlier one, as in a merged decoder, `mirrors` it: it
  // takes that one's places, so that no weight is needed on two GPUs.
  void Number(const Graph& graph, bool mirrors, int& last) {
    for (const Node& node : graph.nodes()) {
      const int before = last;
      for (const Graph* body : node.subgraphs()) {
        const bool repeats =
            body != node.subgraphs().front() &&
            AnyNode(*body, [&](const Node& inner) { return PlaceOfWeights(inner) >= before; });
        if (repeats) last = before;
        Number(*body, mirrors || repeats, last);
      }
      const auto from_data = [&](const Value* value) {
        return value != nullptr && shapes_[*value].source == Source::kData;
      };
      if (node.plan.side != Side::kGpu || IsControlFlow(node) || IsView(node) ||
          std::ranges::none_of(node.outputs(), from_data)) {
        continue;
      }
      if (!mirrors) {
        last = places_++;
      } else if (const int place = PlaceOfWeights(node); place != kNone) {
        last = place;
      }
      labels_[node.id()] = last;
      for (const Value* input : node.inputs()) {
        if (input != nullptr && input->is_weight() && weight_places_[input->id()] == kNone &&
            EstimateBytes(shapes_[*input]) >= kLeastTellingBytes) {
          weight_places_[input->id()] = last;
        }
      }
    }
  }

  static void Label(Node& node, int label) {
    node.plan.gpu = label;
    for (Value* output : node.outputs()) {
      if (output != nullptr) output->plan.gpu = label;
    }
  }

  // Labels what has a label or follows its writer. Lists all nodes, each after its graphs.
  void SpreadForwards(const Graph& graph, std::vector<Node*>& order) {
    for (Value* input : graph.inputs()) input->plan.gpu = kNone;
    for (Node& node : graph.nodes()) {
      const size_t first_inside = order.size();
      for (const Graph* body : node.subgraphs()) SpreadForwards(*body, order);
      int label = labels_[node.id()];
      if (IsControlFlow(node)) {
        for (size_t inner = first_inside; label == kNone && inner < order.size(); ++inner)
          label = order[inner]->plan.gpu;
        LabelControlFlow(node, std::max(label, 0));
      } else {
        const Value* source = IsView(node) ? node.input(0) : nullptr;
        const bool follows = source != nullptr && source->plan.side == Side::kGpu &&
                             node.plan.side == Side::kGpu && !source->is_weight();
        Label(node, label == kNone && follows ? source->plan.gpu : label);
      }
      order.push_back(&node);
    }
    graph.return_node().plan.gpu = kNone;
    order.push_back(&graph.return_node());
  }

  // What the node hands on stays where its graphs leave it.
  void LabelControlFlow(Node& node, int label) {
    Label(node, label);
    node.plan.read_gpus.assign(node.num_inputs(), label);
    for (const Graph* body : node.subgraphs()) {
      body->return_node().plan.read_gpus.assign(body->outputs().size(), label);
    }
    for (const Tie& tie : TiesOf(node)) {
      int home = label;
      for (const Use use : tie.slots) {
        const Value& value = *use.node->input(use.slot);
        if (!PinnedGpu(node) && !value.is_weight() && value.plan.side == Side::kGpu &&
            value.plan.gpu != kNone && (use.node != &node || tie.slots.size() == 1)) {
          home = value.plan.gpu;
        }
      }
      for (const Use use : tie.slots) use.node->plan.read_gpus[use.slot] = home;
      for (Value* value : tie.values) value->plan.gpu = home;
    }
  }

  // kNone for state, unless --io names its GPU.
  int HomeOf(const Value& value, bool heeds_io) const {
    if (!heeds_io) return kNone;
    std::optional<int> gpu;
    for (const IoRule& rule : options_.io) {
      if (GlobMatches(rule.pattern, value.name)) gpu = rule.gpu;
    }
    return gpu.value_or(IsState(value) ? kNone : 0);
  }

  void Spread(bool heeds_io) {
    const Graph& graph = model_.graph();
    std::vector<Node*> order;
    SpreadForwards(graph, order);
    std::vector<int>& results = graph.return_node().plan.read_gpus = {};
    for (const Value* output : graph.outputs()) results.push_back(HomeOf(*output, heeds_io));

    std::vector<int> first_reads(model_.value_id_limit(), kNone);
    for (Node* node : std::views::reverse(order)) {
      if (node->plan.gpu == kNone && !node->is_return()) {
        int label = 0;
        for (const Value* output : node->outputs()) {
          if (output != nullptr) label = std::max(label, first_reads[output->id()]);
        }
        Label(*node, label);
      }
      for (int slot = 0; slot < node->num_inputs(); ++slot) {
        if (node->plan.reads[slot] == Access::kGpu && node->plan.GpuOf(slot) != kNone)
          first_reads[node->input(slot)->id()] = node->plan.GpuOf(slot);
      }
    }
    for (Value* input : graph.inputs()) {
      const int home = HomeOf(*input, heeds_io);
      input->plan.gpu = std::max(home != kNone ? home : first_reads[input->id()], 0);
    }
    for (size_t slot = 0; slot < results.size(); ++slot) {
      if (results[slot] == kNone) results[slot] = std::max(graph.outputs()[slot]->plan.gpu, 0);
    }
    for (Node* node : order) Tidy(*node);
  }

  // What is on the host has the label zero.
  static void Tidy(Node& node) {
    NodePlan& plan = node.plan;
    if (node.is_return() || (plan.side == Side::kHost && node.subgraphs().empty())) plan.gpu = 0;
    for (Value* value : node.is_return() ? node.graph().inputs() : node.outputs()) {
      if (value != nullptr && (value->plan.side == Side::kHost || value->plan.gpu == kNone))
        value->plan.gpu = 0;
    }
    for (size_t slot = 0; slot < plan.read_gpus.size(); ++slot) {
      if (plan.reads[slot] != Access::kGpu) plan.read_gpus[slot] = plan.gpu;
    }
    if (std::ranges::count(plan.read_gpus, plan.gpu) == std::ssize(plan.read_gpus))
      plan.read_gpus.clear();
  }

  bool IsCache(const Value& value) const {
    const Node* writer = value.producer();
    return IsState(value) || rows::CacheOf(value) != nullptr ||
           (writer != nullptr &&
            (IsPlanOp(*writer, kReadStateOp) || IsPlanOp(*writer, kWriteStateOp)));
  }

  // Adds to `changes` what it costs to cut between the first and the last place that touch it.
  void AddValue(const Value& value, double runs, std::vector<LinePlace>& line,
                std::vector<LinePlace>& changes) const {
    int first = value.plan.side == Side::kGpu && !value.is_weight() ? value.plan.gpu : places_;
    int last = first == places_ ? kNone : first;
    for (const Use use : value.uses()) {
      if (use.access() != Access::kGpu) continue;
      first = std::min(first, use.node->plan.GpuOf(use.slot));
      last = std::max(last, use.node->plan.GpuOf(use.slot));
    }
    if (last == kNone) return;
    if (value.is_weight() || (value.is_input() && IsState(value)))
      line[first].bytes += EstimateBytes(shapes_[value]);
    if (value.is_weight()) return;
    for (const auto& [place, sign] : {std::pair(first + 1, 1), {last + 1, -1}}) {
      changes[place].cut_us += sign * runs * costs_.Copy(value);
      changes[place].caches += IsCache(value) && value.plan.side == Side::kGpu ? sign : 0;
    }
  }

  void AddNode(const Node& node, double runs, std::vector<LinePlace>& line) const {
    LinePlace& place = line[node.plan.gpu];
    place.us += runs * costs_.OnGpu(node, targets_.costs().gpu);
    // A cut before it would part it from the kernel that it could have joined.
    if (MayJoinKernel(node, shapes_))
      place.cut_us += runs * (targets_.costs().gpu.launch_us + costs_.Floor(node));
    if (const std::optional<int> gpu = PinnedGpu(node); gpu && node.output() != nullptr) {
      place.pin = gpu;
      place.stray_us += 2 * runs * costs_.Copy(*node.output());
    }
  }

  std::vector<LinePlace> Describe() const {
    std::vector<LinePlace> line(places_);
    if (line.empty()) return line;
    std::vector<LinePlace> changes(places_ + 1);
    ForEachGraph(model_.graph(), [&](const Graph& graph) {
      const double runs = costs_.Runs(graph);
      ForEachValue(graph, [&](const Value& value) { AddValue(value, runs, line, changes); });
      for (const Node& node : graph.nodes()) {
        if (node.plan.side == Side::kGpu) AddNode(node, runs, line);
      }
    });
    LinePlace crossing;
    for (int place = 0; place < places_; ++place) {
      line[place].cut_us += crossing.cut_us += changes[place].cut_us;
      line[place].caches = crossing.caches += changes[place].caches;
    }
    return line;
  }

  Model& model_;
  const TargetSet& targets_;
  const Options& options_;
  const Shapes& shapes_;
  const CostModel costs_;
  absl::flat_hash_set<std::string_view> state_;  // The names of its inputs and outputs.
  std::vector<int> labels_;                      // By node; kNone where it follows a neighbour.
  std::vector<int> weight_places_;               // By value.
  int places_ = 0;
};

}  // namespace

std::vector<double> SplitIntoStages(Model& model, const TargetSet& targets, const Options& options,
                                    const Shapes& shapes, absl::Span<const double> room) {
  model.plan.gpus = targets.gpu_count();
  std::vector<double> taken = Stager(model, targets, options, shapes).Run(room);
  const CostModel costs(targets.costs(), shapes);
  double us = model.plan.estimated_us.value_or(0);
  for (const Boundary& boundary : FindBoundaries(model).value_or(std::vector<Boundary>())) {
    if (boundary.is_peer_copy())
      us += costs.Runs(boundary.value->graph()) * costs.Copy(*boundary.value);
  }
  model.plan.estimated_us = us;
  return taken;
}

}  // namespace onnxopt
