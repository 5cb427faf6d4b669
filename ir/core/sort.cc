#include "ir/core/sort.h"

#include "absl/container/flat_hash_map.h"
#include "ir/support/text.h"
#include "onnxopt/status.h"

namespace onnxopt {

// Depth-first search that places a node once all that it reads is placed.
absl::Status SortNodes(Graph& graph) {
  struct Frame {
    Node* node;
    std::vector<Value*> reads;
    size_t next = 0;
  };
  absl::flat_hash_map<const Node*, bool> placed;  // False while a node is on the stack.
  std::vector<Frame> stack;
  std::vector<Node*> order;
  const auto push = [&](Node& node) {
    Frame& frame = stack.emplace_back(&node, node.Captures());
    frame.reads.insert(frame.reads.begin(), node.inputs().begin(), node.inputs().end());
  };
  for (Node& root : graph.nodes()) {
    if (placed.try_emplace(&root, false).second) push(root);
    while (!stack.empty()) {
      Frame& frame = stack.back();
      if (frame.next == frame.reads.size()) {
        placed[frame.node] = true;
        order.push_back(frame.node);
        stack.pop_back();
        continue;
      }
      const Value* value = frame.reads[frame.next++];
      if (value == nullptr || value->producer() == nullptr || &value->graph() != &graph) continue;
      const auto [it, is_new] = placed.try_emplace(value->producer(), false);
      if (is_new) {
        push(*value->producer());
      } else if (!it->second) {
        return Invalid("the graph has a cycle: ", frame.node->Describe(), " reads '",
                       Printable(value->name),
                       "', which depends on that node's own result; only a "
                       "Loop or Scan can feed a value back");
      }
    }
  }
  for (Node* node : order) graph.MoveNode(*node, nullptr);
  return absl::OkStatus();
}

}  // namespace onnxopt
