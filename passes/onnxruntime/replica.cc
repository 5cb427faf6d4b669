#include "passes/onnxruntime/replica.h"

#include <algorithm>

#include "onnxopt/edit.h"
#include "onnxopt/elements.h"
#include "onnxopt/op.h"
#include "onnxopt/weights.h"
#include "passes/prepare/normalize.h"

namespace onnxopt::ort {

Replica::Replica(const Model& model, Evaluator* evaluator)
    : model_(model.Clone()), evaluator_(evaluator) {
  RaiseIrVersion(*model_);
}

bool Replica::Visit(absl::FunctionRef<void(Node&)> edit) {
  const uint64_t before = model_->revision();
  std::vector<int> ids;
  ForEachNode(model_->graph(), [&](const Node& node) { ids.push_back(node.id()); });
  for (const int id : ids) {
    if (Node* node = model_->FindNode(id)) edit(*node);
  }
  return model_->revision() != before;
}

bool Replica::Sweep(absl::FunctionRef<void(Node&)> edit) {
  const bool changed = Visit(edit);
  if (changed) InferAll();
  return changed;
}

absl::StatusOr<std::vector<Fact>> InferFromInputs(const Node& node) {
  std::vector<Fact> facts(node.num_inputs());
  std::vector<const Fact*> slots(node.num_inputs());
  for (int slot = 0; slot < node.num_inputs(); ++slot) {
    const Value* input = node.input(slot);
    if (input == nullptr) continue;
    facts[slot] = input->constant() ? FactOf(*input->constant()) : DeclaredFact(input->type);
    slots[slot] = &facts[slot];
  }
  return InferOutputs(node, slots);
}

bool IsConstant(const Value* value) {
  return value != nullptr && value->is_weight() && !value->is_input();
}

std::optional<std::vector<int64_t>> IntsOf(const Value* value) {
  constexpr int64_t kMost = 4096;
  const Tensor* tensor = value != nullptr ? value->constant() : nullptr;
  if (tensor == nullptr || tensor->size() > kMost || !IsInteger(tensor->dtype())) return {};
  absl::StatusOr<std::vector<int64_t>> ints = ReadInt64s(*tensor);
  return ints.ok() ? std::optional(*std::move(ints)) : std::nullopt;
}

std::optional<double> ScalarOf(const Value* value) {
  const Tensor* tensor = value != nullptr ? value->constant() : nullptr;
  if (tensor == nullptr || tensor->size() != 1 || !IsNumeric(tensor->dtype())) return {};
  return LoadDouble(tensor->dtype(), tensor->data(), 0);
}

std::optional<Dims> DimsOf(const Value& value) {
  if (!value.type.shape) return {};
  Dims dims;
  for (const Axis& axis : *value.type.shape) {
    if (!axis.is_static()) return {};
    dims.push_back(*axis.size);
  }
  return dims;
}

bool IsDeterministic(const Node& node) {
  return node.domain.empty() && node.subgraphs().empty() && !IsRandom(node) && !node.Is("Dropout");
}

bool IsVersion(const Node* node, std::string_view op, std::initializer_list<int> versions) {
  return node != nullptr && node->Is(op) &&
         std::ranges::count(versions, SinceVersion("", op, node->opset()).value_or(0)) > 0;
}

Node* WriterOf(const Node* reader, int slot, std::string_view op) {
  const Value* value = reader != nullptr ? reader->input(slot) : nullptr;
  Node* writer = value != nullptr ? value->producer() : nullptr;
  if (writer == nullptr || &writer->graph() != &reader->graph()) return nullptr;
  return op.empty() || writer->op == op ? writer : nullptr;
}

std::vector<Node*> ReadersOf(const Value& value) {
  std::vector<Node*> readers;
  std::vector<Node*> holders;
  for (const Use use : value.uses()) {
    if (&use.node->graph() != &value.graph()) {
      holders.push_back(AncestorIn(value.graph(), *use.node));
    } else if (!use.node->is_return()) {
      readers.push_back(use.node);
    }
  }
  std::ranges::sort(holders, {}, &Node::id);
  std::ranges::unique_copy(holders, std::back_inserter(readers));
  return readers;
}

Node* OnlyReaderOf(const Node* node) {
  if (node == nullptr) return nullptr;
  Node* only = nullptr;
  for (const Value* output : node->outputs()) {
    if (output == nullptr || output->uses().empty()) continue;
    if (only != nullptr || output->uses().size() > 1 || output->is_output()) return nullptr;
    only = AncestorIn(node->graph(), *output->uses()[0].node);
  }
  return only;
}

Value& AddConstant(Graph& graph, std::string_view name, Tensor tensor) {
  const Type type = Type::TensorOf(tensor.dtype(), tensor.dims());
  Value& constant = graph.AddInitializer(std::string(name), std::move(tensor));
  constant.type = type;
  return constant;
}

void EraseUpwards(Node& node) {
  Graph& graph = node.graph();
  std::vector<int> pending = {node.id()};
  while (!pending.empty()) {
    Node* each = graph.model().FindNode(pending.back());
    pending.pop_back();
    if (each == nullptr || !IsUnread(*each)) continue;
    for (int slot = 0; slot < each->num_inputs(); ++slot) {
      if (const Node* writer = WriterOf(each, slot)) pending.push_back(writer->id());
    }
    graph.EraseNode(*each);
  }
}

void Replace(Node& node, Value& value) {
  node.output()->ReplaceAllUsesWith(value);
  if (IsUnread(node)) node.graph().EraseNode(node);
}

}  // namespace onnxopt::ort
