// legalize: removes the cause of a fallback to the CPU, where that keeps the results.
#include <algorithm>
#include <map>

#include "absl/container/flat_hash_set.h"
#include "onnxopt/extensions.h"
#include "onnxopt/rewrite.h"
#include "onnxopt/status.h"
#include "onnxopt/target.h"
#include "passes/legalize/composites.h"
#include "passes/legalize/cure.h"
#include "passes/legalize/opset.h"

namespace onnxopt {
namespace {

// How many nodes would fall back to the CPU if the model imported `opset`.
int CountFallbacks(const Model& model, const Shapes& shapes, const TargetSet& targets, int opset) {
  int count = 0;
  ForEachNode(model.graph(), [&](const Node& node) {
    const ResolvedPin* pin = targets.PinOf(node);
    if (!node.domain.empty() || BelongsOnHost(node, shapes)) return;
    if (pin != nullptr && pin->side == Side::kHost) return;
    if (!targets.RunsOnGpu(node, shapes, opset)) ++count;
  });
  return count;
}

// Tries the move on a copy, since what a node expands into may itself have no kernel.
bool ExpandingHelps(const Model& model, const TargetSet& targets, int opset, int fallbacks) {
  const std::unique_ptr<Model> copy = model.Clone();
  absl::StatusOr<Shapes> shapes = InferShapes(*copy);
  if (!shapes.ok() || !MoveToOpset(*copy, *shapes, opset, Missing::kExpand).ok()) return false;
  shapes = InferShapes(*copy);
  return shapes.ok() && CountFallbacks(*copy, *shapes, targets, opset) < fallbacks;
}

// Moves to the nearest of the opsets with the fewest fallbacks that the model can reach.
void MoveToBestOpset(Model& model, const Shapes& shapes, const TargetSet& targets,
                     PassContext& context) {
  const int from = model.opset();
  const int fallbacks = CountFallbacks(model, shapes, targets, from);
  std::map<int, std::vector<int>> better;  // By their number of fallbacks.
  for (int opset = 1; fallbacks > 0 && opset <= NewestOpset(); ++opset) {
    const int count = CountFallbacks(model, shapes, targets, opset);
    if (count < fallbacks) better[count].push_back(opset);
  }
  for (auto& [count, opsets] : better) {
    std::ranges::stable_sort(opsets, {}, [&](int opset) { return std::abs(opset - from); });
    absl::Status refusal;
    for (const int opset : opsets) {
      const absl::Status status = MoveToOpset(model, shapes, opset, Missing::kRefuse);
      if (status.ok()) return;
      refusal.Update(status);
    }
    if (ExpandingHelps(model, targets, opsets[0], fallbacks) &&
        MoveToOpset(model, shapes, opsets[0], Missing::kExpand).ok()) {
      context.Note(absl::StrCat("operators that opset ", opsets[0], " lacks are expanded, which ",
                                "can cost more than the copies did; measure both models"));
      return;
    }
    context.Note(absl::StrCat("opset ", opsets[0],
                              " has more kernels, but is out of reach: ", refusal.message()));
  }
}

absl::Status MoveOpset(Model& model, const TargetSet& targets, PassContext& context) {
  const int from = model.opset();
  const int wanted = context.options().opset.value_or(from);
  if (wanted == from || from == 0) return absl::OkStatus();
  if (wanted > NewestOpset()) {
    return Invalid("--opset=", wanted, ": the newest opset is ", NewestOpset());
  }
  ASSIGN_OR_RETURN(const auto shapes, context.analyses().Agreed(model));
  if (wanted == Options::kAutoOpset) {
    MoveToBestOpset(model, *shapes, targets, context);
  } else if (const absl::Status status = MoveToOpset(model, *shapes, wanted, Missing::kExpand);
             !status.ok()) {
    return Invalid("cannot move from opset ", from, " to ", wanted, ": ", status.message(),
                   "; try --opset=auto, or export the model again");
  }
  if (model.opset() != from) {
    context.Note(absl::StrCat("moved the model from opset ", from, " to ", model.opset()));
  }
  return absl::OkStatus();
}

// Whether the CPU computes all that a kernel would read. To move such a node would move the uploads
// before it, and remove none.
bool IsAmidHostWork(const Node& node, const absl::flat_hash_set<const Node*>& on_host) {
  bool reads = false;
  for (int slot = 0; slot < node.num_inputs(); ++slot) {
    const Value* input = node.input(slot);
    if (input == nullptr || input->is_weight() || IsHostSlot(node, slot)) continue;
    if (!on_host.contains(input->producer())) return false;
    reads = true;
  }
  return reads;
}

// Says whether it expanded a whole layer.
absl::StatusOr<bool> CureFallbacks(Model& model, const TargetSet& targets, PassContext& context) {
  const auto has_kernel = [&](const Node& node, const Shapes& facts) {
    return targets.RunsOnGpu(node, facts);
  };
  // All are found before any is used, so that each rests on the facts of the user's own nodes.
  std::vector<std::pair<Node*, Cure>> cures;
  absl::flat_hash_set<const Node*> on_host;
  const auto find = [&](Match& m, Rewriter& r) {
    Node& node = m.root();
    const auto stays = [&](std::string_view why) {
      on_host.insert(&node);
      return r.Decline(why);
    };
    // The operators that a layer stands for are placed as any others are.
    const bool is_layer = HasTrait(node, kComposite);
    if (!is_layer && BelongsOnHost(node, r.shapes()))
      return stays("it follows from weights or sizes");
    if (has_kernel(node, r.shapes())) return r.Decline("it has a kernel");
    // A pin speaks of this very node, so it must still be there when nodes are placed.
    if (targets.PinOf(node) != nullptr) return stays("it is pinned");
    if (!is_layer && IsAmidHostWork(node, on_host))
      return stays("the CPU computes all its operands");
    if (model.FindFunction(node) != nullptr) return stays("it calls a function");
    if (IsBuiltinOp(node.domain, node.op) &&
        FindCustomKernel(context.extensions().kernels, node, Side::kHost)) {
      return stays("the user has replaced its kernel");
    }
    absl::StatusOr<Cure> cure = FindCure(node, r.shapes(), has_kernel);
    if (!cure.ok()) return stays(cure.status().message());
    cures.emplace_back(&node, *std::move(cure));
    return true;
  };
  Rewriter r(model, context);
  RETURN_IF_ERROR(r.Sweep(
      {{.name = "legalize", .match = AnyOp(), .apply = find, .statistic = Rule::kUncounted}}));
  bool composites = false;
  for (const auto& [node, cure] : cures) {
    composites |= HasTrait(*node, kComposite);
    r.ReplaceWithBody(*node, cure.body);
    context.Count(cure.widens ? "widened" : "expanded");
  }
  return composites;
}

struct Legalize : Pass {
  Info info() const override {
    return {"legalize", "Rewrites nodes that the target lacks into ones that it has.",
            Stage::kPlain, Stage::kPlain};
  }

  absl::Status Run(Model& model, PassContext& context) const override {
    ASSIGN_OR_RETURN(const TargetSet targets, TargetSet::Resolve(context));
    // Up to IR 3, each new constant would have to be an input of the model.
    if (model.ir_version < 4) RETURN_IF_ERROR(Normalize(model, context));
    const uint64_t revision = model.revision();
    RETURN_IF_ERROR(MoveOpset(model, targets, context));
    if (!targets.gpus().empty()) {
      ImportOnnxForExpansions(model);
      ASSIGN_OR_RETURN(const bool composites, CureFallbacks(model, targets, context));
      // Simplifying may bring back an operator that the target lacks.
      if (composites) {
        RETURN_IF_ERROR(SimplifyAgain(model, context));
        RETURN_IF_ERROR(CureFallbacks(model, targets, context).status());
      }
    }
    if (model.revision() != revision) {
      ForEachGraph(model.graph(), [](Graph& graph) { graph.EraseUnusedInitializers(); });
    }
    return absl::OkStatus();
  }
};

}  // namespace

std::unique_ptr<Pass> MakeLegalize() { return std::make_unique<Legalize>(); }

}  // namespace onnxopt
