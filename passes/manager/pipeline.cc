// Running pipelines, and the default one.
#include <algorithm>

#include "ir/support/guarded.h"
#include "onnxopt/io.h"
#include "onnxopt/pass.h"
#include "onnxopt/status.h"
#include "passes/manager/analyses.h"
#include "passes/manager/builtin.h"

namespace onnxopt {
namespace {

std::string_view PassThatReaches(Stage stage) {
  constexpr std::string_view kPasses[] = {"strip-lowering", "assign-devices", "insert-copies",
                                          "schedule-streams", "plan-memory"};
  return kPasses[static_cast<int>(stage)];
}

absl::Status CheckStage(const Pass::Info& info, Stage stage) {
  if (stage < info.earliest) {
    return absl::FailedPreconditionError(
        absl::StrCat(info.name, " needs ", PassThatReaches(info.earliest), " first"));
  }
  if (stage > info.latest) {
    const auto next = static_cast<Stage>(static_cast<int>(info.latest) + 1);
    return absl::FailedPreconditionError(absl::StrCat(
        info.name, " cannot follow ", PassThatReaches(next), "; run strip-lowering first"));
  }
  return absl::OkStatus();
}

}  // namespace

Pipeline Pipeline::Default(const Options& options, const PassRegistry& registry) {
  Pipeline pipeline;
  for (const auto& [make, when] : BuiltinPasses()) {
    if (when == InPipeline::kAlways || (when == InPipeline::kOptimizing && options.optimize) ||
        (when == InPipeline::kFreezing && options.freeze_dims)) {
      // Through the registry, which may hold a replacement.
      pipeline.Add(*registry.Create(make()->info().name));
    }
  }
  return pipeline;
}

absl::Status Pipeline::InsertBefore(std::string_view name, std::unique_ptr<Pass> pass) {
  const auto found =
      std::ranges::find_if(passes_, [&](const auto& other) { return other->info().name == name; });
  if (found == passes_.end()) return Invalid("the pipeline has no pass '", name, "'");
  passes_.insert(found, std::move(pass));
  return absl::OkStatus();
}

absl::Status Pipeline::Run(Model& model, PassContext& context, const Hooks& hooks) const {
  context.analyses().Clear();
  RETURN_IF_ERROR(VerifyModel(model));
  // A model whose sizes are frozen already has lost the names.
  if (!context.options().freeze_dims || model.plan.stage == Stage::kPlain) {
    RETURN_IF_ERROR(CheckAxisNames(model, context.options()));
  }
  for (const std::unique_ptr<Pass>& pass : passes_) {
    const Pass::Info info = pass->info();
    RETURN_IF_ERROR(CheckStage(info, model.plan.stage));
    context.running_pass_ = info.name;
    if (hooks.before) RETURN_IF_ERROR(hooks.before(*pass, model));
    RETURN_IF_ERROR(Within(info.name, Guarded([&] { return pass->Run(model, context); })));
    if (const absl::Status valid = VerifyModel(model); !valid.ok()) {
      return Internal(info.name, " left the model malformed: ", valid.message());
    }
    if (hooks.after) RETURN_IF_ERROR(hooks.after(*pass, model));
  }
  return absl::OkStatus();
}

}  // namespace onnxopt
