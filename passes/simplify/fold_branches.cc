#include "passes/simplify/rewrites.h"

namespace onnxopt {
namespace {

bool FoldBranch(Match& m, Rewriter& r) {
  Node& node = m.root();
  const std::optional<Dims> condition = IntsOf(r, node, 0);
  if (!condition || condition->size() != 1) return r.Decline("its condition is not known");
  const Graph* branch = node.GetGraph((*condition)[0] != 0 ? "then_branch" : "else_branch");
  if (branch == nullptr || !branch->inputs().empty() ||
      std::ssize(branch->outputs()) != node.num_outputs()) {
    return false;
  }
  for (Node* added : InlineBranch(node, *branch)) {
    if (added->name.empty()) added->name = r.namer().NodeName(added->op);
  }
  return true;
}

}  // namespace

absl::Status FoldBranches(Rewriter& r, WeightBudget& /*budget*/) {
  return SweepAs(r, "folded branches", {{"fold-branch", Op("If"), FoldBranch}});
}

}  // namespace onnxopt
