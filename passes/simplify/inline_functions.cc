#include "absl/container/flat_hash_set.h"
#include "ir/inline.h"
#include "ir/onnx/codec.h"
#include "ir/status.h"
#include "passes/placement/target_set.h"
#include "passes/placement/target_table.h"
#include "passes/simplify/rewrites.h"

namespace onnxopt {
namespace {

// A call stays where the user means it as one node: a target has a kernel for it, or a pin would
// lose its match. Copies and fused calls are strip-lowering's.
bool MustStay(const Node& call, const TargetSet& targets) {
  const ResolvedPin* pin = targets.PinOf(call);
  return call.domain == kPlanDomain || (pin != nullptr && !pin->pin.pattern.ends_with('*')) ||
         std::ranges::any_of(targets.gpus(), [&](const Target* target) {
           return target->table().Find(call.domain, call.op) != nullptr;
         });
}

void EraseUncalled(Model& model) {
  absl::flat_hash_set<const Function*> called;
  std::vector<const Graph*> pending = {&model.graph()};
  while (!pending.empty()) {
    const Graph* graph = pending.back();
    pending.pop_back();
    ForEachNode(*graph, [&](const Node& node) {
      const Function* callee = model.FindFunction(node);
      if (callee != nullptr && called.insert(callee).second) pending.push_back(&callee->body);
    });
  }
  std::vector<Function*> uncalled;
  for (const std::unique_ptr<Function>& function : model.functions()) {
    if (!called.contains(function.get())) uncalled.push_back(function.get());
  }
  model.EraseFunctions(uncalled);
}

}  // namespace

absl::Status InlineFunctions(Rewriter& rewriter) {
  Model& model = rewriter.model();
  if (model.functions().empty()) return absl::OkStatus();
  // A model that was built in memory has not met these limits, and a recursion would never end.
  RETURN_IF_ERROR(CheckFunctionLimits(model));
  ASSIGN_OR_RETURN(const TargetSet targets, TargetSet::Resolve(rewriter.context()));
  std::vector<Graph*> pending = {&model.graph()};
  while (!pending.empty()) {
    Graph& graph = *pending.back();
    pending.pop_back();
    for (Node* node = graph.return_node().next(); !node->is_return(); node = node->next()) {
      if (CanInline(*node) && !MustStay(*node, targets)) {
        Node& call = *std::exchange(node, node->previous());  // Its body comes next.
        InlineCall(call, rewriter.namer());
        rewriter.context().Count("inlined calls");
      } else {
        pending.insert(pending.end(), node->subgraphs().begin(), node->subgraphs().end());
      }
    }
  }
  EraseUncalled(model);
  RETURN_IF_ERROR(rewriter.Prepare());  // Bodies bring Constant nodes and unnamed ones.
  return absl::OkStatus();
}

}  // namespace onnxopt
