// Edits that several passes share.
#ifndef ONNXOPT_EDIT_H_
#define ONNXOPT_EDIT_H_

#include <string>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "onnxopt/graph.h"

namespace onnxopt {

// Hands out names that no value, or no node, has in any scope of a graph. Make one for a whole
// pass: it reads the graph once.
class Namer {
 public:
  explicit Namer(Graph& graph);

  // `wanted` if it is free, else `wanted_1`, `wanted_2` and so on.
  std::string ValueName(std::string_view wanted) { return Take(values_, wanted); }
  std::string NodeName(std::string_view wanted) { return Take(nodes_, wanted); }

 private:
  using Taken = absl::flat_hash_map<std::string, int>;  // With the last suffix tried.
  static std::string Take(Taken& taken, std::string_view wanted);

  Taken values_;
  Taken nodes_;
};

// From originals to their copies. A value that is not in it stands for itself.
using ValueMapping = absl::flat_hash_map<const Value*, Value*>;

// Copies `node` and its graphs into `graph`, which may be of another model, before `before` or at
// the end. Names and annotations are kept, and so is the plan apart from the node's own waits. The
// outputs are added to `mapping`.
Node& CloneNode(const Node& node, Graph& graph, Node* before, ValueMapping& mapping);

// Copies all of `from` into the empty graph `to`.
void CloneGraph(const Graph& from, Graph& to, ValueMapping& mapping);

// Copies `function` into `model`.
Function& CloneFunction(const Function& function, Model& model);

// The node of `graph` that is `node` or holds it at some depth; null when there is none.
Node* AncestorIn(const Graph& graph, Node& node);

}  // namespace onnxopt

#endif  // ONNXOPT_EDIT_H_
