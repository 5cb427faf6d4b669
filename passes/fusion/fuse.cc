// fuse and fuse-for-cpu. Their rules claim groups of nodes on the unchanged model, the kinds that
// save most first, and the groups are then outlined in the order of the nodes.
//
// A call stands where the last node of its group stood. Products that share a launch read only one
// value that is no constant, so theirs stands where the first of them stood.
#include <deque>
#include <numeric>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "onnxopt/axes.h"
#include "onnxopt/extensions.h"
#include "onnxopt/rewrite.h"
#include "onnxopt/target.h"
#include "passes/fusion/match_util.h"

namespace onnxopt {
namespace {

class Groups {
 public:
  struct Group {
    FusedKind kind;
    std::vector<Node*> nodes = {};
    std::vector<Value*> results = {};
  };

  // No group will hold a node that `is_free` refuses.
  Groups(Rewriter& r, absl::FunctionRef<bool(const Node&)> is_free, const Shapes& shapes)
      : r_(r),
        claims_{shapes, std::vector<int>(r.model().node_id_limit()),
                std::vector<bool>(r.model().node_id_limit())} {
    int position = 0;
    ForEachGraph(r.model().graph(), [&](const Graph& graph) {
      for (const Node& node : graph.nodes()) {
        claims_.positions[node.id()] = position++;
        claims_.has_convolutions |= node.Is("Conv");
        if (node.output() == nullptr || r.opset() < 7 || !is_free(node)) r.Exclude(node);
      }
    });
  }

  const Claims& claims() const { return claims_; }
  Group& Add(FusedKind kind) { return groups_.emplace_back(Group{kind}); }

  bool Claim(Group& group, const Match& m, absl::Span<Value* const> results) {
    std::vector<Node*> nodes(m.nodes().begin(), m.nodes().end());
    std::ranges::sort(nodes, [&](Node* a, Node* b) { return claims_.IsBefore(*b, *a); });
    absl::flat_hash_set<const Node*> owned;
    const auto is_settled = [&](const Value* output) {
      return output == nullptr || std::ranges::count(results, output) > 0 ||
             std::ranges::all_of(output->uses(), [&](Use use) { return owned.contains(use.node); });
    };
    for (Node* node : nodes) {
      if (std::ranges::all_of(node->outputs(), is_settled)) {
        r_.Exclude(**owned.insert(node).first);
      } else {
        claims_.copied[node->id()] = true;
      }
    }
    group.nodes.insert(group.nodes.end(), nodes.begin(), nodes.end());
    group.results.insert(group.results.end(), results.begin(), results.end());
    return group.nodes.size() > 1 || r_.Decline("nothing beside it can join it");
  }

  template <typename Grow>
  Rule RuleFor(const char* name, FusedKind kind, const Pattern& core, Grow grow) {
    const auto claim = [this, kind, grow](Match& m, Rewriter& r) {
      const auto found = grow(m);
      return found.ok() ? Claim(Add(kind), m, ResultsOf(*found))
                        : r.Decline(found.status().message());
    };
    return {.name = name, .match = core, .apply = claim, .statistic = Rule::kUncounted};
  }

  void Outline(bool lone_convolutions) {
    const auto position = [&](const Node* node) { return claims_.positions[node->id()]; };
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
        return !IsFusableElementwise(*node) && !HasTrait(*node, kOnlyMoves) &&
               node->op != "DequantizeLinear";
      });
      for (Node* node : nodes) {
        // ONNX Runtime's own early operator crashes in a function unless this is spelled out.
        if (node->Is("LayerNormalization") && node->opset() < 17)
          node->SetAttribute({"stash_type", node->GetInt("stash_type", 1)});
      }
      std::string name = (main != nodes.end() ? *main : nodes.back())->name;
      r_.InsertBefore(
          *(kind == FusedKind::kMatMul && results.size() > 1 ? nodes.front() : nodes.back()));
      r_.Outline(nodes, results, absl::StrCat(kPlanDomain, ":", op)).name = std::move(name);
      r_.context().Count(FusedKindName(kind));
    }
  }

 private:
  static std::vector<Value*> ResultsOf(std::vector<Value*> results) { return results; }
  static std::vector<Value*> ResultsOf(const auto& match) { return {match.result}; }

  Rewriter& r_;
  Claims claims_;
  std::deque<Group> groups_;
};

Rule ProductRule(Groups& groups) {
  // By graph and left operand, the group with room.
  absl::flat_hash_map<std::pair<const Graph*, const Value*>, Groups::Group*> sharing;
  auto claim = [&groups, sharing](Match& m, Rewriter& r) mutable {
    const absl::StatusOr<ProductMatch> match = GrowGpuProduct(m, &groups.claims());
    if (!match.ok()) return r.Decline(match.status().message());
    const Node& node = m.root();
    Groups::Group* alone = nullptr;
    Groups::Group*& group =
        MayShareLaunch(*match, m.shapes()) ? sharing[{&node.graph(), node.input(0)}] : alone;
    if (group == nullptr || group->results.size() == kMaxSharedProducts ||
        group->nodes.front()->plan.gpu != node.plan.gpu) {
      group = &groups.Add(node.Is("Conv") ? FusedKind::kConv : FusedKind::kMatMul);
    }
    return groups.Claim(*group, m, {match->result});
  };
  return {.name = "fuse-product",
          .match = ProductCore(),
          .apply = claim,
          .statistic = Rule::kUncounted};
}

