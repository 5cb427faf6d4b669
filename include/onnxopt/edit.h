// Naming, copying and inlining.
#ifndef ONNXOPT_EDIT_H_
#define ONNXOPT_EDIT_H_

#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "absl/status/status.h"
#include "onnxopt/graph.h"

namespace onnxopt {

// Hands out names that no value, or no node, has in any scope of a graph. Make one for a whole
// pass: it reads the graph once.
class Namer {
 public:
  explicit Namer(Graph& graph);
  ~Namer();

  // `wanted` if it is free, else `wanted_1`, `wanted_2` and so on.
  std::string ValueName(std::string_view wanted);
  std::string NodeName(std::string_view wanted);

 private:
  struct Taken;
  std::unique_ptr<Taken> values_;
  std::unique_ptr<Taken> nodes_;
};

// From originals to their copies. A value that is not in it stands for itself.
using ValueMapping = std::unordered_map<const Value*, Value*>;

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

// Whether `node` may read `value`, given that the value's writer comes before it.
bool InScope(const Value& value, const Node& node);

// The values that must exist for `node` to run: its graphs' captures, then its inputs.
std::vector<Value*> ValuesReadBy(const Node& node);
// Whether nothing reads any output of `node`.
bool IsUnread(const Node& node);

// Gives `to` the name, declared type, annotations and uses of `from`.
void TakeOver(Value& from, Value& to);

// Refuses recursive functions, and those whose inlining would pass the limits of docs/formats.md.
absl::Status CheckFunctionLimits(const Model& model);
// Whether `call` calls a local function whose operators mean the same at the model's opsets.
bool CanInline(const Node& call);

// Both erase the node and return those that take its place, in order. Its results keep their names.
//
// One level of a call for which CanInline holds. Attribute references are resolved, and the copies
// get names from `namer` and no plan.
std::vector<Node*> InlineCall(Node& call, Namer& namer);
// One of the node's own graphs that has no inputs: a branch of an If. Its nodes are moved as they
// are, so names must be unique over all scopes.
std::vector<Node*> InlineBranch(Node& node, const Graph& branch);

// Hands the name, bytes and uses of `weight` to a new initializer of an enclosing graph. The caller
// erases the old one.
Value& MoveWeight(Value& weight, Graph& graph);

}  // namespace onnxopt

#endif  // ONNXOPT_EDIT_H_
