// plan-memory: declares aliases and workspaces, and records offsets for the user's sizes.
#include "passes/planning/plan_memory.h"

#include <algorithm>
#include <memory>

#include "ir/ops/state.h"
#include "ir/shapes/ranges.h"
#include "onnxopt/pass.h"
#include "onnxopt/status.h"
#include "passes/manager/given_sizes.h"
#include "passes/planning/aliases.h"
#include "passes/planning/binding.h"
#include "passes/planning/workspace.h"
#include "passes/state/definitions.h"
#include "passes/targets/target_set.h"

namespace onnxopt {
namespace {

template <typename Visit>
void ForEachValueAtAnyDepth(Model& model, const Visit& visit) {
  ForEachGraph(model.graph(), [&](const Graph& graph) { ForEachValue(graph, visit); });
}

void SetAsideWorkspaces(Model& model, const Shapes& shapes) {
  std::vector<int64_t>& sizes = model.plan.workspace_bytes;
  ForEachNode(model.graph(), [&](const Node& node) {
    const int stream = node.plan.stream.value_or(kHostStream);
    if (stream < 0 || stream >= kMaxStreams) return;
    const int64_t bytes = WorkspaceBytes(node, shapes);
    if (bytes == 0) return;
    if (stream >= std::ssize(sizes)) sizes.resize(stream + 1);
    sizes[stream] = std::max(sizes[stream], bytes);
  });
}

// Tells how to get offsets for the values that lack one only because an input axis has no size.
void NoteUnboundAxes(const Model& model, const Shapes& shapes, PassContext& context) {
  for (const Value* input : model.graph().inputs()) {
    const Fact& fact = shapes[*input];
    if (input->is_weight() || !fact.is_tensor() || fact.dims().has_value() || MostBytes(fact))
      continue;
    context.Note(absl::StrCat(
        "values whose size follows from a dynamic axis have no offset and are not counted; give "
        "each axis a size with --dim or --shape, as in ",
        SizingFlag(*input, fact, context.options())));
    return;
  }
}

struct PlanMemory : Pass {
  Info info() const override {
    return {"plan-memory", "Declare aliases and give each buffer an offset", Stage::kScheduled};
  }

  absl::Status Run(Model& model, PassContext& context) const override {
    return PlanBuffers(model, context, Binder::Effort::kThorough);
  }
};

}  // namespace

absl::Status PlanBuffers(Model& model, PassContext& context, Binder::Effort effort) {
  ASSIGN_OR_RETURN(const TargetSet targets, TargetSet::Resolve(context));
  ASSIGN_OR_RETURN(model.plan.input_shapes, BoundInputShapes(model, context.options()));
  ASSIGN_OR_RETURN(model.plan.limits, InputLimits(model, context.options()));
  ASSIGN_OR_RETURN(const auto symbolic, context.analyses().Symbolic(model));
  ASSIGN_OR_RETURN(const auto bound, ShapesOfPlan(model, model.plan, context.analyses()));

  ForEachValueAtAnyDepth(model, [](Value& value) { value.plan.alias_of = nullptr; });
  model.plan.reuse = context.options().reuse;
  if (model.plan.reuse) {
    const AliasCounts aliases = DeclareAliases(model, *symbolic);
    if (aliases.views > 0) context.Count("views", aliases.views);
    if (aliases.in_place > 0) context.Count("in-place", aliases.in_place);
  }
  model.plan.workspace_bytes.clear();
  if (targets.primary() != nullptr && targets.runtime() == TargetRuntime::kOnnxOpt) {
    SetAsideWorkspaces(model, *bound);
  }

  ASSIGN_OR_RETURN(const auto binder, Binder::Create(model));
  ASSIGN_OR_RETURN(const Binding binding, binder->Bind(bound, effort, !model.plan.limits.empty()));
  bool lacks_sizes = false;
  ForEachValueAtAnyDepth(model, [&](Value& value) {
    const Buffer& buffer = binding[value];
    const bool is_planned = value.producer() != nullptr || buffer.offset.has_value();
    value.plan.offset = buffer.offset;
    value.plan.bytes = is_planned ? buffer.bytes : std::nullopt;
    const bool is_state = value.plan.alias_of != nullptr && IsStateOp(*value.producer());
    lacks_sizes = lacks_sizes || (is_planned && !is_state && !buffer.bytes.has_value());
  });
  if (lacks_sizes) NoteUnboundAxes(model, *bound, context);
  model.plan.stage = Stage::kPlanned;
  return DefineStateOps(model, context);
}

std::unique_ptr<Pass> MakePlanMemory() { return std::make_unique<PlanMemory>(); }

}  // namespace onnxopt
