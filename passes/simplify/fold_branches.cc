#include "ir/core/inline.h"
#include "passes/simplify/rewrites.h"

namespace onnxopt {

void FoldBranches(Rewriter& rewriter) {
  rewriter.Apply("folded branches", [&](Node& node) {
    if (!node.Is("If")) return false;
    const std::optional<Dims> condition = rewriter.Ints(node, 0);
    if (!condition || condition->size() != 1) return false;
    const Graph* branch = node.GetGraph((*condition)[0] != 0 ? "then_branch" : "else_branch");
    if (branch == nullptr || !branch->inputs().empty() ||
        std::ssize(branch->outputs()) != node.num_outputs()) {
      return false;
    }
    for (Node* added : InlineBranch(node, *branch)) {
      if (added->name.empty()) added->name = rewriter.namer().NodeName(added->op);
    }
    return true;
  });
}

}  // namespace onnxopt
