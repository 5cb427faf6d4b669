#include "runtime/session/prepare.h"

#include "absl/strings/str_join.h"
#include "onnxopt/status.h"
#include "passes/manager/lower.h"
#include "passes/state/pairs.h"

namespace onnxopt {
namespace {

absl::Status RunPasses(std::string_view text, Model& model, PassContext& context) {
  ASSIGN_OR_RETURN(const Pipeline pipeline, Pipeline::Parse(text, context.extensions().passes));
  return pipeline.Run(model, context);
}

absl::Status CheckVendor(const Model& model, const DeviceInfo& device) {
  if (device.vendor.empty() || model.plan.vendor.empty() || model.plan.vendor == device.vendor) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(absl::StrCat(
      "the model is lowered for ", model.plan.vendor, " (", absl::StrJoin(model.plan.targets, ","),
      "), but the GPU is ", device.vendor, "'s ", device.name,
      "; lower it again with --target=", device.target, ", or run it with --device=cpu"));
}

absl::Status Transform(Model& model, const DeviceInfo& device, const SessionOptions& options,
                       PassContext& context) {
  if (!RunsPlans(device)) {
    if (model.plan.stage != Stage::kPlain) {
      RETURN_IF_ERROR(RunPasses("strip-lowering", model, context));
    }
    ASSIGN_OR_RETURN(const Pipeline pipeline, HostPipeline(context));
    return pipeline.Run(model, context);
  }
  if (model.plan.stage != Stage::kPlanned) {
    RETURN_IF_ERROR(Lower(model, context));
    return CheckVendor(model, device);
  }
  RETURN_IF_ERROR(CheckVendor(model, device));
  if (model.plan.state.empty()) {
    ASSIGN_OR_RETURN(model.plan.state, MatchStatePairs(model, context.options().state));
  }
  return RunPasses(options.verify_plan ? "verify-plan" : "", model, context);
}

}  // namespace

absl::Status PrepareModel(Model& model, const DeviceInfo& device, const SessionOptions& options,
                          std::vector<std::string>& notes) {
  Options lowering = options.lowering;
  if (model.plan.stage == Stage::kPlanned) {
    // Freezing may have taken the axes' names away.
    lowering.dims.clear();
  }
  if (lowering.state.empty()) {
    for (const StatePair& pair : model.plan.state)
      lowering.state.push_back({pair.input, pair.output});
  }
  if (lowering.targets.empty()) lowering.targets = {device.target};
  Extensions extensions = options;
  // Without a real GPU, a GPU kernel counts only if the host can stand in for it.
  std::erase_if(extensions.kernels, [&](const CustomKernel& kernel) {
    return kernel.side == Side::kGpu && device.vendor.empty() &&
           (IsBuiltinOp(kernel.domain, kernel.op) || !options.RunsOnHost(kernel.domain, kernel.op));
  });
  // Rewrites and folds take one of ONNX's operators to mean what ONNX says.
  bool folds = true;
  for (const CustomKernel& kernel : extensions.kernels) {
    folds &= !kernel.domain.empty();
    if (kernel.domain.empty() && kernel.side == Side::kGpu) lowering.optimize = false;
  }
  PassContext context(lowering, std::move(extensions));
  if (folds) context.set_evaluator(MakeCpuEvaluator());
  RETURN_IF_ERROR(Transform(model, device, options, context));
  notes.insert(notes.end(), context.warnings().begin(), context.warnings().end());
  return absl::OkStatus();
}

}  // namespace onnxopt
