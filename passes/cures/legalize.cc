// legalize: removes the cause of a fallback to the CPU, where that keeps the results.
#include <algorithm>
#include <map>

#include "absl/container/flat_hash_set.h"
#include "onnxopt/extensions.h"
#include "onnxopt/rewrite.h"
#include "onnxopt/status.h"
#include "onnxopt/target.h"
#include "passes/cures/launches.h"
#include "passes/cures/requantizing.h"
#include "passes/cures/sizes.h"
#include "passes/cures/worth.h"
#include "passes/legalize/composites.h"
#include "passes/legalize/cure.h"
#include "passes/legalize/opset.h"

namespace onnxopt {
namespace {

// Whether the CPU computes all that a kernel would read. To move such a node would move the uploads
// before it, and remove none.
bool IsAmidHostWork(const Node& node, const Findings& found) {
  bool reads = false;
  for (int slot = 0; slot < node.num_inputs(); ++slot) {
    const Value* input = node.input(slot);
    if (input == nullptr || input->is_weight() || IsHostSlot(node, slot)) continue;
    if (!found.stays.contains(input->producer())) return false;
    reads = true;
  }
  return reads;
}

// Changes nothing, so that each cure rests on the facts of the user's own nodes.
Findings FindCures(const Model& model, const Shapes& shapes, const TargetSet& targets,
                   const PassContext& context) {
  const bool weighs = ServesOnnxRuntime(targets);
  // The kernel that takes only int8 also refuses zero points by column, but not until it runs.
  const bool multiplies_levels =
      HasKernelFor(targets, model.opset(), "MatMulInteger", {DType::kUint8, DType::kInt8});
  const auto has_kernel = [&](const Node& node, const Shapes& facts) {
    return targets.RunsOnGpu(node, facts) && (multiplies_levels || !node.Is("MatMulInteger"));
  };
  Findings found;
  const auto find = [&](const Node& node) -> absl::StatusOr<Cure> {
    // A pin speaks of this very node, so it must still be there when nodes are placed.
    if (targets.PinOf(node) != nullptr) return Unsupported("it is pinned");
    if (!weighs && !HasTrait(node, kComposite) && IsAmidHostWork(node, found)) {
      return Unsupported("the CPU computes all its operands");
    }
    if (model.FindFunction(node) != nullptr) return Unsupported("it calls a function");
    if (weighs && node.Is("com.microsoft", "DynamicQuantizeLSTM")) {
      return Unsupported("ONNX Runtime rounds its state to 8 bits, and an LSTM would not");
    }
    if (IsBuiltinOp(node.domain, node.op) &&
        FindCustomKernel(context.extensions().kernels, node, Side::kHost)) {
      return Unsupported("the user has replaced its kernel");
    }
    return FindCure(node, shapes, has_kernel);
  };
  ForEachNode(model.graph(), [&](Node& node) {
    // ONNX Runtime dequantises a weight in every run, and then uploads it. The operators that a
    // layer stands for are placed as any others are.
    const bool needs_gpu = HasTrait(node, kComposite) || (weighs && node.op == "DequantizeLinear");
    if (!needs_gpu && BelongsOnHost(node, shapes)) {
      found.stays[&node] = "it follows from weights or sizes";
    } else if (!targets.RunsOnGpu(node, shapes)) {
      absl::StatusOr<Cure> cure = find(node);
      if (cure.ok()) {
        found.cures.emplace_back(&node, *std::move(cure));
      } else {
        found.stays[&node] = cure.status().message();
      }
    }
  });
  if (weighs && !context.options().avoid_cpu) DropIdleCures(model, targets, context, found);
  return found;
}

// The Memcpy nodes that ONNX Runtime would add once the model is cured. It may change the model.
absl::StatusOr<int> CopiesOnceCured(Model& model, const TargetSet& targets,
                                    const PassContext& context) {
  ASSIGN_OR_RETURN(const Shapes shapes, InferAgreedShapes(model));
  Namer namer(model.graph());
  ApplyCures(FindCures(model, shapes, targets, context).cures, namer);
  return CountCopies(model, targets, context);
}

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
bool ExpandingHelps(const Model& model, const TargetSet& targets, int opset, int fallbacks,
                    const PassContext& context) {
  const std::unique_ptr<Model> copy = model.Clone();
  absl::StatusOr<Shapes> shapes = InferAgreedShapes(*copy);
  if (!shapes.ok() || !MoveToOpset(*copy, *shapes, opset, Missing::kExpand).ok()) return false;
  if (ServesOnnxRuntime(targets) && !context.options().avoid_cpu) {
    const absl::StatusOr<int> there = CopiesOnceCured(*copy, targets, context);
    const absl::StatusOr<int> here = CopiesOnceCured(*model.Clone(), targets, context);
    return there.ok() && here.ok() && *there < *here;
  }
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
    if (ExpandingHelps(model, targets, opsets[0], fallbacks, context) &&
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

// Says whether the new nodes want simplifying.
absl::StatusOr<bool> CureFallbacks(Model& model, const TargetSet& targets, PassContext& context) {
  Rewriter r(model, context);
  RETURN_IF_ERROR(r.Refresh());
  const Findings found = FindCures(model, r.shapes(), targets, context);
  absl::flat_hash_set<const Node*> cured;
  bool untidy = false;
  for (const auto& [node, cure] : found.cures) {
    cured.insert(node);
    untidy |=
        HasTrait(*node, kComposite) || cure.whole != Whole::kNo || node->Is("DequantizeLinear");
    context.Count(cure.widens ? "widened" : "expanded");
  }
  if (std::ranges::any_of(found.stays,
                          [](const auto& entry) { return entry.second == kTooSmall; })) {
    context.Note(std::string(kTooSmall));
  }
  // Only for --explain-rule.
  const auto tell = [&](Match& m, Rewriter& /*r*/) {
    const auto reason = found.stays.find(&m.root());
    return cured.contains(&m.root()) ||
           r.Decline(reason != found.stays.end() ? reason->second : "it has a kernel");
  };
  RETURN_IF_ERROR(r.Sweep(
      {{.name = "legalize", .match = AnyOp(), .apply = tell, .statistic = Rule::kUncounted}}));
  if (!found.cures.empty()) r.Keeping([&] { ApplyCures(found.cures, r.namer()); });
  return untidy;
}

absl::Status CureModel(Model& model, const TargetSet& targets, PassContext& context) {
  const bool for_onnx_runtime = ServesOnnxRuntime(targets);
  ImportOnnxForExpansions(model);
  ASSIGN_OR_RETURN(bool untidy, CureFallbacks(model, targets, context));
  if (for_onnx_runtime) {
    const uint64_t revision = model.revision();
    RETURN_IF_ERROR(KeepFromRequantizing(model, targets, context));
    untidy |= model.revision() != revision;
  }
  if (untidy) {
    RETURN_IF_ERROR(SimplifyAgain(model, context, /*keep_levels=*/for_onnx_runtime));
    // Simplifying may bring back an operator that the target lacks.
    RETURN_IF_ERROR(CureFallbacks(model, targets, context).status());
    if (for_onnx_runtime) RETURN_IF_ERROR(SaveLaunches(model, targets, context));
  }
  return for_onnx_runtime ? CureSizes(model, targets, context) : absl::OkStatus();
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
    if (!targets.gpus().empty()) RETURN_IF_ERROR(CureModel(model, targets, context));
    if (model.revision() != revision) {
      ForEachGraph(model.graph(), [](Graph& graph) { graph.EraseUnusedInitializers(); });
    }
    return absl::OkStatus();
  }
};

}  // namespace

std::unique_ptr<Pass> MakeLegalize() { return std::make_unique<Legalize>(); }

}  // namespace onnxopt
