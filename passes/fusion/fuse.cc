// Finds every group of a graph first, on the facts of the unchanged model, and then outlines them.
// A group has one result, written by its last node, so its call can stand where that node stood.
// Products that share a launch have several results, but read only one value that is no constant,
// so their call stands where the first of them stood.
#include <algorithm>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "onnxopt/status.h"
#include "passes/fusion/outline.h"
#include "passes/fusion/own_kernels.h"
#include "passes/fusion/patterns.h"
#include "passes/manager/analyses.h"

namespace onnxopt {
namespace {

// These keep a generated kernel's arguments and registers within bounds.
constexpr size_t kMaxChainNodes = 24;
constexpr size_t kMaxChainOperands = 8;  // Not counting constant scalars.
constexpr size_t kMaxChainSlots = 60;

using Group = FusedGroup;

class GroupFinder {
 public:
  GroupFinder(Graph& graph, const Shapes& shapes, const TargetSet& targets)
      : graph_(graph),
        targets_(targets),
        scope_(graph, shapes, [this](const Node& node) { return IsFree(node); }) {
    for (const Node& node : graph.nodes()) positions_.emplace(&node, positions_.size());
  }

  // The kinds that save most choose first.
  std::vector<Group> Run() && {
    for (Node& node : graph_.nodes()) Add(FusedKind::kAttention, MatchAttention(node, scope_));
    FindProducts();
    for (Node& node : graph_.nodes()) Add(FusedKind::kNorm, MatchNorm(node, scope_));
    for (Node* node = graph_.return_node().previous(); !node->is_return();
         node = node->previous()) {
      if (IsChainable(*node)) GrowChain(*node);
    }
    for (Group& group : groups_) {
      std::sort(group.nodes.begin(), group.nodes.end(),
                [&](Node* a, Node* b) { return positions_.at(a) < positions_.at(b); });
    }
    std::sort(groups_.begin(), groups_.end(), [&](const Group& a, const Group& b) {
      return positions_.at(a.nodes.back()) < positions_.at(b.nodes.back());
    });
    std::erase_if(groups_, [](const Group& group) { return group.nodes.size() < 2; });
    return std::move(groups_);
  }

 private:
  bool IsFree(const Node& node) const {
    const auto is_row_major = [](const Value* value) {
      return value == nullptr || value->plan.layout == Layout::kRowMajor;
    };
    return RunsOnOwnKernels(node, targets_) && !taken_.contains(&node) &&
           is_row_major(node.output()) &&
           std::all_of(node.inputs().begin(), node.inputs().end(), is_row_major);
  }

  template <typename Match>
  void Add(FusedKind kind, const std::optional<Match>& match) {
    if (!match) return;
    taken_.insert(match->nodes.begin(), match->nodes.end());
    groups_.push_back({kind, match->nodes, {match->result}});
  }

  void FindProducts() {
    absl::flat_hash_map<const Value*, size_t> sharing;  // By left operand, the group with room.
    for (Node& node : graph_.nodes()) {
      const std::optional<ProductMatch> match = MatchProduct(node, scope_);
      if (!match) continue;
      if (MayShareLaunch(*match, scope_)) {
        size_t& index = sharing.try_emplace(node.input(0), groups_.size()).first->second;
        if (index < groups_.size() && groups_[index].results.size() < kMaxSharedProducts) {
          Group& group = groups_[index];
          taken_.insert(match->nodes.begin(), match->nodes.end());
          group.nodes.insert(group.nodes.end(), match->nodes.begin(), match->nodes.end());
          group.results.push_back(match->result);
          continue;
        }
        index = groups_.size();
      }
      Add(node.Is("Conv") ? FusedKind::kConv : FusedKind::kMatMul, match);
    }
  }

  bool IsChainable(const Node& node) const {
    if (!IsFusableElementwise(node) || !scope_.Takes(node)) return false;
    for (int slot = 0; slot < node.num_inputs(); ++slot) {
      if (node.input(slot) != nullptr && node.plan.reads[slot] != Access::kGpu) return false;
    }
    return true;
  }

  // Takes in, from `root` backwards, each writer whose readers are all in the chain.
  void GrowChain(Node& root) {
    std::vector<Node*> nodes = {&root};
    absl::flat_hash_map<const Value*, size_t> uses_inside;
    size_t operands = CountOperands(root);
    size_t slots = root.num_inputs();
    for (size_t next = 0; next < nodes.size(); ++next) {
      if (nodes[next]->Is("Transpose")) continue;  // It must read an input of the call.
      for (const Value* input : nodes[next]->inputs()) {
        if (input == nullptr || ++uses_inside[input] < input->uses().size()) continue;
        Node* writer = input->producer();
        if (writer == nullptr ||
            !(IsChainable(*writer) || (writer->Is("Transpose") && scope_.Takes(*writer)))) {
          continue;
        }
        const size_t with_writer = operands + CountOperands(*writer) - uses_inside[input];
        if (nodes.size() == kMaxChainNodes || with_writer > kMaxChainOperands ||
            slots + writer->num_inputs() - 1 > kMaxChainSlots)
          continue;
        operands = with_writer;
        slots += writer->num_inputs() - 1;
        nodes.push_back(writer);
      }
    }
    taken_.insert(nodes.begin(), nodes.end());
    groups_.push_back({FusedKind::kElementwise, std::move(nodes), {root.output()}});
  }

  size_t CountOperands(const Node& node) const {
    return std::count_if(node.inputs().begin(), node.inputs().end(), [&](const Value* input) {
      return input != nullptr && !scope_.Scalar(input);
    });
  }

  Graph& graph_;
  const TargetSet& targets_;
  MatchScope scope_;
  absl::flat_hash_map<const Node*, size_t> positions_;
  absl::flat_hash_set<const Node*> taken_;
  std::vector<Group> groups_;
};

struct Fuse : Pass {
  Info info() const override {
    return {"fuse", "Makes one GPU kernel of each product, norm, attention and elementwise chain",
            Stage::kCopied, Stage::kCopied};
  }

  absl::Status Run(Model& model, PassContext& context) const override {
    ASSIGN_OR_RETURN(const TargetSet targets, TargetSet::Resolve(context));
    bool applies = false;
    ForEachNode(model.graph(),
                [&](const Node& node) { applies |= RunsOnOwnKernels(node, targets); });
    if (!applies) return absl::OkStatus();

    ASSIGN_OR_RETURN(const auto shapes, context.analyses().Symbolic(model));
    std::vector<Group> groups;
    ForEachGraph(model.graph(), [&](Graph& graph) {
      for (Group& group : GroupFinder(graph, *shapes, targets).Run())
        groups.push_back(std::move(group));
    });
    for (const Group& group : groups) context.Count(FusedKindName(group.kind));
    OutlineGroups(model, groups);
    return absl::OkStatus();
  }
};

}  // namespace

std::unique_ptr<Pass> MakeFuse() { return std::make_unique<Fuse>(); }

}  // namespace onnxopt
