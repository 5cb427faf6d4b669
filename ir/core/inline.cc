// Replacing a node with a copy of the graph that it stands for.
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "onnxopt/edit.h"
#include "onnxopt/op.h"

namespace onnxopt {
namespace {

void CopyAttribute(const Attribute& from, const std::string& name, Node& to) {
  const auto copy_graph = [&](const Graph& graph, bool in_list) {
    ValueMapping mapping;
    CloneGraph(graph, to.AddSubgraph(name, in_list), mapping);
  };
  if (const auto* graph = std::get_if<Graph*>(&from.data)) {
    copy_graph(**graph, false);
  } else if (const auto* graphs = std::get_if<std::vector<Graph*>>(&from.data)) {
    for (const Graph* each : *graphs) copy_graph(*each, true);
  } else if (!std::holds_alternative<std::monostate>(from.data)) {
    to.SetAttribute({name, from.data});
  }
}

void ResolveReferences(Node& node, const Node& call, const Function& function) {
  for (const Graph* subgraph : node.subgraphs()) {
    for (Node& inner : subgraph->nodes()) ResolveReferences(inner, call, function);
  }
  std::vector<std::pair<std::string, std::string>> references;
  for (const Attribute& attribute : node.attributes()) {
    if (const auto* reference = std::get_if<Attribute::Reference>(&attribute.data)) {
      references.emplace_back(attribute.name, reference->name);
    }
  }
  for (const auto& [name, source] : references) {
    node.RemoveAttribute(name);
    const auto fallback = std::ranges::find(function.attributes, source, &Attribute::name);
    if (const Attribute* given = call.FindAttribute(source)) {
      CopyAttribute(*given, name, node);
    } else if (fallback != function.attributes.end()) {
      CopyAttribute(*fallback, name, node);
    }
  }
}

void Rename(Node& node, std::string_view prefix, Namer& namer) {
  const auto rename = [&](Value& value) {
    value.name = namer.ValueName(absl::StrCat(prefix, value.name));
  };
  if (!node.name.empty() || !prefix.empty()) {
    node.name = namer.NodeName(absl::StrCat(prefix, node.name.empty() ? node.op : node.name));
  }
  for (Value* output : node.outputs()) {
    if (output != nullptr) rename(*output);
  }
  for (Graph* subgraph : node.subgraphs()) {
    ForEachValue(*subgraph, [&](Value& value) {
      if (value.producer() == nullptr) rename(value);
    });
    for (Node& inner : subgraph->nodes()) Rename(inner, prefix, namer);
  }
}

// Hands the uses and names of `node`'s outputs to `results`, and erases it.
void Replace(Node& node, absl::Span<Value* const> results, std::vector<Node*>& added) {
  absl::flat_hash_set<const Value*> unclaimed;
  for (const Node* each : added) unclaimed.insert(each->outputs().begin(), each->outputs().end());
  for (int slot = 0; slot < node.num_outputs(); ++slot) {
    Value* output = node.output(slot);
    if (output == nullptr) continue;
    Value* result = results[slot];
    if (unclaimed.erase(result) == 0) {
      if (!output->is_output()) {
        output->ReplaceAllUsesWith(*result);
        continue;
      }
      added.push_back(&node.graph().AddNode("Identity", {result}, {""}, &node));
      result = added.back()->output();
    }
    TakeOver(*output, *result);
  }
  node.graph().EraseNode(node);
}

}  // namespace

bool CanInline(const Node& call) {
  const Model& model = call.graph().model();
  const Function* function = model.FindFunction(call);
  if (function == nullptr) return false;
  const Graph& body = function->body;
  if (call.num_outputs() > std::ssize(body.outputs())) return false;
  for (int slot = 0; slot < std::ssize(body.inputs()); ++slot) {
    if (call.input(slot) != nullptr) continue;
    for (const Use use : body.inputs()[slot]->uses()) {
      if (use.node->is_return()) return false;
    }
  }
  bool same = true;
  ForEachNode(body, [&](const Node& node) {
    const int outside = model.opset(node.domain);
    if (!same || outside == 0 || outside == node.opset() || model.FindFunction(node) != nullptr)
      return;
    const std::optional<int> version = SinceVersion(node.domain, node.op, outside);
    same = version && version == SinceVersion(node.domain, node.op, node.opset());
  });
  return same;
}

std::vector<Node*> InlineCall(Node& call, Namer& namer) {
  Model& model = call.graph().model();
  const Function& function = *model.FindFunction(call);
  for (const OpsetImport& opset : function.opsets) {
    if (model.opset(opset.domain) == 0) model.SetOpset(opset.domain, opset.version);
  }
  ValueMapping mapping;
  for (int slot = 0; slot < std::ssize(function.body.inputs()); ++slot) {
    mapping[function.body.inputs()[slot]] = call.input(slot);
  }
  // So that a pin on "NAME*" reaches the call's nodes. Names must not grow without bound, though.
  const std::string prefix = call.name.empty() || call.name.size() > 256 ? "" : call.name + "/";
  std::vector<Node*> added;
  for (const Node& original : function.body.nodes()) {
    Node& node = *added.emplace_back(&CloneNode(original, call.graph(), &call, mapping));
    node.plan = {};
    for (Value* output : node.outputs()) {
      if (output == nullptr) continue;
      output->type = {};  // What a function declares need not hold for each of its calls.
      output->plan = {};
    }
    ResolveReferences(node, call, function);
    Rename(node, prefix, namer);
  }
  std::vector<Value*> results;
  for (const Value* output : function.body.outputs()) results.push_back(mapping[output]);
  Replace(call, results, added);
  return added;
}

Value& MoveWeight(Value& weight, Graph& graph) {
  Value& moved = weight.initializer() != nullptr
                     ? graph.AddInitializer(weight.name, *weight.initializer())
                     : graph.AddInitializer(weight.name, *weight.sparse_initializer());
  moved.annotations = weight.annotations;
  weight.ReplaceAllUsesWith(moved);
  return moved;
}

std::vector<Node*> InlineBranch(Node& node, const Graph& branch) {
  Graph& graph = node.graph();
  for (Value* weight : branch.initializers()) {
    MoveWeight(*weight, graph);
  }
  std::vector<Node*> added;
  for (Node& inner : branch.nodes()) {
    graph.MoveNode(inner, &node);
    added.push_back(&inner);
  }
  Replace(node, std::vector(branch.outputs().begin(), branch.outputs().end()), added);
  return added;
}

}  // namespace onnxopt
