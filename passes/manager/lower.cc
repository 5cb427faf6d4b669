#include "passes/manager/lower.h"

#include <algorithm>

#include "ir/support/text.h"
#include "onnxopt/extensions.h"
#include "onnxopt/rewrite.h"
#include "onnxopt/status.h"
#include "passes/manager/builtin.h"

namespace onnxopt {
namespace {

// One that does not run still marks a place for insert_before.
struct Step {
  std::string name;
  bool runs = true;
};

std::vector<Step> DefaultSteps(const Options& options) {
  std::vector<Step> steps;
  for (const auto& [make, when] : BuiltinPasses()) {
    if (when == InPipeline::kNever) continue;
    const bool wanted = when == InPipeline::kOptimizing ? options.optimize
                        : when == InPipeline::kFreezing ? options.freeze_dims
                        : when == InPipeline::kStateful ? !options.state.empty()
                        : when == InPipeline::kLimited  ? options.gpu_memory.has_value()
                                                        : options.standard_operators;
    steps.push_back({std::string(make()->info().name), when == InPipeline::kAlways || wanted});
  }
  return steps;
}

absl::StatusOr<std::vector<Step>> ExtendedSteps(const PassContext& context) {
  std::vector<Step> steps = DefaultSteps(context.options());
  for (const auto& rule : context.extensions().rules.all()) {
    if (context.extensions().passes.Create(rule->name).ok())
      return Invalid("a rule and a pass are both called '", rule->name, "'");
  }
  // Not all of simplify follows the rules, since it might undo them.
  const bool has_rules = !context.extensions().rules.all().empty();
  steps.insert(
      std::ranges::find(steps, "standardize", &Step::name),
      {{kApplyRules, has_rules}, {"fold-constants", has_rules && context.options().optimize}});
  for (const auto& [name, before] : context.extensions().insert_before) {
    const auto place = std::ranges::find(steps, before, &Step::name);
    if (place == steps.end()) return Invalid("the pipeline has no pass '", Printable(before), "'");
    steps.insert(place, {name});
  }
  return steps;
}

// Through the registry, which may hold a replacement for a built-in pass.
absl::StatusOr<Pipeline> Assemble(absl::Span<const Step> steps, const PassRegistry& registry) {
  Pipeline pipeline;
  for (const Step& step : steps) {
    if (!step.runs) continue;
    ASSIGN_OR_RETURN(std::unique_ptr<Pass> pass, registry.Create(step.name));
    pipeline.Add(std::move(pass));
  }
  return pipeline;
}

}  // namespace

Pipeline Pipeline::Default(const Options& options, const PassRegistry& registry) {
  return *Assemble(DefaultSteps(options), registry);
}

absl::StatusOr<Pipeline> Pipeline::Extended(const PassContext& context) {
  ASSIGN_OR_RETURN(const std::vector<Step> steps, ExtendedSteps(context));
  return Assemble(steps, context.extensions().AllPasses());
}

absl::StatusOr<Pipeline> LoweringPipeline(const Model& model, PassContext& context) {
  const Extensions& extensions = context.extensions();
  if (model.plan.stage == Stage::kPlanned && model.plan.options == context.options().ToString() &&
      extensions.rules.all().empty()) {
    // Unlike a rule, a pass that has run on the model already might change it again.
    if (!extensions.insert_before.empty()) {
      context.Note("the model is lowered with these options already, so no inserted pass runs");
    }
    return Pipeline::Parse("check-vendors,verify-plan", extensions.passes);
  }
  ASSIGN_OR_RETURN(std::vector<Step> steps, ExtendedSteps(context));
  steps.insert(steps.begin(), {"strip-lowering", model.plan.stage != Stage::kPlain});
  return Assemble(steps, extensions.AllPasses());
}

absl::StatusOr<Pipeline> HostPipeline(const PassContext& context) {
  ASSIGN_OR_RETURN(std::vector<Step> steps, ExtendedSteps(context));
  steps.erase(std::ranges::find(steps, "assign-devices", &Step::name), steps.end());
  std::erase_if(steps, [](const Step& step) {
    return step.name == "check-vendors" || step.name == "freeze-dims" || step.name == "legalize";
  });
  for (const char* name : {"expand-for-cpu", "fuse-for-cpu"}) {
    steps.push_back({name, context.options().optimize});
  }
  return Assemble(steps, context.extensions().AllPasses());
}

absl::Status Lower(Model& model, PassContext& context, const Pipeline::Hooks& hooks) {
  ASSIGN_OR_RETURN(const Pipeline pipeline, LoweringPipeline(model, context));
  RETURN_IF_ERROR(pipeline.Run(model, context, hooks));
  model.plan.options = context.options().ToString();
  return absl::OkStatus();
}

}  // namespace onnxopt