using Results = absl::StatusOr<std::vector<Value*>>;

Rule RowsRule(Groups& groups) {
  const Claims& claims = groups.claims();
  return groups.RuleFor("fuse-norm", FusedKind::kNorm, RowsCore(), [&claims](Match& m) -> Results {
    ASSIGN_OR_RETURN(const RowsMatch rows, GrowRows(m, &claims));
    const size_t core = m.nodes().size();
    std::vector<Value*> results = GrowForwards(m, *rows.result, claims);
    std::vector<Value*> operands;  // Of what is done to the rows afterwards.
    if (rows.affine != nullptr) operands = {m.root().input(1), m.root().input(2)};
    for (const Node* node : m.nodes().subspan(core))
      operands.insert(operands.end(), node->inputs().begin(), node->inputs().end());
    GrowBackwards(m, *rows.x, operands, results, claims);
    return results;
  });
}

Rule ChainRule(Groups& groups) {
  const Claims& claims = groups.claims();
  const Pattern end =
      AnyOp().If("elementwise or a movement, on the GPU",
                 [&](const Value& v, const Match& m) { return EndsChain(v, m, claims); });
  return groups.RuleFor("fuse-elementwise", FusedKind::kElementwise, end, [&claims](Match& m) {
    std::vector<Value*> results = {m.root().output()};
    GrowBackwards(m, *m.root().output(), {}, results, claims);
    return Results(results);
  });
}

// Attention wants each key contiguous. Of two Transposes that cancel, it takes one as a view, and
// the other runs.
Rule TurnKeysRule(const Claims& claims, std::vector<Node*>& products) {
  const auto note = [&](Match& m, Rewriter& r) {
    Node* scores = ScoresOfTurnedKeys(m, claims);
    if (scores != nullptr) products.push_back(scores);
    return scores != nullptr || r.Decline("its keys are contiguous");
  };
  return {.name = "turn-keys", .match = GpuAttentionCore(), .apply = note};
}

void TurnKeys(Rewriter& r, Node& scores) {
  std::vector<int64_t> order(r.fact(*scores.input(1)).rank());
  std::iota(order.begin(), order.end(), 0);
  std::swap(order.back(), order[order.size() - 2]);
  r.InsertBefore(scores);
  for (int turn = 0; turn < 2; ++turn) {
    Value* turned = r.Add("Transpose", {scores.input(1)}, {{"perm", order}});
    turned->producer()->plan = scores.plan;
    turned->producer()->plan.reads = {Access::kGpu};
    turned->plan.side = Side::kGpu;
    turned->plan.gpu = scores.plan.gpu;
    scores.SetInput(1, turned);
  }
}

struct Fuse : Pass {
  Info info() const override {
    return {"fuse", "Makes one GPU kernel of each product, norm, attention and elementwise chain",
            Stage::kCopied, Stage::kCopied};
  }

  absl::Status Run(Model& model, PassContext& context) const override {
    ASSIGN_OR_RETURN(const TargetSet targets, TargetSet::Resolve(context));
    const auto is_row_major = [](const Value* v) {
      return !v || v->plan.layout == Layout::kRowMajor;
    };
    const auto is_free = [&](const Node& node) {
      return targets.RunsOnOwnKernels(node) && std::ranges::all_of(node.outputs(), is_row_major) &&
             std::ranges::all_of(node.inputs(), is_row_major);
    };
    if (!AnyNode(model.graph(), is_free)) return absl::OkStatus();

    Rewriter r(model, context);
    // A model that runs only on empty inputs has none of these facts.
    Shapes shapes = InferNonEmptyShapes(model).value_or(Shapes());
    std::vector<Node*> turned;
    RETURN_IF_ERROR(r.Sweep({TurnKeysRule(Groups(r, is_free, shapes).claims(), turned)}));
    for (Node* scores : turned) TurnKeys(r, *scores);
    if (!turned.empty()) shapes = InferNonEmptyShapes(model).value_or(Shapes());

    Groups groups(r, is_free, shapes);
    const auto attention = [&](Match& m) { return GrowGpuAttention(m, &groups.claims()); };
    RETURN_IF_ERROR(r.Sweep(
        {groups.RuleFor("fuse-attention", FusedKind::kAttention, GpuAttentionCore(), attention)}));
    RETURN_IF_ERROR(r.Sweep({ProductRule(groups)}));
    RETURN_IF_ERROR(r.Sweep({RowsRule(groups)}));
    RETURN_IF_ERROR(r.Sweep({ChainRule(groups)}, Rewriter::Order::kBackwards));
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
    const auto may_start = [](const Node& node) {
      return HostProductCore().MayStartAt(node) || NormCore().MayStartAt(node);
    };
    const auto is_fused = [](const Node& node) { return FusedKindOf(node).has_value(); };
    if (!AnyNode(model.graph(), may_start) || AnyNode(model.graph(), is_fused))
      return absl::OkStatus();
    RETURN_IF_ERROR(FuseCalls(model, context));
    return Rewriter(model, context).Apply({TransposedOperandRule()});
  }

  static absl::Status FuseCalls(Model& model, PassContext& context) {
    const auto is_call = [](const Node& node) { return FusedKindOf(node) == FusedKind::kConv; };
    Rewriter r(model, context);
    const auto is_free = [&](const Node& node) {
      return !FindCustomKernel(context.extensions().kernels, node, Side::kHost);
    };
    Groups groups(r, is_free, r.shapes());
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
