#include "passes/manager/lower.h"

#include "onnxopt/status.h"

namespace onnxopt {

bool IsLoweredWith(const Model& model, const Options& options) {
  return model.plan.stage == Stage::kPlanned && model.plan.options == options.ToString();
}

absl::StatusOr<Pipeline> LoweringPipeline(const Model& model, const Options& options,
                                          const PassRegistry& registry) {
  if (IsLoweredWith(model, options)) return Pipeline::Parse("check-vendors,verify-plan", registry);
  Pipeline pipeline = Pipeline::Default(options, registry);
  if (model.plan.stage != Stage::kPlain) {
    ASSIGN_OR_RETURN(std::unique_ptr<Pass> strip, registry.Create("strip-lowering"));
    RETURN_IF_ERROR(pipeline.InsertBefore("check-vendors", std::move(strip)));
  }
  return pipeline;
}

absl::Status Lower(Model& model, PassContext& context, const Pipeline::Hooks& hooks) {
  ASSIGN_OR_RETURN(const Pipeline pipeline, LoweringPipeline(model, context.options(), {}));
  RETURN_IF_ERROR(pipeline.Run(model, context, hooks));
  model.plan.options = context.options().ToString();
  return absl::OkStatus();
}

}  // namespace onnxopt
