#include "onnxopt/edit.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"

namespace onnxopt {
namespace {

Value* Mapped(Value* value, const ValueMapping& mapping) {
  const auto found = mapping.find(value);
  return found != mapping.end() ? found->second : value;
}

void CopyDetails(const Value& from, Value& to, ValueMapping& mapping) {
  to.type = from.type;
  to.annotations = from.annotations;
  to.plan = from.plan;
  to.plan.alias_of = Mapped(from.plan.alias_of, mapping);
  mapping[&from] = &to;
}

}  // namespace

struct Namer::Taken {
  std::string Take(std::string_view wanted) {
    std::string name(wanted);
    while (!names.try_emplace(name, 0).second) name = absl::StrCat(wanted, "_", ++names[wanted]);
    return name;
  }

  absl::flat_hash_map<std::string, int> names;  // With the last suffix tried.
};

Namer::Namer(Graph& graph) : values_(std::make_unique<Taken>()), nodes_(std::make_unique<Taken>()) {
  ForEachGraph(graph, [&](const Graph& scope) {
    ForEachValue(scope, [&](const Value& value) { values_->names.try_emplace(value.name, 0); });
    for (const Node& node : scope.nodes()) nodes_->names.try_emplace(node.name, 0);
  });
}

Namer::~Namer() = default;

std::string Namer::ValueName(std::string_view wanted) { return values_->Take(wanted); }
std::string Namer::NodeName(std::string_view wanted) { return nodes_->Take(wanted); }

Node& CloneNode(const Node& node, Graph& graph, Node* before, ValueMapping& mapping) {
  Node& copy = graph.AddNode(node.op, {}, {}, before);
  copy.domain = node.domain;
  copy.overload = node.overload;
  copy.name = node.name;
  copy.annotations = node.annotations;
  copy.plan = node.plan;
  copy.plan.waits.clear();
  for (Value* input : node.inputs()) copy.AddInput(Mapped(input, mapping));
  for (Attribute attribute : node.attributes()) {
    if (auto* single = std::get_if<Graph*>(&attribute.data)) {
      const Graph& original = **single;
      *single = &copy.AddSubgraph(attribute.name);
      CloneGraph(original, **single, mapping);
    } else if (auto* list = std::get_if<std::vector<Graph*>>(&attribute.data)) {
      for (Graph*& element : *list) {
        const Graph& original = *element;
        element = &copy.AddSubgraph(attribute.name, /*in_list=*/true);
        CloneGraph(original, *element, mapping);
      }
    }
    copy.SetAttribute(std::move(attribute));
  }
  for (const Value* output : node.outputs()) {
    if (output == nullptr) {
      copy.AddOmittedOutput();
    } else {
      CopyDetails(*output, copy.AddOutput(output->name), mapping);
    }
  }
  return copy;
}

void CloneGraph(const Graph& from, Graph& to, ValueMapping& mapping) {
  to.name = from.name;
  to.annotations = from.annotations;
  for (const Value* input : from.inputs()) CopyDetails(*input, to.AddInput(input->name), mapping);
  for (const Value* weight : from.initializers()) {
    if (weight->is_input()) {
      to.AddDefault(*mapping[weight]);
    } else {
      CopyDetails(*weight, to.AddInitializer(weight->name, Tensor()), mapping);
    }
    if (const SparseTensor* sparse = weight->sparse_initializer()) {
      mapping[weight]->set_initializer(*sparse);
    } else {
      mapping[weight]->set_initializer(*weight->initializer());
    }
  }
  absl::flat_hash_map<const Node*, Node*> copies;
  for (const Node& node : from.nodes()) copies[&node] = &CloneNode(node, to, nullptr, mapping);
  for (const Node& node : from.nodes()) {
    for (const Node* awaited : node.plan.waits) {
      if (copies.contains(awaited)) copies[&node]->plan.waits.push_back(copies[awaited]);
    }
  }
  for (Value* output : from.outputs()) to.return_node().AddInput(Mapped(output, mapping));
  to.return_node().plan = from.return_node().plan;
}

Function& CloneFunction(const Function& function, Model& model) {
  Function& copy = model.AddFunction(function.domain, function.name, function.overload);
  copy.opsets = function.opsets;
  copy.attributes = function.attributes;
  ValueMapping mapping;
  CloneGraph(function.body, copy.body, mapping);
  return copy;
}

Node* AncestorIn(const Graph& graph, Node& node) {
  Node* current = &node;
  while (current != nullptr && &current->graph() != &graph) current = current->graph().parent();
  return current;
}

bool InScope(const Value& value, const Node& node) {
  for (const Node* at = &node; at != nullptr; at = at->graph().parent()) {
    if (&at->graph() == &value.graph()) return true;
  }
  return false;
}

std::vector<Value*> ValuesReadBy(const Node& node) {
  std::vector<Value*> values = node.Captures();
  for (Value* input : node.inputs()) {
    if (input != nullptr) values.push_back(input);
  }
  return values;
}

bool IsUnread(const Node& node) {
  return std::ranges::all_of(node.outputs(), [](const Value* output) {
    return output == nullptr || output->uses().empty();
  });
}

void TakeOver(Value& from, Value& to) {
  to.name = from.name;
  to.type = from.type;
  to.annotations = from.annotations;
  from.ReplaceAllUsesWith(to);
}

}  // namespace onnxopt
