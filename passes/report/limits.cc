#include "passes/report/limits.h"

#include <algorithm>

#include "onnxopt/status.h"
#include "passes/report/causes.h"
#include "passes/targets/reasons.h"

namespace onnxopt {
namespace {

absl::Status Breach(std::string_view what, const Cause& cause) {
  return absl::FailedPreconditionError(
      absl::StrCat(what, "\n  main cause: ", cause.text, "\n  nodes: ", ListNames(cause.nodes),
                   "\n  remedy: ", cause.remedy, "\n--explain lists every cause"));
}

}  // namespace

absl::Status CheckLimits(const Model& model, PassContext& context, const PlanLimits& limits) {
  if (!limits.max_inner_copies && !limits.no_cpu_fallback) return absl::OkStatus();
  if (model.plan.stage < Stage::kCopied) {
    return Invalid("--max-copies and --no-cpu-fallback need insert-copies in the pipeline");
  }
  ASSIGN_OR_RETURN(const PlanView view, PlanView::Of(model, context));
  const std::vector<Cause> causes = FindCauses(view);
  if (limits.no_cpu_fallback) {
    for (const Cause& cause : causes) {
      if (!cause.nodes.empty() && StandingOf(*cause.nodes.front()) == Standing::kFallback) {
        const std::string nodes = Counted(view.Count(Standing::kFallback), "node");
        return Breach(
            absl::StrCat("--no-cpu-fallback: the CPU has ", nodes, " that no GPU can run"), cause);
      }
      if (cause.text == reason::kMemory) {
        return Breach(absl::StrCat("--no-cpu-fallback: --gpu-memory moved ",
                                   Counted(std::ssize(cause.nodes), "node"), " to the CPU"),
                      cause);
      }
    }
  }
  const Prediction* prediction = view.predictions ? &view.predictions->after : nullptr;
  const int64_t copies =
      prediction ? std::ssize(prediction->nodes) : view.Total(CopyView::Kind::kInner).count;
  if (copies <= limits.max_inner_copies.value_or(copies)) return absl::OkStatus();
  const std::string breach =
      absl::StrCat("--max-copies=", *limits.max_inner_copies, ": ",
                   prediction ? prediction->Describe("")
                              : "the plan has " + Counted(copies, "inner copy", "inner copies"));
  const auto main = std::ranges::find_if(causes, [](auto& each) { return each.copies.count > 0; });
  if (main != causes.end()) return Breach(breach, *main);
  return absl::FailedPreconditionError(absl::StrCat(breach, "\n--explain names each"));
}

}  // namespace onnxopt
