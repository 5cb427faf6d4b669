// assign-devices: gives every node a target and a reason, every slot an access and every value a
// side. placer.h has the method.
#include <algorithm>
#include <set>

#include "ir/support/text.h"
#include "onnxopt/pass.h"
#include "onnxopt/status.h"
#include "passes/placement/fit_memory.h"
#include "passes/placement/placer.h"
#include "passes/prepare/normalize.h"

namespace onnxopt {
namespace {

void WarnOfIdlePins(const Model& model, const TargetSet& targets, PassContext& context) {
  for (const ResolvedPin& pin : targets.pins()) {
    if (AnyNode(model.graph(), [&](const Node& node) { return pin.Matches(node); })) continue;
    std::set<std::string> ops;
    ForEachNode(model.graph(), [&](const Node& node) { ops.insert(node.op); });
    const bool by_op = pin.pin.by == Pin::By::kOp;
    context.Warn(
        absl::StrCat("--pin ", Printable(pin.pin.ToString()), " matches no node",
                     by_op ? Suggest(pin.pin.pattern, std::vector(ops.begin(), ops.end())) : ""));
  }
}

void WarnOfIdleIoRules(const Graph& graph, const TargetSet& targets, PassContext& context) {
  for (const IoRule& rule : context.options().io) {
    const std::string flag = absl::StrCat("--io ", Printable(rule.ToString()));
    const auto matches = [&](const Value* value) { return GlobMatches(rule.pattern, value->name); };
    if (std::ranges::none_of(graph.inputs(), matches) &&
        std::ranges::none_of(graph.outputs(), matches)) {
      context.Warn(absl::StrCat(flag, " matches no input or output"));
    } else if (rule.side == Side::kGpu && targets.primary() == nullptr) {
      context.Warn(absl::StrCat(flag, " has no effect, since --target names no GPU"));
    }
  }
}

struct AssignDevices : Pass {
  Info info() const override {
    return {"assign-devices", "Puts each node on a GPU target or the CPU, and records why.",
            Stage::kPlain, Stage::kAssigned};
  }

  absl::Status Run(Model& model, PassContext& context) const override {
    ASSIGN_OR_RETURN(const TargetSet targets, TargetSet::Resolve(context));
    RETURN_IF_ERROR(NormalizeForPlan(model, context));
    WarnOfIdlePins(model, targets, context);
    WarnOfIdleIoRules(model.graph(), targets, context);
    if (targets.gpu_count() > 1 && targets.runtime() == TargetRuntime::kOnnxRuntime) {
      context.Warn(
          "ONNX Runtime's providers use one GPU, so only onnx-run follows this plan's stages");
    }

    ASSIGN_OR_RETURN(const std::unique_ptr<Placer> placer, Placer::Create(model, context, targets));
    ASSIGN_OR_RETURN(const Placer::Solution solution,
                     context.options().gpu_memory ? FitGpuMemory(*placer, targets, model, context)
                                                  : placer->Solve());
    placer->Apply(solution);
    int64_t counts[2] = {};
    ForEachNode(model.graph(), [&](const Node& node) { ++counts[node.plan.side == Side::kGpu]; });
    context.Count("cpu-nodes", counts[0]);
    context.Count("gpu-nodes", counts[1]);
    return absl::OkStatus();
  }
};

}  // namespace

std::unique_ptr<Pass> MakeAssignDevices() { return std::make_unique<AssignDevices>(); }

}  // namespace onnxopt
