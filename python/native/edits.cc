#include "python/native/edits.h"

#include "ir/onnx/codec.h"
#include "ir/onnx/schemas.h"
#include "ir/support/text.h"
#include "python/native/data.h"
#include "python/native/facts.h"

namespace onnxopt::python {
namespace {

constexpr auto kEdit = Editing::Purpose::kEdit;
constexpr int kMostSlots = 1 << 20;

const ModelHandle& ModelOf(const Place& place) {
  return std::visit([](const auto& handle) -> const ModelHandle& { return handle.model; }, place);
}

// Moves the rewriter there, and returns the node that new ones will stand before.
Node& Enter(const Editing& edit, const Place& place) {
  const auto* node = std::get_if<NodeHandle>(&place);
  Node& before = node != nullptr ? edit[*node] : edit[std::get<GraphHandle>(place)].return_node();
  edit.rewriter().InsertBefore(before);
  return before;
}

// Raises unless `reader`, and so a new node just before it, may read `value`.
void CheckVisible(const Value& value, Node& reader) {
  Node* holder = AncestorIn(value.graph(), reader);
  if (holder != nullptr && (value.producer() == nullptr || value.producer()->Precedes(*holder))) {
    return;
  }
  Check(Invalid("'", Printable(value.name), "' is ",
                holder != nullptr ? "not written before " : "inside a graph, out of the reach of ",
                reader.Describe()));
}

std::vector<Value*> Visible(const Editing& edit, const std::vector<Operand>& operands,
                            Node& reader) {
  std::vector<Value*> values;
  for (const Operand& operand : operands) {
    values.push_back(operand ? &edit[*operand] : nullptr);
    if (operand) CheckVisible(*values.back(), reader);
  }
  return values;
}

void Assign(Rewriter& rewriter, Node& node, const std::string& name, Attribute::Data data) {
  rewriter.InsertBefore(node);
  if (const auto* axis = std::get_if<int64_t>(&data);
      axis && name == "axes" && node.domain.empty()) {
    data = std::vector{*axis};
  }
  if (const auto* axes = std::get_if<std::vector<int64_t>>(&data); axes && name == "axes") {
    return rewriter.SetAxes(node, *axes);
  }
  const bool floats = IsFloatAttribute(node, name) || HoldsFloats(AttributeOrDefault(node, name));
  if (!node.subgraphs().empty()) node.RemoveAttribute(name);  // It may own a graph.
  node.SetAttribute({name, Coerced(std::move(data), floats)});
}

int DepthOf(const Graph& graph) {
  return graph.parent() != nullptr ? 1 + DepthOf(graph.parent()->graph()) : 0;
}

int HeightOf(const Node& node) {
  int height = 0;
  for (const Graph* graph : node.subgraphs()) {
    height = std::max(height, 1);
    for (const Node& inner : graph->nodes()) height = std::max(height, 1 + HeightOf(inner));
  }
  return height;
}

void CheckDepth(int depth) {
  if (depth >= kMaxGraphDepth) Check(Invalid("graphs may be nested ", kMaxGraphDepth, " deep"));
}

// A rewriter does not hear of a change to the inputs of a graph.
void InferAgain(Editing& edit) {
  edit.rewriter().Refresh().IgnoreError();  // The next edit may make the shapes agree again.
  edit.Finish();
}

void PruneGraph(Graph& graph) {
  for (Node* next = graph.return_node().previous(); !next->is_return();) {
    Node& node = *std::exchange(next, next->previous());
    if (node.num_outputs() > 0 && IsUnread(node)) {
      graph.EraseNode(node);
    } else {
      for (Graph* inner : node.subgraphs()) PruneGraph(*inner);
    }
  }
  graph.EraseUnusedInitializers();
}

}  // namespace

int AxesSlot(const Node& node) {
  if (const OpDef* def = FindOp(node)) {
    for (const MovedAttribute& moved : def->moved) {
      if (moved.name == "axes" && node.opset() >= moved.opset) return moved.slot;
    }
  }
  return -1;
}

NodeHandle AddNode(const Place& place, const std::string& op, const std::vector<Operand>& inputs,
                   const std::map<std::string, nb::object>& attributes, int outputs) {
  const auto [domain, type] = SplitOpName(op);
  if (type.empty() || domain == kPlanDomain || domain == "ai.onnx") {
    Check(Invalid("'", Printable(op), "' names no operator; write 'Op' or 'my.domain:Op'"));
  }
  if (outputs < 1 || outputs > kMostSlots)
    Check(Invalid("a node cannot have ", outputs, " outputs"));
  std::vector<Attribute> converted;
  for (const auto& [name, value] : attributes) converted.push_back({name, AttributeOf(value)});

  Editing edit(ModelOf(place), kEdit);
  Rewriter& rewriter = edit.rewriter();
  const std::vector<Value*> values = Visible(edit, inputs, Enter(edit, place));
  Model& model = rewriter.model();
  if (domain.empty() && model.opset() == 0) model.SetOpset("", OpsetForExpansions(model));
  Node& node = rewriter.AddNode(op, values, outputs);
  for (Attribute& each : converted) Assign(rewriter, node, each.name, std::move(each.data));
  return HandleOf(ModelOf(place), node);
}

NodeHandle AddLike(const Place& place, const NodeHandle& original,
                   const std::vector<Operand>& inputs) {
  Editing edit(ModelOf(place), kEdit);
  Node& before = Enter(edit, place);
  Node& node = edit[original];
  for (const Value* captured : node.Captures()) CheckVisible(*captured, before);
  for (const Graph* graph : node.subgraphs()) {
    if (AncestorIn(*graph, before) != nullptr) Check(Invalid("a node cannot hold its own copy"));
  }
  CheckDepth(DepthOf(before.graph()) + HeightOf(node));
  return HandleOf(ModelOf(place), edit.rewriter().AddLike(node, Visible(edit, inputs, before)));
}

ValueHandle AddConstant(const Place& place, nb::handle array, const std::string& name) {
  Tensor tensor = WeightOf(array);
  Editing edit(ModelOf(place), kEdit);
  Enter(edit, place);
  return HandleOf(ModelOf(place), *edit.rewriter().Constant(std::move(tensor), name));
}

bool Replace(const NodeHandle& node, const std::vector<Operand>& values) {
  Editing edit(node.model, kEdit);
  Node& old = Enter(edit, node);
  if (std::ssize(values) > old.num_outputs()) {
    Check(Invalid(old.Describe(), " has no output ", old.num_outputs()));
  }
  for (const Operand& value : values) {
    if (value && edit[*value].producer() == &old) {
      Check(Invalid(old.Describe(), " cannot be replaced with its own output"));
    }
  }
  const bool replaced = edit.rewriter().Replace(old, Visible(edit, values, old));
  edit.Finish(/*failed=*/!replaced);
  return replaced;
}

void Erase(const NodeHandle& node) {
  const Editing edit(node.model, kEdit);
  Node& doomed = edit[node];
  for (const Value* output : doomed.outputs()) {
    if (output == nullptr || output->uses().empty()) continue;
    Check(Invalid(doomed.Describe(), " cannot be erased while '", Printable(output->name),
                  "' is read, by ", output->uses()[0].node->Describe()));
  }
  doomed.graph().EraseNode(doomed);
}

void SetInput(const NodeHandle& node, int slot, const Operand& value) {
  const Editing edit(node.model, kEdit);
  Node& reader = edit[node];
  if (slot < 0 || slot >= kMostSlots) Check(Invalid("a node has no input ", slot));
  reader.SetInput(slot, Visible(edit, {value}, reader)[0]);
  while (reader.num_inputs() > 0 && reader.inputs().back() == nullptr) {
    reader.RemoveInput(reader.num_inputs() - 1);
  }
}

void SetAttribute(const NodeHandle& node, const std::string& name, nb::handle value) {
  Attribute::Data data = value.is_none() ? Attribute::Data() : AttributeOf(value);
  if (const int slot = AxesSlot(Find(node)); value.is_none() && name == "axes" && slot >= 0) {
    return SetInput(node, slot, std::nullopt);
  }
  const Editing edit(node.model, kEdit);
  if (value.is_none()) return edit[node].RemoveAttribute(name);
  Assign(edit.rewriter(), edit[node], name, std::move(data));
}

GraphHandle AddGraph(const NodeHandle& node, const std::string& attribute) {
  const Editing edit(node.model, kEdit);
  Node& holder = edit[node];
  CheckDepth(DepthOf(holder.graph()) + 1);
  holder.RemoveAttribute(attribute);
  Graph& graph = holder.AddSubgraph(attribute);
  graph.name = absl::StrCat(holder.name, "_", attribute);
  return HandleOf(node.model, graph);
}

void RenameNode(const NodeHandle& node, const std::string& name) {
  const Editing edit(node.model, kEdit);
  edit.rewriter().namer().NodeName(name);  // So that no new node gets it too.
  edit[node].name = name;
}

void ReplaceUses(const ValueHandle& value, const ValueHandle& other,
                 const std::vector<NodeHandle>& except) {
  const Editing edit(value.model, kEdit);
  Value& replacement = edit[other];
  std::vector<Use> uses(edit[value].uses().begin(), edit[value].uses().end());
  std::erase_if(uses, [&](const Use& use) {
    return std::ranges::count(except, HandleOf(value.model, *use.node)) > 0;
  });
  for (const Use& use : uses) {
    CheckVisible(replacement, *use.node);
    if (use.node->is_return()) edit.CheckInterface(use.node->graph());
  }
  for (const Use& use : uses) use.Set(&replacement);
}

void SetWeight(const ValueHandle& value, nb::handle array) {
  if (array.is_none()) throw nb::type_error("a weight is an array; prune() erases an unread one");
  Tensor tensor = WeightOf(array);
  const Editing edit(value.model, kEdit);
  Value& weight = edit[value];
  edit.CheckInterface(weight.graph());
  if (!weight.is_weight()) Check(Invalid("'", Printable(weight.name), "' is no weight"));
  if (Conflict(DeclaredFact(weight.type), FactOf(tensor))) {
    weight.type = Type::TensorOf(tensor.dtype(), tensor.dims());
  }
  weight.set_initializer(std::move(tensor));
}

void Declare(const ValueHandle& value, nb::handle dtype, nb::handle shape) {
  Type type = DeclaredType(dtype, shape);
  Editing edit(value.model, kEdit);
  edit.CheckInterface(edit[value].graph());
  edit[value].type = std::move(type);
  Find(value.model).Touch();
  if (edit[value].is_input()) InferAgain(edit);
}

void RenameValue(const ValueHandle& value, const std::string& name) {
  const Editing edit(value.model, kEdit);
  edit.CheckInterface(edit[value].graph());
  if (name.empty()) Check(Invalid("a value needs a name"));
  edit.rewriter().namer().ValueName(name);
  edit[value].name = name;
}

ValueHandle AddInput(const GraphHandle& graph, const std::string& name, nb::handle dtype,
                     nb::handle shape) {
  Type type = DeclaredType(dtype, shape);
  Editing edit(graph.model, kEdit);
  edit.CheckInterface(edit[graph]);
  if (name.empty()) Check(Invalid("a value needs a name"));
  edit.rewriter().namer().ValueName(name);
  const ValueHandle input = HandleOf(graph.model, edit[graph].AddInput(name, std::move(type)));
  InferAgain(edit);
  return input;
}

void RemoveInput(const GraphHandle& graph, const ValueHandle& input) {
  Editing edit(graph.model, kEdit);
  Graph& owner = edit[graph];
  edit.CheckInterface(owner);
  const Value& value = edit[input];
  const auto* found = std::ranges::find(owner.inputs(), &value);
  if (found == owner.inputs().end() || (!value.is_weight() && !value.uses().empty())) {
    Check(Invalid("'", Printable(value.name), "' is ",
                  found == owner.inputs().end() ? "no input of this graph" : "still read"));
  }
  owner.RemoveInput(static_cast<int>(found - owner.inputs().begin()));
  InferAgain(edit);
}

void SetOutputs(const GraphHandle& graph, const std::vector<ValueHandle>& values) {
  Editing edit(graph.model, kEdit);
  edit.CheckInterface(edit[graph]);
  Node& end = edit[graph].return_node();
  const std::vector<Value*> outputs = Visible(edit, {values.begin(), values.end()}, end);
  while (end.num_inputs() > 0) end.RemoveInput(end.num_inputs() - 1);
  for (Value* output : outputs) end.AddInput(output);
  for (Value* output : outputs) {
    if (output->type.kind != TypeKind::kUnknown || end.graph().parent() != nullptr) continue;
    output->type = TypeOf(edit.rewriter().fact(*output));  // ONNX requires it.
  }
  edit.Finish();
}

void Prune(const GraphHandle& graph) {
  const Editing edit(graph.model, kEdit);
  edit.CheckInterface(edit[graph]);
  PruneGraph(edit[graph]);
}

}  // namespace onnxopt::python
