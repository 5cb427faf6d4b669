// fuse and fuse-for-cpu. Their rules claim groups of nodes on the unchanged model, the kinds that
// save most first, and the groups are then outlined in the order of the nodes.
//
// A group has one result, written by its last node, so its call can stand where that node stood.
// Products that share a launch have several results, but read only one value that is no constant,
// so their call stands where the first of them stood.
#include <deque>
#include <numeric>

#include "absl/container/flat_hash_map.h"
#include "onnxopt/axes.h"
#include "onnxopt/extensions.h"
#include "onnxopt/rewrite.h"
#include "onnxopt/target.h"
#include "passes/fusion/match_util.h"

namespace onnxopt {
namespace {

// These keep a generated kernel's arguments and registers within bounds.
constexpr size_t kMaxChainNodes = 24;
constexpr size_t kMaxChainOperands = 8;  // Not counting constant scalars.
constexpr size_t kMaxChainSlots = 60;

class Groups {
 public:
  struct Group {
    FusedKind kind;
    std::vector<Node*> nodes = {};
    std::vector<Value*> results = {};
  };

  // No group will hold a node that `is_free` refuses.
  Groups(Rewriter& r, absl::FunctionRef<bool(const Node&)> is_free)
      : r_(r), positions_(r.model().node_id_limit()) {
    int position = 0;
    ForEachGraph(r.model().graph(), [&](const Graph& graph) {
      for (const Node& node : graph.nodes()) {
        positions_[node.id()] = position++;
        if (node.output() == nullptr || r.opset() < 7 || !is_free(node)) r.Exclude(node);
      }
    });
  }

  Group& Add(FusedKind kind) { return groups_.emplace_back(Group{kind}); }

  bool Claim(Group& group, const Match& m, Value* result) {
    for (Node* node : m.nodes()) r_.Exclude(*group.nodes.emplace_back(node));
    group.results.push_back(result);
    return group.nodes.size() > 1 || r_.Decline("nothing beside it can join it");
  }

  template <typename Found>
  Rule RuleFor(const char* name, FusedKind kind, const Pattern& core,
               absl::StatusOr<Found> (*grow)(Match&)) {
    const auto claim = [this, kind, grow](Match& m, Rewriter& r) {
      const absl::StatusOr<Found> found = grow(m);
      return found.ok() ? Claim(Add(kind), m, found->result) : r.Decline(found.status().message());
    };
    return {.name = name, .match = core, .apply = claim, .statistic = Rule::kUncounted};
  }

  void Outline(bool lone_convolutions) {
    const auto position = [&](const Node* node) { return positions_[node->id()]; };
    std::erase_if(groups_, [&](const Group& group) {
      return group.nodes.size() < 2 && !(lone_convolutions && group.kind == FusedKind::kConv);
    });
    for (Group& group : groups_) std::ranges::sort(group.nodes, {}, position);
    std::ranges::sort(groups_, {},
                      [&](const Group& group) { return position(group.nodes.back()); });
    int number = 0;
    for (const auto& [kind, nodes, results] : groups_) {
      std::string op;
      do {
        op = absl::StrCat(FusedKindName(kind), "_", ++number);
      } while (r_.model().FindFunction(kPlanDomain, op) != nullptr);
      // The name of the node that does most of the work, which is the one that a user looks for.
      const auto main = std::ranges::find_if(nodes, [](const Node* node) {
        return !IsFusableElementwise(*node) && !node->Is("Transpose") &&
               node->op != "DequantizeLinear";
      });
      std::string name = (main != nodes.end() ? *main : nodes.back())->name;
      r_.InsertBefore(*(results.size() > 1 ? nodes.front() : nodes.back()));
      r_.Outline(nodes, results, absl::StrCat(kPlanDomain, ":", op)).name = std::move(name);
      r_.context().Count(FusedKindName(kind));
    }
  }

