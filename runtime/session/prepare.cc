#include "runtime/session/prepare.h"

#include "absl/strings/str_join.h"
#include "onnxopt/status.h"
#include "onnxopt/target.h"
#include "runtime/cpu/fuse_convolutions.h"

namespace onnxopt {
namespace {

absl::Status RunPasses(std::string_view text, Model& model, PassContext& context) {
  ASSIGN_OR_RETURN(const Pipeline pipeline, Pipeline::Parse(text));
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

std::string OpName(const CustomKernel& kernel) {
  return kernel.domain.empty() ? kernel.op : absl::StrCat(kernel.domain, ":", kernel.op);
}

// The device's target, made to claim the user's GPU kernels and to leave their host kernels alone.
absl::StatusOr<std::shared_ptr<const Target>> TargetWith(absl::Span<const CustomKernel> kernels,
                                                         const std::string& name) {
  std::map<std::string, bool> on_gpu;
  for (const CustomKernel& kernel : kernels) on_gpu[OpName(kernel)] |= kernel.side == Side::kGpu;
  const auto format = [](std::string* out, const auto& entry) {
    absl::StrAppend(out, "\"", entry.first, "\": ", entry.second ? "{}" : "null");
  };
  return Target::Parse(absl::StrCat(R"({"format": 1, "name": ")", name, R"(", "extends": ")", name,
                                    R"(", "ops": {)", absl::StrJoin(on_gpu, ",", format), "}}"));
}

// Folding and fusion would use the built-in kernel where the user has replaced one.
bool ReplacesBuiltIn(const SessionOptions& options) {
  return std::ranges::any_of(options.kernels,
                             [](const CustomKernel& kernel) { return kernel.domain.empty(); });
}

absl::Status Transform(Model& model, const DeviceInfo& device, const SessionOptions& options,
                       PassContext& context) {
  if (!RunsPlans(device)) {
    if (model.plan.stage != Stage::kPlain) {
      RETURN_IF_ERROR(RunPasses("strip-lowering", model, context));
    }
    if (!options.lowering.optimize) return RunPasses("normalize", model, context);
    RETURN_IF_ERROR(RunPasses("normalize,simplify", model, context));
    return ReplacesBuiltIn(options) ? absl::OkStatus() : FuseCpuConvolutions(model);
  }
  if (model.plan.stage != Stage::kPlanned) {
    if (!options.kernels.empty()) {
      ASSIGN_OR_RETURN(auto target, TargetWith(options.kernels, device.target));
      context.AddTarget(std::move(target));
    }
    RETURN_IF_ERROR(Lower(model, context));
    return CheckVendor(model, device);
  }
  RETURN_IF_ERROR(CheckVendor(model, device));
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
  if (lowering.targets.empty()) lowering.targets = {device.target};
  // A fused node would bypass a user's kernel for a built-in operator, and a layout would mislead
  // it.
  for (const CustomKernel& kernel : options.kernels) {
    if (kernel.domain.empty() && kernel.side == Side::kGpu) lowering.optimize = false;
  }
  PassContext context(lowering);
  if (!ReplacesBuiltIn(options)) context.set_evaluator(MakeCpuEvaluator());
  RETURN_IF_ERROR(Transform(model, device, options, context));
  notes.insert(notes.end(), context.warnings().begin(), context.warnings().end());
  return absl::OkStatus();
}

}  // namespace onnxopt
