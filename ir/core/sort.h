// Topological order.
#ifndef ONNXOPT_IR_CORE_SORT_H_
#define ONNXOPT_IR_CORE_SORT_H_

#include "absl/status/status.h"
#include "onnxopt/graph.h"

namespace onnxopt {

// Puts each node of `graph` itself after those that it or its graphs read. A graph that is in order
// keeps its order. Fails on a cycle.
absl::Status SortNodes(Graph& graph);

}  // namespace onnxopt

#endif  // ONNXOPT_IR_CORE_SORT_H_