 private:
  Rewriter& r_;
  std::vector<int> positions_;  // By Node::id().
  std::deque<Group> groups_;
};

Rule ProductRule(Groups& groups) {
  // By graph and left operand, the group with room.
  absl::flat_hash_map<std::pair<const Graph*, const Value*>, Groups::Group*> sharing;
  auto claim = [&groups, sharing](Match& m, Rewriter& r) mutable {
    const absl::StatusOr<ProductMatch> match = GrowProduct(m);
    if (!match.ok()) return r.Decline(match.status().message());
    const Node& node = m.root();
    Groups::Group* alone = nullptr;
    Groups::Group*& group =
        MayShareLaunch(*match, m.shapes()) ? sharing[{&node.graph(), node.input(0)}] : alone;
    if (group == nullptr || group->results.size() == kMaxSharedProducts) {
      group = &groups.Add(node.Is("Conv") ? FusedKind::kConv : FusedKind::kMatMul);
    }
    return groups.Claim(*group, m, match->result);
  };
  return {.name = "fuse-product",
          .match = ProductCore(),
          .apply = claim,
          .statistic = Rule::kUncounted};
}

bool IsChainable(const Node& node) {
  if (!IsFusableElementwise(node)) return false;
  for (int slot = 0; slot < node.num_inputs(); ++slot) {
    if (node.input(slot) != nullptr && node.plan.reads[slot] != Access::kGpu) return false;
  }
  return true;
}

struct Chain {
  Value* result;
};

// Takes in, from the root backwards, each writer whose readers are all in the chain.
absl::StatusOr<Chain> GrowChain(Match& m) {
  const auto count_operands = [&](const Node& node) -> size_t {
    return std::ranges::count_if(node.inputs(),
                                 [&](const Value* v) { return v && !FloatScalar(v, m); });
  };
  absl::flat_hash_map<const Value*, size_t> uses_inside;
  size_t operands = count_operands(m.root());
  size_t slots = m.root().num_inputs();
  for (size_t next = 0; next < m.nodes().size(); ++next) {
    if (m.nodes()[next]->Is("Transpose")) continue;  // It must read an input of the call.
    for (const Value* input : m.nodes()[next]->inputs()) {
      if (input == nullptr || ++uses_inside[input] < input->uses().size()) continue;
      Node* writer = input->producer();
      if (writer == nullptr || !m.MayAdd(*writer) ||
          !(IsChainable(*writer) || writer->Is("Transpose")))
        continue;
      const size_t with_writer = operands + count_operands(*writer) - uses_inside[input];
      if (m.nodes().size() == kMaxChainNodes || with_writer > kMaxChainOperands ||
          slots + writer->num_inputs() - 1 > kMaxChainSlots) {
        continue;
      }
      operands = with_writer;
      slots += writer->num_inputs() - 1;
      m.Add(*writer);
    }
  }
  return Chain{m.root().output()};
}

struct Fuse : Pass {
  Info info() const override {
    return {"fuse", "Makes one GPU kernel of each product, norm, attention and elementwise chain",
            Stage::kCopied, Stage::kCopied};
  }

