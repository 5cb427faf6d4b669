#include "passes/legalize/draft.h"

#include <algorithm>

#include "ir/onnx/schemas.h"
#include "onnxopt/elements.h"
#include "onnxopt/status.h"
#include "passes/targets/kernel_match.h"

namespace onnxopt {
namespace {

constexpr int64_t kMaxFoldedElements = 256;

bool IsUnused(const Value* value) { return value == nullptr || value->uses().empty(); }

}  // namespace

Type InferredType(const Value& value, const Shapes& shapes) {
  const Fact& fact = shapes[value];
  if (fact.kind == TypeKind::kUnknown) return value.type;
  Dims dims;
  for (const Dim& dim : fact.shape.value_or(Shape())) dims.push_back(dim.constant().value_or(-1));
  Type type = Type::TensorOf(ElementTypeOf(value, shapes), dims);
  if (!fact.shape) type.shape.reset();
  if (fact.is_tensor()) return type;
  if (fact.kind != TypeKind::kSequence || fact.item_kind != TypeKind::kTensor) return value.type;
  Type sequence;
  sequence.kind = TypeKind::kSequence;
  sequence.element = std::make_shared<Type>(std::move(type));
  return sequence;
}

std::vector<Type> InferredInputTypes(const Node& node, const Shapes& shapes) {
  std::vector<Type> types;
  for (const Value* input : node.inputs()) {
    types.push_back(input != nullptr ? InferredType(*input, shapes) : Type());
  }
  return types;
}

Draft::Draft(const Node& node, const Shapes& shapes, int opset) {
  model_->SetOpset("", opset);
  for (const Value* input : node.inputs()) {
    if (input == nullptr) {
      inputs_.push_back(nullptr);
    } else if (const auto& constant = shapes[*input].constant; constant && constant->has_data()) {
      inputs_.push_back(Constant(*constant));
    } else {
      inputs_.push_back(&model_->graph().AddInput(FreshName(), InferredType(*input, shapes)));
    }
  }
  for (const Value* output : node.outputs()) {
    if (output != nullptr) result_types_.push_back(shapes[*output].dtype);
  }
}

std::string Draft::FreshName() const { return absl::StrCat("v", model_->value_id_limit()); }

Value* Draft::Add(std::string op, absl::Span<Value* const> inputs,
                  std::vector<Attribute> attributes) {
  Node& node = model_->graph().AddNode(std::move(op), inputs, {FreshName()});
  for (Attribute& attribute : attributes) node.SetAttribute(std::move(attribute));
  return node.output();
}

Node& Draft::AddLike(const Node& node, absl::Span<Value* const> inputs) {
  // Some of ONNX Runtime's kernels crash on an omitted last input.
  while (!inputs.empty() && inputs.back() == nullptr) inputs.remove_suffix(1);
  Node& copy = model_->graph().AddNode(node.op, inputs);
  for (const Attribute& attribute : node.attributes()) copy.SetAttribute(attribute);
  for (const Value* output : node.outputs()) {
    if (output != nullptr) {
      copy.AddOutput(FreshName());
    } else {
      copy.AddOmittedOutput();
    }
  }
  return copy;
}

Value* Draft::Constant(Tensor tensor) {
  return &model_->graph().AddInitializer(FreshName(), std::move(tensor));
}

Value* Draft::Constant(DType dtype, absl::Span<const int64_t> dims,
                       absl::Span<const double> elements) {
  // No numeric type is wider than the words that hold it here.
  auto words = std::make_shared<std::vector<uint64_t>>(elements.size());
  for (int64_t i = 0; i < std::ssize(elements); ++i)
    StoreDouble(dtype, words->data(), i, elements[i]);
  return Constant(Tensor(dtype, dims, words->data(), Space::kHost, words));
}

Value* Draft::Ints(absl::Span<const int64_t> values) {
  return Constant(
      Tensor::Of<int64_t>(DType::kInt64, {std::ssize(values)}, {values.begin(), values.end()}));
}

Value* Draft::Cast(Value* value, DType dtype) {
  const Tensor* constant = value->constant();
  if (constant != nullptr && constant->dtype() == dtype) return value;
  // A double holds every element of a type that is no 64-bit integer.
  if (constant != nullptr && constant->size() <= kMaxFoldedElements && IsNumeric(dtype) &&
      (IsFloat(constant->dtype()) || BitWidth(constant->dtype()) < 64)) {
    if (const auto elements = ReadDoubles(*constant); elements.ok()) {
      return Constant(dtype, constant->dims(), *elements);
    }
  }
  return Add("Cast", {value}, {{"to", static_cast<int64_t>(dtype)}});
}

Value* Draft::AlongAxes(std::string op, Value* value, std::vector<int64_t> axes) {
  const int input_from = op.starts_with("Reduce") && op != "ReduceSum" ? 18 : 13;
  if (opset() >= input_from) return Add(std::move(op), {value, Ints(axes)});
  return Add(std::move(op), {value}, {{"axes", std::move(axes)}});
}

void Draft::Return(absl::Span<Value* const> values) {
  Graph& graph = model_->graph();
  for (Value* value : values) {
    if (value == nullptr) continue;
    // Each result needs a writer of its own, to take over a name.
    const bool own = value->producer() != nullptr && !value->is_output();
    graph.AddOutput(own ? *value : *Add("Identity", {value}));
  }
  for (Node* node = graph.return_node().previous(); !node->is_return();) {
    Node& current = *std::exchange(node, node->previous());
    if (std::ranges::all_of(current.outputs(), IsUnused)) graph.EraseNode(current);
  }
}

absl::StatusOr<Shapes> Draft::Check() const {
  ASSIGN_OR_RETURN(Shapes shapes, InferShapes(*model_));
  for (const Node& node : model_->graph().nodes()) {
    std::vector<DType> written;
    for (const Value* output : node.outputs()) {
      const bool tensor = output != nullptr && shapes[*output].is_tensor();
      written.push_back(tensor ? shapes[*output].dtype : DType::kUndefined);
    }
    RETURN_IF_ERROR(CheckWithOnnx(node, InferredInputTypes(node, shapes), written));
  }
  const absl::Span<Value* const> results = model_->graph().outputs();
  if (results.size() != result_types_.size()) return Unsupported("a result would be missing");
  for (size_t i = 0; i < results.size(); ++i) {
    const DType dtype = shapes[*results[i]].dtype;
    const bool known = dtype != DType::kUndefined && result_types_[i] != DType::kUndefined;
    if (known && dtype != result_types_[i]) return Unsupported("a result would change its type");
  }
  return shapes;
}

void Draft::Replace(Node& node, Namer& namer) const {
  std::vector<Value*> results;
  std::ranges::copy_if(node.outputs(), std::back_inserter(results), [](Value* v) { return v; });
  const std::string stem = node.name.empty() && !results.empty() ? results[0]->name : node.name;
  const Graph& graph = model_->graph();

  ValueMapping mapping;
  for (int slot = 0; slot < std::ssize(inputs_); ++slot) mapping[inputs_[slot]] = node.input(slot);
  for (const Value* weight : graph.initializers()) {
    if (IsUnused(weight) || mapping.contains(weight)) continue;
    mapping[weight] =
        &node.graph().AddInitializer(namer.ValueName(stem + "/constant"), *weight->initializer());
  }
  bool name_is_free = true;
  for (const Node& member : graph.nodes()) {
    Node& copy = CloneNode(member, node.graph(), &node, mapping);
    const std::string name = absl::StrCat(stem, "/", copy.op);
    const bool heir = (copy.op == node.op || graph.num_nodes() == 1) && name_is_free;
    name_is_free &= !heir;
    copy.name = heir ? node.name : namer.NodeName(name);
    copy.annotations = node.annotations;
    for (Value* output : copy.outputs()) {
      if (output != nullptr) output->name = namer.ValueName(name + "_output");
    }
  }
  for (size_t i = 0; i < results.size(); ++i) {
    Value& result = *mapping[graph.outputs()[i]];
    result.name = results[i]->name;
    result.type = results[i]->type;
    result.annotations = results[i]->annotations;
    results[i]->ReplaceAllUsesWith(result);
  }
  node.graph().EraseNode(node);
}

}  // namespace onnxopt
