#include <algorithm>
#include <cstring>

#include "onnxopt/elements.h"
#include "passes/fusion/patterns.h"

namespace onnxopt {
namespace {

template <typename T>
T First(const Tensor& tensor) {
  T value;
  std::memcpy(&value, tensor.data(), sizeof(T));
  return value;
}

}  // namespace

MatchScope::MatchScope(const Graph& graph, const Shapes& shapes,
                       std::function<bool(const Node&)> takes)
    : graph_(&graph), shapes_(&shapes), takes_(std::move(takes)) {}

MatchScope::MatchScope(const FusedCall& call, const Shapes& shapes)
    : graph_(&call.body()), shapes_(&shapes), call_(&call) {}

bool MatchScope::Takes(const Node& node) const {
  return &node.graph() == graph_ && !node.is_return() && node.domain.empty() &&
         node.output() != nullptr && node.opset() >= 7 && (!takes_ || takes_(node));
}

const Value* MatchScope::Outer(const Value& value) const {
  return in_body() ? call_->Operand(value) : &value;
}

const Fact& MatchScope::fact(const Value& value) const {
  static const Fact* const kNothing = new Fact();
  const Value* outer = Outer(value);
  return outer != nullptr ? (*shapes_)[*outer] : *kNothing;
}

int MatchScope::Rank(const Value& value) const {
  if (const std::optional<Shape>& shape = fact(value).shape) return static_cast<int>(shape->size());
  if (!in_body() || value.producer() == nullptr) return -1;
  // No node that a match holds gives a rank above that of the largest operand.
  int rank = -1;
  for (const Value* input : call_->body().inputs()) rank = std::max(rank, Rank(*input));
  return rank;
}

const Tensor* MatchScope::Constant(const Value& value) const {
  const Value* outer = Outer(value);
  if (outer == nullptr) return nullptr;
  const Node* writer = outer->producer();
  return writer != nullptr && writer->Is("Constant") ? writer->Get<Tensor>("value")
                                                     : outer->constant();
}

std::optional<double> MatchScope::Scalar(const Value* value) const {
  const Tensor* tensor = value != nullptr ? Constant(*value) : nullptr;
  if (tensor == nullptr || tensor->size() != 1 || tensor->rank() > 1 || !tensor->has_data()) {
    return std::nullopt;
  }
  switch (tensor->dtype()) {
    case DType::kFloat32:
      return First<float>(*tensor);
    case DType::kFloat16:
      return HalfToFloat(First<uint16_t>(*tensor));
    case DType::kBFloat16:
      return BFloat16ToFloat(First<uint16_t>(*tensor));
    default:
      return std::nullopt;
  }
}

Node* MatchScope::SoleReader(const Value& value) const {
  if (value.uses().size() != 1) return nullptr;
  Node* reader = value.uses()[0].node;
  return Takes(*reader) ? reader : nullptr;
}

Node* MatchScope::SoleWriter(const Value& value) const {
  Node* writer = value.producer();
  return writer != nullptr && value.uses().size() == 1 && Takes(*writer) ? writer : nullptr;
}

bool MatchScope::SameShape(const Value& a, const Value& b) const {
  return in_body() || (fact(a).shape.has_value() && fact(a).shape == fact(b).shape);
}

}  // namespace onnxopt
