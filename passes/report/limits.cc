#include "passes/report/limits.h"

#include "onnxopt/status.h"
#include "passes/report/causes.h"
#include "passes/targets/reasons.h"

namespace onnxopt {

absl::Status CheckLimits(const Model& model, PassContext& context, const PlanLimits& limits) {
  if (!limits.max_inner_copies && !limits.no_cpu_fallback) return absl::OkStatus();
  if (model.plan.stage < Stage::kCopied) {
    return Invalid("--max-copies and --no-cpu-fallback need insert-copies in the pipeline");
  }
  ASSIGN_OR_RETURN(const PlanView view, PlanView::Of(model, context));
  const int inner = view.Total(CopyView::Kind::kInner).count;
  for (const Cause& cause : FindCauses(view)) {
    std::string breach;
    if (limits.no_cpu_fallback && !cause.nodes.empty() &&
        StandingOf(*cause.nodes.front()) == Standing::kFallback) {
      breach =
          absl::StrCat("--no-cpu-fallback: the CPU has ",
                       Counted(view.Count(Standing::kFallback), "node"), " that no GPU can run");
    } else if (limits.no_cpu_fallback && cause.text == reason::kMemory) {
      breach = absl::StrCat("--no-cpu-fallback: --gpu-memory moved ",
                            Counted(std::ssize(cause.nodes), "node"), " to the CPU");
    } else if (inner > limits.max_inner_copies.value_or(inner) && cause.copies.count > 0) {
      breach = absl::StrCat("--max-copies=", *limits.max_inner_copies, ": the plan has ",
                            Counted(inner, "inner copy", "inner copies"));
    } else {
      continue;
    }
    return absl::FailedPreconditionError(
        absl::StrCat(breach, "\n  main cause: ", cause.text, "\n  nodes: ", ListNames(cause.nodes),
                     "\n  remedy: ", cause.remedy, "\n--explain lists every cause"));
  }
  return absl::OkStatus();
}

}  // namespace onnxopt
