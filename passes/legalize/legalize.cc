// legalize: removes the cause of a fallback to the CPU, where that keeps the results.
#include <algorithm>
#include <tuple>

#include "ir/onnx/schemas.h"
#include "ir/status.h"
#include "ir/traits.h"
#include "onnxopt/target.h"
#include "passes/analyses.h"
#include "passes/legalize/cure.h"
#include "passes/legalize/opset.h"
#include "passes/placement/normalize.h"
#include "passes/placement/target_set.h"

namespace onnxopt {
namespace {

// For each opset that leaves fewer nodes without a kernel than the model's own: that number, its
// distance, and itself. The best comes first.
std::vector<std::tuple<int, int, int>> BetterOpsets(const Model& model, const Shapes& shapes,
                                                    const TargetSet& targets) {
  std::vector<int> lacking(std::max(NewestOpset(), model.opset()) + 1);
  ForEachNode(model.graph(), [&](const Node& node) {
    const ResolvedPin* pin = targets.PinOf(node);
    if (!node.domain.empty() || BelongsOnHost(node, shapes)) return;
    if (pin != nullptr && pin->side == Side::kHost) return;
    for (int opset = 1; opset < std::ssize(lacking); ++opset) {
      const auto runs = [&](const Target* target) {
        return MatchKernel(target->table(), node, shapes, opset).ok();
      };
      if (std::ranges::none_of(targets.gpus(), runs)) ++lacking[opset];
    }
  });
  std::vector<std::tuple<int, int, int>> better;
  for (int opset = 1; opset < std::ssize(lacking); ++opset) {
    if (lacking[opset] >= lacking[model.opset()]) continue;
    better.emplace_back(lacking[opset], std::abs(opset - model.opset()), opset);
  }
  std::ranges::sort(better);
  return better;
}

absl::Status MoveOpset(Model& model, const TargetSet& targets, PassContext& context) {
  const int from = model.opset();
  const int wanted = context.options().opset.value_or(from);
  if (wanted == from || from == 0) return absl::OkStatus();
  ASSIGN_OR_RETURN(const auto shapes, context.analyses().Symbolic(model));
  if (wanted > NewestOpset()) {
    return Invalid("--opset=", wanted, ": the newest opset is ", NewestOpset());
  }
  if (wanted != Options::kAutoOpset) {
    const absl::Status status = MoveToOpset(model, *shapes, wanted, Missing::kExpand);
    if (!status.ok()) {
      return Invalid("cannot move from opset ", from, " to ", wanted, ": ", status.message(),
                     "; try --opset=auto, or export the model again");
    }
  } else {
    std::string refusal;
    for (const auto& [lacking, distance, opset] : BetterOpsets(model, *shapes, targets)) {
      const absl::Status status = MoveToOpset(model, *shapes, opset, Missing::kRefuse);
      if (status.ok()) break;
      if (!refusal.empty()) continue;
      refusal = absl::StrCat("opset ", opset, " has more kernels, but ", status.message(),
                             "; --opset=", opset, " expands such a node where it can");
    }
    if (!refusal.empty()) context.Note(refusal);
  }
  if (model.opset() != from) {
    context.Note(absl::StrCat("moved the model from opset ", from, " to ", model.opset()));
  }
  return absl::OkStatus();
}

// Whether the CPU computes all that a kernel would read. To move such a node would move the uploads
// before it, and remove none.
bool IsAmidHostWork(const Node& node, const std::vector<bool>& on_host) {
  bool reads = false;
  for (int slot = 0; slot < node.num_inputs(); ++slot) {
    const Value* input = node.input(slot);
    if (input == nullptr || input->is_weight() || IsHostSlot(node, slot)) continue;
    if (input->producer() == nullptr || !on_host[input->producer()->id()]) return false;
    reads = true;
  }
  return reads;
}

absl::Status CureFallbacks(Model& model, const TargetSet& targets, PassContext& context) {
  ASSIGN_OR_RETURN(const auto shapes, context.analyses().Symbolic(model));
  const auto has_kernel = [&](const Node& node, const Shapes& facts) {
    const ResolvedPin* pin = targets.PinOf(node);
    return (pin == nullptr || pin->side == Side::kGpu) &&
           targets.FindCandidate(node, facts).target != nullptr;
  };
  std::vector<std::pair<Node*, Cure>> cures;
  std::vector<bool> on_host(model.node_id_limit());
  ForEachNode(model.graph(), [&](Node& node) {
    on_host[node.id()] = BelongsOnHost(node, *shapes);
    if (on_host[node.id()] || has_kernel(node, *shapes)) return;
    std::optional<Cure> cure;
    // A pin speaks of this very node, so it must still be there when nodes are placed.
    if (targets.PinOf(node) == nullptr && !IsAmidHostWork(node, on_host) &&
        model.FindFunction(node) == nullptr) {
      cure = FindCure(node, *shapes, has_kernel);
    }
    on_host[node.id()] = !cure;
    if (cure) cures.emplace_back(&node, *std::move(cure));
  });
  if (cures.empty()) return absl::OkStatus();
  Namer namer(model.graph());
  for (const auto& [node, cure] : cures) {
    cure.draft.Replace(*node, namer);
    context.Count(cure.widens ? "widened" : "expanded");
  }
  return absl::OkStatus();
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
    if (!targets.gpus().empty()) RETURN_IF_ERROR(CureFallbacks(model, targets, context));
    if (model.revision() != revision) {
      ForEachGraph(model.graph(), [](Graph& graph) { graph.EraseUnusedInitializers(); });
    }
    return absl::OkStatus();
  }
};

}  // namespace

std::unique_ptr<Pass> MakeLegalize() { return std::make_unique<Legalize>(); }

}  // namespace onnxopt
