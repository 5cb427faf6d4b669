#include "onnxopt/builder.h"

#include <algorithm>

#include "onnxopt/elements.h"
#include "onnxopt/op.h"
#include "onnxopt/status.h"

namespace onnxopt {

void Builder::SetOp(Node& node, std::string_view op) {
  const auto [domain, type] = SplitOpName(op);
  node.domain = domain;
  node.op = type;
  if (domain.empty() || node.opset() != 0) return;
  const OpDef* def = FindOp(node);
  node.graph().model().SetOpset(domain, def != nullptr ? def->since : 1);
}

bool Builder::Fail(const absl::Status& error) {
  error_.Update(error);
  return false;
}

bool Builder::HoldNoGraph(absl::Span<const Attribute> attributes) {
  const auto is_graph = [](const Attribute& attribute) {
    return std::holds_alternative<Graph*>(attribute.data) ||
           std::holds_alternative<std::vector<Graph*>>(attribute.data);
  };
  return std::ranges::none_of(attributes, is_graph) ||
         Fail(Invalid("a graph belongs to its node; use AddLike or Node::AddSubgraph"));
}

Node& Builder::AddNode(std::string_view op, absl::Span<Value* const> inputs, int num_outputs,
                       std::vector<Attribute> attributes) {
  // Some of ONNX Runtime's kernels crash on an omitted last input.
  while (!inputs.empty() && inputs.back() == nullptr) inputs.remove_suffix(1);
  Node& node = graph_->AddNode("", inputs, {}, before_);
  SetOp(node, op);
  node.name = NodeName(node.op);
  if (!HoldNoGraph(attributes)) attributes.clear();
  for (Attribute& attribute : attributes) node.SetAttribute(std::move(attribute));
  while (node.num_outputs() < num_outputs) node.AddOutput(ValueName(node.name + "_out"));
  return node;
}

Value* Builder::Add(std::string_view op, absl::Span<Value* const> inputs,
                    std::vector<Attribute> attributes) {
  return AddNode(op, inputs, 1, std::move(attributes)).output();
}

Node& Builder::AddLike(const Node& node, absl::Span<Value* const> inputs) {
  if (!node.subgraphs().empty() && &node.graph().model() == &model()) {
    ValueMapping mapping;
    Node& copy = CloneNode(node, *graph_, before_, mapping);
    while (copy.num_inputs() > 0) copy.RemoveInput(copy.num_inputs() - 1);
    for (Value* input : inputs) copy.AddInput(input);
    copy.name = NodeName(copy.op);
    for (Value* output : copy.outputs()) {
      if (output == nullptr) continue;
      output->name = ValueName(copy.name + "_out");
      output->type = {};
    }
    return copy;
  }
  Node& copy =
      AddNode(OpName(node), inputs, 0, {node.attributes().begin(), node.attributes().end()});
  copy.overload = node.overload;
  for (const Value* output : node.outputs()) {
    if (output != nullptr) {
      copy.AddOutput(ValueName(copy.name + "_out"));
    } else {
      copy.AddOmittedOutput();
    }
  }
  return copy;
}

Value* Builder::Cast(Value* value, DType dtype) {
  constexpr int64_t kMaxFoldedElements = 256;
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

Value* Builder::AlongAxes(std::string_view op, Value* value, absl::Span<const int64_t> axes) {
  Value* result = Add(op, {value});
  SetAxes(*result->producer(), axes);
  return result;
}

void Builder::SetAxes(Node& node, absl::Span<const int64_t> axes) {
  if (const OpDef* def = FindOp(node)) {
    for (const MovedAttribute& moved : def->moved) {
      if (moved.name != "axes" || node.opset() < moved.opset) continue;
      return node.SetInput(moved.slot, Ints(axes, node.name + "_axes"));
    }
  }
  node.SetAttribute({"axes", std::vector(axes.begin(), axes.end())});
}

Value* Builder::Constant(Tensor tensor, std::string_view name) {
  return &graph_->AddInitializer(ValueName(name), std::move(tensor));
}

Value* Builder::Constant(DType dtype, absl::Span<const int64_t> dims,
                         absl::Span<const double> elements) {
  const int64_t count = ElementCount(dims).value_or(-1);
  if (!IsNumeric(dtype) || count < 0 || (count != std::ssize(elements) && elements.size() != 1)) {
    Fail(dtype == DType::kUndefined
             ? Invalid("a constant needs an element type; decline a node whose type is unknown")
             : Invalid(elements.size(), " numbers make no ", FormatTensorType(dtype, dims)));
    return Scalar(DType::kFloat32, 0);
  }
  // No numeric type is wider than the words that hold it here.
  auto words = std::make_shared<std::vector<uint64_t>>(count);
  for (int64_t i = 0; i < count; ++i) {
    StoreDouble(dtype, words->data(), i, elements[elements.size() == 1 ? 0 : i]);
  }
  return Constant(Tensor(dtype, dims, words->data(), Space::kHost, words));
}

Value* Builder::Ints(absl::Span<const int64_t> values, std::string_view name) {
  return Constant(
      Tensor::Of<int64_t>(DType::kInt64, {std::ssize(values)}, {values.begin(), values.end()}),
      name);
}

}  // namespace onnxopt
