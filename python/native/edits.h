// The edits that Python can make. Each is checked first, so that a model is well formed at all
// times: every value is written before it is read, and in a graph that its reader can see.
#ifndef ONNXOPT_PYTHON_NATIVE_EDITS_H_
#define ONNXOPT_PYTHON_NATIVE_EDITS_H_

#include <optional>
#include <string>
#include <vector>

#include "python/native/handles.h"

namespace onnxopt::python {

using Operand = std::optional<ValueHandle>;  // Empty where it is omitted.
// Where new nodes go: before a node, or at the end of a graph.
using Place = std::variant<NodeHandle, GraphHandle>;

// The input that has taken the place of the attribute "axes" at the node's opset, or -1.
int AxesSlot(const Node& node);

NodeHandle AddNode(const Place& place, const std::string& op, const std::vector<Operand>& inputs,
                   const std::map<std::string, nb::object>& attributes, int outputs);
NodeHandle AddLike(const Place& place, const NodeHandle& original,
                   const std::vector<Operand>& inputs);
ValueHandle AddConstant(const Place& place, nb::handle array, const std::string& name);

bool Replace(const NodeHandle& node, const std::vector<Operand>& values);
void Erase(const NodeHandle& node);
void SetInput(const NodeHandle& node, int slot, const Operand& value);
void SetAttribute(const NodeHandle& node, const std::string& name, nb::handle value);
GraphHandle AddGraph(const NodeHandle& node, const std::string& attribute);
void RenameNode(const NodeHandle& node, const std::string& name);

void ReplaceUses(const ValueHandle& value, const ValueHandle& other,
                 const std::vector<NodeHandle>& except);
void SetWeight(const ValueHandle& value, nb::handle array);
void Declare(const ValueHandle& value, nb::handle dtype, nb::handle shape);
void RenameValue(const ValueHandle& value, const std::string& name);

ValueHandle AddInput(const GraphHandle& graph, const std::string& name, nb::handle dtype,
                     nb::handle shape);
void RemoveInput(const GraphHandle& graph, const ValueHandle& input);
void SetOutputs(const GraphHandle& graph, const std::vector<ValueHandle>& values);
void Prune(const GraphHandle& graph);

}  // namespace onnxopt::python

#endif  // ONNXOPT_PYTHON_NATIVE_EDITS_H_
