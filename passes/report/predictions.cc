#include "passes/report/predictions.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "onnxopt/status.h"
#include "passes/prepare/emit.h"
#include "passes/report/plan_view.h"
#include "passes/targets/target_set.h"

namespace onnxopt {
namespace {

// Among the analyses, so that the reports of one model share the work.
struct Kept {
  static absl::StatusOr<Kept> Of(const Model& /*model*/, Analyses& /*analyses*/) { return Kept(); }
  mutable std::shared_ptr<const Predictions> predictions;
};

absl::StatusOr<Prediction> Predict(const Model& model, const TargetSet& targets,
                                   ort::SessionOptions options) {
  Prediction prediction;
  ASSIGN_OR_RETURN(prediction.nodes, ort::PredictMemcpys(model, targets, options));
  options.optimizes = false;
  ASSIGN_OR_RETURN(const auto unoptimized, ort::PredictMemcpys(model, targets, options));
  prediction.unoptimized = static_cast<int>(unoptimized.size());
  return prediction;
}

}  // namespace

std::string Prediction::Describe(std::string_view model) const {
  const auto nested = std::ranges::count_if(nodes, [](auto& node) { return !node.graph.empty(); });
  return absl::StrCat("ONNX Runtime adds ", Counted(std::ssize(nodes), "Memcpy node"),
                      model.empty() ? "" : " to ", model,
                      nested > 0 ? absl::StrCat(" (", nested, " in nested graphs)") : "",
                      unoptimized != std::ssize(nodes)
                          ? absl::StrCat(", or ", unoptimized, " with its optimisations off")
                          : "");
}

absl::StatusOr<std::shared_ptr<const Predictions>> Predictions::Of(const Model& model,
                                                                   PassContext& context) {
  const Model* original = context.original(model);
  if (original == nullptr || model.plan.stage < Stage::kCopied ||
      (!model.plan.options.empty() && model.plan.options != context.options().ToString())) {
    return nullptr;
  }
  ASSIGN_OR_RETURN(const auto kept, context.analyses().Get<Kept>(model));
  if (kept->predictions != nullptr) return kept->predictions;

  ASSIGN_OR_RETURN(const TargetSet targets, TargetSet::Resolve(context));
  auto both = std::make_shared<Predictions>();
  ort::SessionOptions options = {.evaluator = context.evaluator()};
  ASSIGN_OR_RETURN(both->before, Predict(*original, targets, options));
  // Only its annotations can make ONNX Runtime follow a placement that is not its own.
  options.follows_layers = targets.placement() != Placement::kGpuFirst || !targets.pins().empty() ||
                           context.options().gpu_memory.has_value();
  if (options.follows_layers) both->emit = "ort";
  ASSIGN_OR_RETURN(const std::unique_ptr<Model> written,
                   options.follows_layers ? EmitForOnnxRuntime(model) : EmitPlain(model));
  ASSIGN_OR_RETURN(both->after, Predict(*written, targets, options));
  both->differ =
      options.follows_layers ||
      std::ranges::any_of(context.statistics(),
                          [](const auto& entry) {
                            return entry.first.starts_with("legalize.") && entry.second > 0;
                          }) ||
      both->before.Describe("") != both->after.Describe("");
  return kept->predictions = both;
}

}  // namespace onnxopt
