// order-nodes: chooses the issue order, for the lowest peak of memory and then for overlap.
#include <cmath>
#include <memory>
#include <numeric>
#include <vector>

#include "onnxopt/cost.h"
#include "onnxopt/op.h"
#include "onnxopt/pass.h"
#include "onnxopt/status.h"
#include "passes/planning/aliases.h"
#include "passes/planning/binding.h"
#include "passes/planning/dataflow.h"

namespace onnxopt {
namespace {

using Order = Dataflow::Order;

// The best order is NP-hard to find, so a few heuristics take turns, and one is kept only where it
// does no harm. They run until none changes anything, which makes the pass idempotent.
Order ChooseOrder(const Dataflow& flow) {
  constexpr int kMaxRounds = 8;
  Order order(flow.tasks.size());
  std::iota(order.begin(), order.end(), 0);
  Footprint peak = flow.Peak(order);
  enum class If : uint8_t { kLower, kNoHigher };
  auto adopt = [&](Order candidate, If condition) {
    if (candidate == order) return false;
    const Footprint candidate_peak = flow.Peak(candidate);
    if (!candidate_peak.FitsIn(peak)) return false;
    if (condition == If::kLower && candidate_peak == peak) return false;
    order = std::move(candidate);
    peak = candidate_peak;
    return true;
  };
  adopt(flow.WithTightCopies(order), If::kNoHigher);
  for (int round = 0; round < kMaxRounds; ++round) {
    bool changed = adopt(flow.WithTightCopies(flow.FreeingFirst(order)), If::kLower);
    changed |= adopt(flow.WithTightCopies(flow.FreeingFirst(flow.DepthFirst(order))), If::kLower);
    changed |= adopt(flow.WithTightCopies(flow.Overlapping(order)), If::kNoHigher);
    if (!changed) break;
  }
  adopt(flow.WithEarlyUploads(order), If::kNoHigher);
  return order;
}

class Orderer {
 public:
  Orderer(Model& model, const Shapes& symbolic, const Shapes& bound, PassContext& context)
      : symbolic_(symbolic),
        bound_(bound),
        context_(context),
        rules_(model, symbolic),
        task_of_(model.node_id_limit()),
        block_of_(model.value_id_limit(), -1) {
    ForEachNode(model.graph(), [&](const Node& node) {
      if (node.plan.side == Side::kGpu) side_ = Side::kGpu;
    });
  }

  // Orders `graph` and the graphs in it, and returns its peak.
  Footprint Reorder(Graph& graph) {
    const Dataflow flow = Describe(graph);
    Order order = ChooseOrder(flow);
    // Under a limit, requests take turns in each GPU's arena, so a copy waits until the last
    // request has left the GPU that it goes to. At the end of its stage it holds up no work.
    if (graph.model().plan.gpus > 1)
      order = flow.ByGpu(order, /*sends_last=*/context_.options().gpu_memory.has_value());
    if (!std::is_sorted(order.begin(), order.end())) {
      for (int index : order) graph.MoveNode(*flow.tasks[index].node, &graph.return_node());
      context_.Count("reordered-graphs");
    }
    Footprint peak = flow.Peak(order);
    for (const Value* input : graph.inputs()) {
      if (input->plan.side == side_) peak = peak + SizeOf(*input);
    }
    return peak;
  }

 private:
  Footprint SizeOf(const Value& value) const {
    auto aligned = [](double bytes) {
      return std::ceil(bytes / kArenaAlignment) * kArenaAlignment;
    };
    const std::optional<int64_t> bytes = bound_[value].byte_size();
    if (!bytes.has_value()) return {0, aligned(EstimateBytes(bound_[value]))};
    return {aligned(static_cast<double>(*bytes)), aligned(static_cast<double>(*bytes))};
  }

  // The block that holds `value`'s bytes, or -1 when `graph` has no say in how long they live.
  int BlockIn(const Graph& graph, const Value& value) const {
    const Value& root = rules_.ViewRoot(value);
    return &root.graph() == &graph ? block_of_[root.id()] : -1;
  }

