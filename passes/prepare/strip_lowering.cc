// strip-lowering: gives back a plain model.
#include "ir/ops/state.h"
#include "onnxopt/edit.h"
#include "onnxopt/op.h"
#include "onnxopt/pass.h"
#include "onnxopt/status.h"
#include "passes/fusion/fused.h"
#include "passes/state/definitions.h"
#include "passes/state/pairs.h"

namespace onnxopt {
namespace {

// Takes out a node that hands its input on unchanged.
void Bypass(Node& node) {
  Value& source = *node.input(0);
  Value& result = *node.output();
  if (result.is_output()) {
    if (source.producer() == nullptr || &source.graph() != &node.graph() || source.is_output()) {
      // The source cannot become this output, which only a plan from elsewhere brings about.
      node.domain.clear();
      node.op = "Identity";
      node.graph().model().Touch();
      return;
    }
    if (node.graph().parent() == nullptr) {
      source.name = result.name;
      source.type = result.type;
      source.annotations = result.annotations;
    }
  }
  result.ReplaceAllUsesWith(source);
  node.graph().EraseNode(node);
}

void ClearPlan(Model& model) {
  model.plan = {};
  ForEachGraph(model.graph(), [](const Graph& graph) {
    ForEachValue(graph, [](Value& value) { value.plan = {}; });
    for (Node& node : graph.nodes()) node.plan = {};
    graph.return_node().plan = {};
  });
}

// Keeps what a node still calls, so that a model with operators of a later version stays valid.
void EraseDomain(Model& model) {
  bool in_use = false;
  bool is_imported = false;
  ForEachNode(model.graph(), [&](const Node& node) {
    is_imported |= node.domain == kPlanDomain;
    in_use |= node.domain == kPlanDomain && !IsStateOp(node);
  });
  if (in_use) return;
  std::vector<Function*> doomed;
  for (const auto& function : model.functions()) {
    if (function->domain == kPlanDomain) doomed.push_back(function.get());
  }
  model.EraseFunctions(doomed);
  if (is_imported) return;
  std::erase_if(model.opsets, [](const OpsetImport& entry) { return entry.domain == kPlanDomain; });
}

struct StripLowering : Pass {
  Info info() const override {
    return {"strip-lowering", "Removes the plan, copies, waits and layouts, and undoes fusion."};
  }

  absl::Status Run(Model& model, PassContext& context) const override {
    // Its expansion would hide from place-state how a cache grows.
    const bool keeps_state = KeepsStatePairs(model, context);
    std::vector<StatePair> state = keeps_state ? model.plan.state : std::vector<StatePair>();
    if (keeps_state) {
      UndefineStateOps(model);
    } else {
      RETURN_IF_ERROR(DefineStateOps(model, context));
    }
    std::vector<Node*> fused;
    std::vector<Node*> added;
    ForEachNode(model.graph(), [&](Node& node) {
      if (node.domain != kPlanDomain) return;
      const bool hands_on = IsCopy(node) || IsHostWait(node) || node.op == kRelayoutOp;
      if ((FusedKindOf(node) || IsStateOp(node)) && CanInline(node)) {
        if (!IsStateOp(node)) node.name.clear();  // So that its members keep their own names.
        fused.push_back(&node);
      } else if (hands_on && node.input(0) != nullptr && node.output() != nullptr &&
                 node.num_outputs() == 1) {
        added.push_back(&node);
      }
    });
    Namer namer(model.graph());
    for (Node* call : fused) InlineCall(*call, namer);
    for (Node* node : added) Bypass(*node);
    ClearPlan(model);
    model.plan.state = std::move(state);
    EraseDomain(model);
    context.Count("inlined", std::ssize(fused));
    context.Count("removed", std::ssize(added));
    return absl::OkStatus();
  }
};

}  // namespace

std::unique_ptr<Pass> MakeStripLowering() { return std::make_unique<StripLowering>(); }

}  // namespace onnxopt
