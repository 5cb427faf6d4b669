// Running pipelines.
#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "ir/support/guarded.h"
#include "ir/support/interrupt.h"
#include "onnxopt/extensions.h"
#include "onnxopt/io.h"
#include "onnxopt/pass.h"
#include "onnxopt/status.h"
#include "passes/manager/check.h"
#include "passes/manager/given_sizes.h"
#include "passes/targets/target_set.h"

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

absl::Status Pipeline::InsertBefore(std::string_view name, std::unique_ptr<Pass> pass) {
  const auto found =
      std::ranges::find_if(passes_, [&](const auto& other) { return other->info().name == name; });
  if (found == passes_.end()) return Invalid("the pipeline has no pass '", name, "'");
  passes_.insert(found, std::move(pass));
  return absl::OkStatus();
}

absl::Status Pipeline::Run(Model& model, PassContext& context, const Hooks& hooks) const {
  context.analyses().Clear();
  if (const OpRegistry& ops = context.extensions().ops; ops.has_additions()) {
    model.ops = std::make_shared<OpRegistry>(ops);
  }
  RETURN_IF_ERROR(VerifyModel(model));
  // A model whose sizes are frozen already has lost the names.
  if (!context.options().freeze_dims || model.plan.stage == Stage::kPlain) {
    RETURN_IF_ERROR(CheckAxisNames(model, context.options()));
  }
  if (context.running_pass_.empty() && context.original(model) == nullptr) {
    const absl::StatusOr<TargetSet> targets = TargetSet::Resolve(context);
    if (targets.ok() && targets->runtime() == TargetRuntime::kOnnxRuntime &&
        !targets->gpus().empty()) {
      context.original_ = model.Clone();
      context.original_of_ = model.id();
    }
  }
  // A pass may run a pipeline of its own.
  auto running =
      std::tie(context.running_pass_, context.later_passes_, context.checks_rules_, context.check_);
  const absl::Cleanup restore =
      [&, outer = std::apply([](auto... each) { return std::tuple(each...); }, running)] {
        running = outer;
      };
  const auto owner = std::make_unique<PassCheck>(context);
  PassCheck& check = *(context.check_ = owner.get());
  for (const std::unique_ptr<Pass>& pass : passes_) {
    const Pass::Info info = pass->info();
    RETURN_IF_ERROR(CheckStage(info, model.plan.stage));
    context.running_pass_ = info.name;
    context.later_passes_ = absl::MakeConstSpan(passes_).subspan(&pass - passes_.data() + 1);
    const bool checked = context.checks_rules_ = IsChecked(*pass);
    if (hooks.before) RETURN_IF_ERROR(hooks.before(*pass, model));
    if (checked) check.Before(model);
    const auto state = [&] { return std::pair(model.revision(), model.plan.stage); };
    const auto before = state();
    RETURN_IF_ERROR(Within(info.name, Guarded([&] { return pass->Run(model, context); })));
    RETURN_IF_ERROR(Within(info.name, CheckInterrupt()));
    absl::Status valid = checked || state() != before ? VerifyModel(model) : absl::OkStatus();
    if (valid.ok() && checked) valid = check.After(model);
    if (!valid.ok()) return Internal(info.name, " left the model malformed: ", valid.message());
    if (hooks.after) RETURN_IF_ERROR(hooks.after(*pass, model));
  }
  return absl::OkStatus();
}

}  // namespace onnxopt