  Dataflow::Role RoleOf(const Node& node) const {
    for (int slot = 0; slot < node.num_inputs(); ++slot) {
      const Node* writer = node.input(slot) != nullptr ? node.input(slot)->producer() : nullptr;
      if (writer != nullptr && node.plan.reads[slot] == Access::kHost &&
          writer->plan.side == Side::kGpu) {
        return Dataflow::Role::kBlocking;
      }
    }
    if (IsView(node) || node.plan.side == Side::kGpu) return Dataflow::Role::kIssued;
    const bool from_data =
        node.output() == nullptr || symbolic_[*node.output()].source == Source::kData;
    return from_data ? Dataflow::Role::kHost : Dataflow::Role::kIssued;
  }

  Dataflow Describe(Graph& graph) {
    Dataflow flow;
    flow.tasks.reserve(graph.num_nodes());
    std::vector<int> last_reader;  // By block.
    for (Node& node : graph.nodes()) {
      const int index = task_of_[node.id()] = static_cast<int>(flow.tasks.size());
      Dataflow::Task& task = flow.tasks.emplace_back();
      task.node = &node;
      task.role = RoleOf(node);
      for (Graph* subgraph : node.subgraphs()) {
        task.inner = Footprint::Max(task.inner, Reorder(*subgraph));
      }
      auto read = [&](const Value& value, bool reads_bytes) {
        if (value.producer() == nullptr || &value.graph() != &graph) return;
        const int writer = task_of_[value.producer()->id()];
        Dataflow::Indices& readers = flow.tasks[writer].after;
        if (readers.empty() || readers.back() != index) {
          readers.push_back(index);
          task.before.push_back(writer);
        }
        const int block = BlockIn(graph, value);
        if (!reads_bytes || block < 0 || last_reader[block] == index) return;
        last_reader[block] = index;
        ++flow.blocks[block].readers;
        task.reads.push_back(block);
      };
      for (int slot = 0; slot < node.num_inputs(); ++slot) {
        const Value* value = node.input(slot);
        if (value == nullptr) continue;
        read(*value, node.plan.reads[slot] != Access::kShape);
        if (rules_.MayOverwrite(node, slot) && BlockIn(graph, *value) >= 0) {
          task.overwritable.push_back(BlockIn(graph, *value));
        }
      }
      if (!node.subgraphs().empty()) {
        for (const Value* value : node.Captures()) read(*value, true);
      }
      for (const Value* output : node.outputs()) {
        if (output == nullptr || output->plan.side != side_) continue;
        if (&rules_.ViewRoot(*output) != output) continue;
        task.writes.push_back(block_of_[output->id()] = static_cast<int>(flow.blocks.size()));
        flow.blocks.push_back({.bytes = SizeOf(*output)});
        last_reader.push_back(-1);
      }
    }
    for (const Value* output : graph.outputs()) {
      if (output == nullptr) continue;
      if (const int block = BlockIn(graph, *output); block >= 0) flow.blocks[block].returned = true;
    }
    return flow;
  }

  const Shapes& symbolic_;
  const Shapes& bound_;
  PassContext& context_;
  const AliasRules rules_;
  Side side_ = Side::kHost;
  std::vector<int> task_of_;   // By node.
  std::vector<int> block_of_;  // By value.
};

struct OrderNodes : Pass {
  Info info() const override {
    return {"order-nodes", "Reorder nodes for a lower peak of memory, then for overlap",
            Stage::kCopied};
  }

  absl::Status Run(Model& model, PassContext& context) const override {
    if (model.plan.stage >= Stage::kScheduled) {
      context.Note("the model keeps the schedule that it has; strip-lowering removes it");
      return absl::OkStatus();
    }
    ASSIGN_OR_RETURN(const auto symbolic, context.analyses().Symbolic(model));
    ASSIGN_OR_RETURN(const auto bound, context.analyses().Bound(model));
    Orderer(model, *symbolic, *bound, context).Reorder(model.graph());
    return absl::OkStatus();
  }
};

}  // namespace

std::unique_ptr<Pass> MakeOrderNodes() { return std::make_unique<OrderNodes>(); }

}  // namespace onnxopt