  absl::Status Run(Model& model, PassContext& context) const override {
    ASSIGN_OR_RETURN(const TargetSet targets, TargetSet::Resolve(context));
    bool applies = false;
    ForEachNode(model.graph(),
                [&](const Node& node) { applies |= targets.RunsOnOwnKernels(node); });
    if (!applies) return absl::OkStatus();

    const auto is_row_major = [](const Value* v) {
      return !v || v->plan.layout == Layout::kRowMajor;
    };
    Rewriter r(model, context);
    Groups groups(r, [&](const Node& node) {
      return targets.RunsOnOwnKernels(node) && is_row_major(node.output()) &&
             std::ranges::all_of(node.inputs(), is_row_major);
    });
    const Pattern link =
        AnyOp().If("elementwise on the GPU",
                   [](const Value& v, const Match& /*m*/) { return IsChainable(*v.producer()); });
    RETURN_IF_ERROR(r.Sweep(
        {groups.RuleFor("fuse-attention", FusedKind::kAttention, AttentionCore(), GrowAttention)}));
    RETURN_IF_ERROR(r.Sweep({ProductRule(groups)}));
    RETURN_IF_ERROR(r.Sweep({groups.RuleFor("fuse-norm", FusedKind::kNorm, NormCore(), GrowNorm)}));
    RETURN_IF_ERROR(
        r.Sweep({groups.RuleFor("fuse-elementwise", FusedKind::kElementwise, link, GrowChain)},
                Rewriter::Order::kBackwards));
    groups.Outline(/*lone_convolutions=*/false);
    return r.status();
  }
};

bool IsLargeConvolution(const Value& value, const Match& m) {
  const Node& node = *value.producer();
  const Tensor* weights = node.input(1)->constant();
  return node.Is("Conv") && weights != nullptr && node.input(0) != node.input(1) &&
         weights->rank() >= 3 && weights->rank() <= 5 &&
         EstimateWork(node, m.shapes()).flops >= 2 * kLeastCpuConvolutionWork;
}

// A weight that the main graph transposes is kept so, and then packed.
Rule TransposedOperandRule() {
  const Capture a, b, transposed;
  const auto apply = [=](Match& m, Rewriter& r) {
    const Node& transpose = *m[transposed]->producer();
    const int rank = m.fact(b).rank();
    Axes swapped(std::max(rank, 2));
    std::iota(swapped.begin(), swapped.end(), 0);
    std::swap(swapped[swapped.size() - 2], swapped.back());
    const std::vector<CustomKernel>& custom = r.context().extensions().kernels;
    if (FindCustomKernel(custom, m.root(), Side::kHost) ||
        FindCustomKernel(custom, transpose, Side::kHost) || rank < 2 || m.fact(a).rank() < 2 ||
        m.fact(b).dtype != DType::kFloat32 ||
        ReadPermutation(transpose, rank).value_or(Axes()) != swapped ||
        (m.fact(b).source == Source::kWeights && transpose.graph().parent() == nullptr)) {
      return r.Decline("it needs the transposed operand");
    }
    return r.Become(m.root(), "com.microsoft:FusedMatMul", {m[a], m[b]}, {{"transB", int64_t{1}}});
  };
  return {.name = "read-transposed",
          .match = Op("MatMul", a, OneUse(Op("Transpose", b)).As(transposed)),
          .apply = apply};
}

struct FuseForCpu : Pass {
  Info info() const override {
    return {"fuse-for-cpu",
            "Makes one kernel of each product, norm and attention, for --device=cpu.",
            Stage::kPlain, Stage::kPlain};
  }

  absl::Status Run(Model& model, PassContext& context) const override {
    bool applies = false;
    bool has_calls = false;
    ForEachNode(model.graph(), [&](const Node& node) {
      applies |= HostProductCore().MayStartAt(node) || NormCore().MayStartAt(node);
      has_calls |= FusedKindOf(node).has_value();
    });
    if (!applies || has_calls) return absl::OkStatus();
    RETURN_IF_ERROR(FuseCalls(model, context));
    return Rewriter(model, context).Apply({TransposedOperandRule()});
  }

  static absl::Status FuseCalls(Model& model, PassContext& context) {
    const auto is_call = [](const Node& node) { return FusedKindOf(node) == FusedKind::kConv; };
    Rewriter r(model, context);
    Groups groups(r, [&](const Node& node) {
      return !FindCustomKernel(context.extensions().kernels, node, Side::kHost);
    });
    const Pattern large =
        ProductCore().If("a large convolution with constant weights", IsLargeConvolution);
    constexpr char kName[] = "fuse-for-cpu";
    RETURN_IF_ERROR(
        r.Sweep({groups.RuleFor(kName, FusedKind::kAttention, AttentionCore(), GrowAttention)}));
    RETURN_IF_ERROR(r.Sweep({groups.RuleFor(kName, FusedKind::kConv, large, GrowProduct)}));
    RETURN_IF_ERROR(
        r.Sweep({groups.RuleFor(kName, FusedKind::kMatMul, HostProductCore(), GrowHostProduct)}));
    RETURN_IF_ERROR(r.Sweep({groups.RuleFor(kName, FusedKind::kNorm, NormCore(), GrowNorm)}));
    groups.Outline(/*lone_convolutions=*/true);
    // Between calls a value stays channels-last, as oneDNN computes it. A call's weights are
    // constant and its other operands are vectors or scalars, so it reads that as its image or its
    // residual.
    ForEachNode(model.graph(), [&](const Node& node) {
      if (is_call(node) &&
          std::ranges::all_of(node.output()->uses(), [&](Use use) { return is_call(*use.node); })) {
        node.output()->plan.layout = Layout::kChannelsLast;
      }
    });
    return r.status();
  }
};

}  // namespace

std::unique_ptr<Pass> MakeFuse() { return std::make_unique<Fuse>(); }
std::unique_ptr<Pass> MakeFuseForCpu() { return std::make_unique<FuseForCpu>(); }

}  // namespace onnxopt
