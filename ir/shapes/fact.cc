#include <algorithm>

#include "onnxopt/shapes.h"
#include "onnxopt/status.h"

namespace onnxopt {

std::optional<Dims> Fact::dims() const {
  return is_tensor() && shape ? ToDims(*shape) : std::nullopt;
}

std::optional<int64_t> Fact::byte_size() const {
  const std::optional<Dims> sizes = dims();
  return sizes && BitWidth(dtype) > 0 ? ByteSize(dtype, *sizes) : std::nullopt;
}

bool Fact::size_depends_on_data() const {
  if (!is_tensor() || dtype == DType::kUndefined || !shape) return true;
  return std::any_of(shape->begin(), shape->end(),
                     [](const Dim& d) { return d.depends_on_data(); });
}

std::string Fact::ToString() const {
  std::string text = absl::StrCat(dtype == DType::kUndefined ? "?" : DTypeName(dtype),
                                  shape ? FormatShape(*shape) : "[*]");
  if (item_kind == TypeKind::kMap) text = "map";
  if (item_kind == TypeKind::kSequence) text = absl::StrCat("seq(", text, ")");
  switch (kind) {
    case TypeKind::kTensor:
      return text;
    case TypeKind::kSparseTensor:
      return absl::StrCat("sparse_tensor(", text, ")");
    case TypeKind::kSequence:
      return absl::StrCat("seq(", text, ")");
    case TypeKind::kOptional:
      return absl::StrCat("optional(", text, ")");
    case TypeKind::kMap:
      return "map";
    default:
      return "?";
  }
}

Shapes Shapes::ForBody(Graph& body) {
  Shapes shapes;
  ForEachGraph(body, [&](const Graph& graph) {
    ForEachValue(graph, [&](const Value& value) { shapes.ids_.push_back(value.id()); });
  });
  std::ranges::sort(shapes.ids_);
  shapes.facts_.resize(shapes.ids_.size());
  return shapes;
}

size_t Shapes::PositionOf(const Value& value) const {
  if (ids_.empty()) return value.id();
  const auto found = std::ranges::lower_bound(ids_, value.id());
  return found != ids_.end() && *found == value.id() ? found - ids_.begin() : facts_.size();
}

const Fact& Shapes::operator[](const Value& value) const {
  static const Fact* const kNothing = new Fact;
  const size_t position = PositionOf(value);
  return position < facts_.size() ? facts_[position] : *kNothing;
}

Fact& Shapes::Mutable(const Value& value) { return facts_.at(PositionOf(value)); }

Fact FactOf(const Type& type) {
  Fact fact;
  fact.kind = type.kind;
  const Type* inner = &type;
  while (inner->element != nullptr && inner->kind != TypeKind::kMap) inner = inner->element.get();
  if (inner != &type) fact.item_kind = type.element->kind;
  if (inner->kind != TypeKind::kMap) fact.dtype = inner->dtype;
  return fact;
}

Fact DeclaredFact(const Type& type) {
  Fact fact = FactOf(type);
  if (!fact.is_tensor() || !type.shape) return fact;
  fact.shape.emplace();
  for (const Axis& axis : *type.shape) {
    fact.shape->push_back(axis.is_static() ? *axis.size : Dim::Unknown());
  }
  return fact;
}

Fact FactOf(const Tensor& tensor) {
  Fact fact;
  fact.kind = TypeKind::kTensor;
  fact.dtype = tensor.dtype();
  fact.shape.emplace(tensor.dims().begin(), tensor.dims().end());
  if (tensor.space() != Space::kGpu && tensor.has_data()) fact.constant = tensor;
  return fact;
}

Fact FactOf(const Datum& datum) {
  if (datum.is_tensor()) return FactOf(datum.tensor);
  // A container's shapes are left unknown: to look at every item would make a loop that grows a
  // sequence quadratic.
  Fact fact;
  fact.kind = datum.kind;
  if (datum.kind == TypeKind::kSequence) fact.length = std::ssize(datum.items);
  if (datum.kind != TypeKind::kMap && !datum.items.empty()) {
    const Datum& item = datum.items.front();
    fact.item_kind = item.kind;
    fact.dtype = item.is_tensor() ? item.tensor.dtype() : FactOf(item).dtype;
  }
  return fact;
}

Type TypeOf(const Fact& fact) {
  Type tensor{.kind = TypeKind::kTensor, .dtype = fact.dtype};
  if (fact.shape) {
    tensor.shape.emplace();
    for (const Dim& dim : *fact.shape) tensor.shape->push_back({.size = dim.constant()});
  }
  if (fact.is_tensor()) return tensor;
  return {.kind = fact.kind, .element = std::make_shared<Type>(std::move(tensor))};
}

Type TypeOf(const Value& value, const Shapes& shapes) {
  const Fact& fact = shapes[value];
  const bool holds_tensors = fact.item_kind == TypeKind::kTensor && fact.dtype != DType::kUndefined;
  return fact.is_tensor() || holds_tensors ? TypeOf(fact) : value.type;
}

bool Conflict(const Fact& a, const Fact& b) {
  if (a.kind == TypeKind::kUnknown || b.kind == TypeKind::kUnknown) return false;
  if (a.dtype != b.dtype && a.dtype != DType::kUndefined && b.dtype != DType::kUndefined)
    return true;
  return a.kind != b.kind || (a.is_tensor() && a.shape && b.shape &&
                              !std::ranges::equal(*a.shape, *b.shape, std::not_fn(Differ)));
}

}  // namespace onnxopt
