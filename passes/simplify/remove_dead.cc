#include "passes/simplify/rewrites.h"

namespace onnxopt {
namespace {

// An If's results and a Loop's scanned outputs stand alone, so each can go by itself.
int RemoveUnreadResults(Node& node) {
  const bool is_loop = node.Is("Loop");
  if (!is_loop && !node.Is("If")) return 0;
  const int shift = is_loop ? 1 : 0;  // A body returns its condition first.
  for (const Graph* graph : node.subgraphs()) {
    if (std::ssize(graph->outputs()) != node.num_outputs() + shift) return 0;
  }
  const int first = is_loop ? std::max(node.num_inputs() - 2, 0) : 0;
  int removed = 0;
  for (int slot = node.num_outputs() - 1; slot >= first; --slot) {
    if (node.output(slot) != nullptr && !node.output(slot)->uses().empty()) continue;
    for (const Graph* graph : node.subgraphs()) graph->return_node().RemoveInput(slot + shift);
    node.RemoveOutput(slot);
    ++removed;
  }
  return removed;
}

// Backwards, so that one sweep takes a whole dead chain.
int RemoveDeadIn(Graph& graph) {
  int removed = 0;
  for (Node* next = graph.return_node().previous(); !next->is_return();) {
    Node& node = *std::exchange(next, next->previous());
    // A node with no outputs at all is there for its effect.
    if (node.num_outputs() > 0 && IsUnread(node)) {
      graph.EraseNode(node);
      ++removed;
      continue;
    }
    removed += RemoveUnreadResults(node);
    for (Graph* subgraph : node.subgraphs()) removed += RemoveDeadIn(*subgraph);
  }
  graph.EraseUnusedInitializers();
  return removed;
}

}  // namespace

absl::Status RemoveDead(Rewriter& r, WeightBudget& /*budget*/) {
  const int removed = RemoveDeadIn(r.model().graph());
  if (removed > 0) r.context().Count("dead nodes", removed);
  return absl::OkStatus();
}

}  // namespace onnxopt
