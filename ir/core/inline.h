// Replacing a node with a copy of the graph that it stands for.
#ifndef ONNXOPT_IR_CORE_INLINE_H_
#define ONNXOPT_IR_CORE_INLINE_H_

#include <vector>

#include "onnxopt/edit.h"
#include "onnxopt/graph.h"

namespace onnxopt {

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

#endif  // ONNXOPT_IR_CORE_INLINE_H_
