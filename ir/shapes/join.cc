#include "ir/shapes/join.h"

#include <algorithm>

namespace onnxopt {
namespace {

Dim JoinDims(const Dim& a, const Dim& b, bool depends_on_data) {
  if (a == b) return a.lower_bound() <= b.lower_bound() ? a : b;
  return Dim::Unknown(depends_on_data || a.depends_on_data() || b.depends_on_data(),
                      std::min(a.lower_bound(), b.lower_bound()),
                      std::max(a.upper_bound(), b.upper_bound()));
}

std::optional<Shape> JoinLists(const std::optional<Shape>& a, const std::optional<Shape>& b,
                               bool depends_on_data) {
  if (!a || !b || a->size() != b->size()) return std::nullopt;
  Shape joined;
  for (size_t i = 0; i < a->size(); ++i)
    joined.push_back(JoinDims((*a)[i], (*b)[i], depends_on_data));
  return joined;
}

}  // namespace

const Dim& Prefer(const Dim& a, const Dim& b) {
  const bool second = b.is_constant() || (a.depends_on_data() && !b.depends_on_data());
  return second ? b : a;
}

Fact Join(const Fact& a, const Fact& b, bool choice_depends_on_data) {
  Fact joined;
  joined.source = std::max(a.source, b.source);
  if (a.kind != b.kind) {
    // ONNX lets a loop carry an optional in, and its content out.
    const Fact& wider = a.kind == TypeKind::kOptional ? a : b;
    if (wider.kind == TypeKind::kOptional) {
      joined.kind = wider.kind;
      joined.item_kind = wider.item_kind;
      joined.dtype = wider.dtype;
    }
    return joined;
  }
  joined.kind = a.kind;
  if (a.length && b.length) joined.length = JoinDims(*a.length, *b.length, choice_depends_on_data);
  if (a.length == 0 || b.length == 0) {
    // Whatever is said of the items of an empty sequence is true.
    const Fact& filled = a.length == 0 ? b : a;
    joined.item_kind = filled.item_kind;
    joined.dtype = filled.dtype;
    joined.shape = filled.shape;
    return joined;
  }
  if (a.item_kind == b.item_kind) joined.item_kind = a.item_kind;
  if (a.dtype == b.dtype) joined.dtype = a.dtype;
  // The items of a sequence need not share a size, which no expression can say.
  joined.shape = JoinLists(a.shape, b.shape, choice_depends_on_data || !a.is_tensor());
  if (a.dtype == b.dtype && a.shape == b.shape) {
    joined.elements = JoinLists(a.elements, b.elements, choice_depends_on_data);
  }
  return joined;
}

}  // namespace onnxopt
