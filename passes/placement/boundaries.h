// Where values cross between the host and a GPU, or between two GPUs.
#ifndef ONNXOPT_PASSES_PLACEMENT_BOUNDARIES_H_
#define ONNXOPT_PASSES_PLACEMENT_BOUNDARIES_H_

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "onnxopt/graph.h"

namespace onnxopt {

// A value, and the slots that read its bytes in one memory where it does not live.
struct Boundary {
  Value* value = nullptr;
  std::vector<Use> far_uses;    // In issue order, at any depth; return nodes' slots too.
  std::optional<int> gpu = {};  // Where they read; empty for the host.

  bool is_upload() const { return value->plan.side == Side::kHost; }
  bool is_peer_copy() const { return !is_upload() && gpu.has_value(); }
};

// In the order of their first far uses. A weight has none. Fails on a node that has no device.
absl::StatusOr<std::vector<Boundary>> FindBoundaries(const Model& model);

// Calls `visit` on each node of `graph` after the nodes of its graphs, and last on the return node.
template <typename Visit>
void ForEachReader(const Graph& graph, const Visit& visit) {
  for (Node& node : graph.nodes()) {
    for (const Graph* subgraph : node.subgraphs()) ForEachReader(*subgraph, visit);
    visit(node);
  }
  visit(graph.return_node());
}

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_PLACEMENT_BOUNDARIES_H_
