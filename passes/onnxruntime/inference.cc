// What ONNX Runtime knows of shapes. It decides which Shape nodes fold, and so what stays to cross.
#include "absl/hash/hash.h"
#include "ir/onnx/schemas.h"
#include "onnxopt/op.h"
#include "onnxopt/shapes.h"
#include "passes/onnxruntime/replica.h"

namespace onnxopt::ort {
namespace {

// Adds what `known` lacks, and says whether there was any.
bool Merge(Type& known, const Type& more) {
  if (known.kind == TypeKind::kUnknown) return (known = more).kind != TypeKind::kUnknown;
  if (known.kind != more.kind) return false;
  bool changed = false;
  if (more.element != nullptr) {
    Type element = known.element != nullptr ? *known.element : Type();
    changed = Merge(element, *more.element);
    if (changed) known.element = std::make_shared<const Type>(std::move(element));
  }
  if (known.dtype == DType::kUndefined && more.dtype != DType::kUndefined) {
    known.dtype = more.dtype;
    changed = true;
  }
  if (!more.shape) return changed;
  if (!known.shape) return (known.shape = more.shape).has_value();
  if (known.shape->size() != more.shape->size()) return changed;
  for (size_t index = 0; index < more.shape->size(); ++index) {
    Axis& axis = (*known.shape)[index];
    const Axis& other = (*more.shape)[index];
    if (axis.is_static() || (!other.is_static() && (axis.name || !other.name))) continue;
    axis = other;
    changed = true;
  }
  return changed;
}

// What holds of both.
Type Union(Type a, const Type& b) {
  if (!a.shape || !b.shape || a.shape->size() != b.shape->size()) a.shape.reset();
  for (size_t index = 0; a.shape && index < a.shape->size(); ++index) {
    Axis& axis = (*a.shape)[index];
    if (axis.size != (*b.shape)[index].size || axis.name != (*b.shape)[index].name) axis = {};
  }
  return a;
}

Type WithoutShape(Type type) {
  type.shape.reset();
  if (type.element != nullptr) type.element = std::make_shared<Type>(WithoutShape(*type.element));
  return type;
}

// ONNX Runtime's own operators have rules there. Ours stand in, but get no more to go on. One of
// ONNX's that has no rule gets a type and no shape.
std::vector<Type> InferByOwnRule(const Node& node) {
  std::vector<Type> types;
  for (const Fact& fact : InferFromInputs(node).value_or(std::vector<Fact>())) {
    types.push_back(node.domain.empty() ? WithoutShape(TypeOf(fact)) : TypeOf(fact));
  }
  // Nearly all of its operators that we have no rule for keep their first input's element type.
  if (FindOp(node) == nullptr && node.domain == "com.microsoft" && node.input(0) != nullptr) {
    types = {WithoutShape(node.input(0)->type)};
  }
  return types;
}

std::vector<Type> InferResults(const Node& node) {
  std::vector<Type> inputs;
  for (const Value* input : node.inputs())
    inputs.push_back(input != nullptr ? input->type : Type());
  absl::StatusOr<std::vector<Type>> types = InferWithOnnx(node, inputs);
  const auto is_typed = [](const Type& type) { return type.kind != TypeKind::kUnknown; };
  return types.ok() && std::ranges::any_of(*types, is_typed) ? *std::move(types)
                                                             : InferByOwnRule(node);
}

}  // namespace

void Replica::Learn(Value& value, const Type& type) {
  versions_.resize(model_->value_id_limit());
  if (Merge(value.type, type)) ++versions_[value.id()];
}

void Replica::Infer(Node& node) {
  if (!node.subgraphs().empty()) return InferControlFlow(node);
  versions_.resize(model_->value_id_limit());
  inferred_.resize(model_->node_id_limit());
  size_t operands = 1;
  for (const Value* input : node.inputs()) {
    if (input != nullptr) operands = absl::HashOf(operands, input->id(), versions_[input->id()]);
  }
  if (std::exchange(inferred_[node.id()], operands) == operands) return;
  const std::vector<Type> types = InferResults(node);
  for (int slot = 0; slot < std::ssize(types); ++slot) {
    if (node.output(slot) != nullptr) Learn(*node.output(slot), types[slot]);
  }
}

// What a loop carries may change its shape, so only the body's own declarations tell that.
void Replica::InferControlFlow(Node& node) {
  const Graph& body = *node.subgraphs().front();
  const bool is_loop = node.Is("Loop");
  if (is_loop && !body.inputs().empty())
    Learn(*body.inputs()[0], {TypeKind::kTensor, DType::kInt64});
  if (is_loop || node.Is("Scan")) {
    const int skipped = node.num_inputs() - static_cast<int>(body.inputs().size());
    for (int slot = is_loop ? 1 : 0; skipped >= 0 && slot + skipped < node.num_inputs(); ++slot) {
      const Value* input = node.input(slot + skipped);
      if (input != nullptr) Learn(*body.inputs()[slot], WithoutShape(input->type));
    }
  }
  for (const Graph* graph : node.subgraphs()) InferGraph(*graph);
  if (!IsControlFlow(node)) return;
  const auto results = body.outputs().subspan(std::min<size_t>(is_loop, body.outputs().size()));
  const auto others = node.subgraphs().back()->outputs();
  for (int slot = 0; slot < std::ssize(results) && slot < std::ssize(others); ++slot) {
    if (node.output(slot) == nullptr) continue;
    const Type& type = results[slot]->type;
    Type result = node.Is("If") ? Union(type, others[slot]->type) : WithoutShape(type);
    if (is_loop && slot >= node.num_inputs() - 2 && type.shape) {
      result.shape = type.shape;
      result.shape->insert(result.shape->begin(), Axis());
    }
    Learn(*node.output(slot), result);
  }
}

void Replica::InferGraph(const Graph& graph) {
  for (Value* weight : graph.initializers()) {
    if (weight->is_input()) continue;
    const SparseTensor* sparse = weight->sparse_initializer();
    const Tensor& elements = sparse != nullptr ? sparse->values : *weight->initializer();
    if (weight->type.kind != TypeKind::kTensor) weight->type = {};
    Learn(*weight, Type::TensorOf(elements.dtype(), sparse ? sparse->dims : elements.dims()));
  }
  for (Node& node : graph.nodes()) Infer(node);
}

void Replica::InferAll() { InferGraph(model_->graph()); }

}  // namespace onnxopt::ort
