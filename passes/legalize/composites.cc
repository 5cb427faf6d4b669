// standardize and expand-for-cpu, which expand operators whatever the target.
#include "passes/legalize/composites.h"

#include <algorithm>

#include "onnxopt/extensions.h"
#include "onnxopt/rewrite.h"
#include "onnxopt/status.h"
#include "passes/legalize/opset.h"

namespace onnxopt {
namespace {

// The first with 4-bit integers and with scales by block, so that weights can stay packed.
constexpr int kStandardOpset = 21;
constexpr int kMaxRoundsOfExpansion = 16;

using NodeTest = absl::FunctionRef<bool(const Node&)>;

// Also those that the expansions bring in. `refusal` names the first node that has to stay.
absl::Status ExpandEach(Model& model, PassContext& context, NodeTest wanted,
                        absl::Status& refusal) {
  for (int round = 0; round < kMaxRoundsOfExpansion && AnyNode(model.graph(), wanted); ++round) {
    Rewriter r(model, context);
    RETURN_IF_ERROR(r.Refresh());
    std::vector<std::pair<Node*, Body>> bodies;
    refusal = absl::OkStatus();
    ForEachNode(model.graph(), [&](Node& node) {
      if (!wanted(node)) return;
      absl::StatusOr<Body> body = ExpandAt(node, r.shapes(), model.opset());
      const absl::Status status =
          body.ok() ? CheckBody(*body, node, r.shapes()).status() : body.status();
      refusal.Update(Within(node.Describe(), status));
      if (status.ok()) bodies.emplace_back(&node, *std::move(body));
    });
    if (bodies.empty()) break;
    for (const auto& [node, body] : bodies) {
      r.ReplaceWithBody(*node, body);
      context.Count("expanded");
    }
  }
  ForEachGraph(model.graph(), [](Graph& graph) { graph.EraseUnusedInitializers(); });
  return absl::OkStatus();
}

bool IsNonstandard(const Node& node) {
  if (node.graph().model().FindFunction(node) != nullptr || node.Is("Constant")) return false;
  return !SinceVersion(node.domain, node.op, node.opset());
}

struct Standardize : Pass {
  Info info() const override {
    return {"standardize", "Rewrites every operator that ONNX does not define into those it does.",
            Stage::kPlain, Stage::kPlain};
  }

  absl::Status Run(Model& model, PassContext& context) const override {
    ASSIGN_OR_RETURN(const std::unique_ptr<Pass> inliner,
                     context.extensions().passes.Create("inline-functions"));
    RETURN_IF_ERROR(inliner->Run(model, context));
    if (AnyNode(model.graph(), IsNonstandard)) RETURN_IF_ERROR(Rewrite(model, context));
    const auto is_unused = [&](const OpsetImport& entry) {
      return !entry.domain.empty() && !entry.domain.starts_with("ai.onnx") &&
             model.functions().empty();
    };
    std::erase_if(model.opsets, is_unused);
    return absl::OkStatus();
  }

  static absl::Status Rewrite(Model& model, PassContext& context) {
    const std::optional<int> asked = context.options().opset;
    const bool is_free = !asked || *asked == Options::kAutoOpset;
    const int from = model.opset();
    const int to = is_free ? std::max(from, kStandardOpset) : std::min(*asked, NewestOpset());
    if (from == 0) {
      model.SetOpset("", to);
    } else if (to > from) {
      ASSIGN_OR_RETURN(const auto shapes, context.analyses().Agreed(model));
      const absl::Status moved = MoveToOpset(model, *shapes, to, Missing::kExpand);
      context.Note(moved.ok()
                       ? absl::StrCat("moved the model from opset ", from, " to ", to)
                       : absl::StrCat("the model stays at opset ", from, ": ", moved.message()));
    }
    absl::Status refusal = Invalid("an expansion never comes to ONNX's operators");
    RETURN_IF_ERROR(ExpandEach(model, context, IsNonstandard, refusal));
    if (AnyNode(model.graph(), IsNonstandard)) {
      return Invalid("cannot be said with ONNX's operators: ", refusal.message());
    }
    return context.options().optimize ? SimplifyAgain(model, context) : absl::OkStatus();
  }
};

struct ExpandForCpu : Pass {
  Info info() const override {
    return {"expand-for-cpu", "Expands the layers that have no kernel, for --device=cpu.",
            Stage::kPlain, Stage::kPlain};
  }

  absl::Status Run(Model& model, PassContext& context) const override {
    const auto lacks_kernel = [&](const Node& node) {
      return HasTrait(node, kComposite) && !HasTrait(node, kHostKernel) &&
             !model.FindFunction(node) &&
             !FindCustomKernel(context.extensions().kernels, node, Side::kHost);
    };
    if (!AnyNode(model.graph(), lacks_kernel)) return absl::OkStatus();
    ImportOnnxForExpansions(model);
    if (model.opset() < 7) return absl::OkStatus();
    // What stays runs through an expansion of its own, or is refused, when the session loads.
    absl::Status refusal;
    RETURN_IF_ERROR(ExpandEach(model, context, lacks_kernel, refusal));
    return SimplifyAgain(model, context);
  }
};

}  // namespace

void ImportOnnxForExpansions(Model& model) {
  if (model.opset() == 0 &&
      AnyNode(model.graph(), [](const Node& node) { return HasTrait(node, kComposite); })) {
    model.SetOpset("", OpsetForExpansions(model));
  }
}

absl::Status SimplifyAgain(Model& model, PassContext& context, bool keep_levels) {
  ASSIGN_OR_RETURN(const std::unique_ptr<Pass> pass,
                   context.extensions().passes.Create("simplify"));
  for (const PassOption& option : pass->options()) {
    bool* const* flag = std::get_if<bool*>(&option.field);
    if (option.name == "keep-levels" && flag != nullptr) **flag = keep_levels;
  }
  return pass->Run(model, context);
}

std::unique_ptr<Pass> MakeStandardize() { return std::make_unique<Standardize>(); }
std::unique_ptr<Pass> MakeExpandForCpu() { return std::make_unique<ExpandForCpu>(); }

}  // namespace onnxopt
