// A node that undoes or continues its input's writer reads that writer's input instead.
#include "onnxopt/axes.h"
#include "passes/simplify/rewrites.h"

namespace onnxopt {
namespace {

std::optional<Axes> PermutationOf(Rewriter& r, const Node& node) {
  const Shape* shape = r.shape(node.input(0));
  const size_t rank = shape != nullptr ? shape->size() : node.GetInts("perm").size();
  const absl::StatusOr<Axes> order = ReadPermutation(node, static_cast<int>(rank));
  return order.ok() && rank > 0 ? std::optional(*order) : std::nullopt;
}

bool MergeTransposes(Rewriter& r, Node& node, const Node& first) {
  const std::optional<Axes> inner = PermutationOf(r, first);
  const std::optional<Axes> outer = PermutationOf(r, node);
  if (!inner || !outer || inner->size() != outer->size()) return false;
  std::vector<int64_t> order;
  for (const int axis : *outer) order.push_back((*inner)[axis]);
  return r.Become(node, "Transpose", {first.input(0)}, {{"perm", std::move(order)}});
}

// Reshape([-1, a, b]), Transpose(0, 2, 1), Reshape([..., b, a]) is one Transpose of the last axes.
bool MergeBatchedTranspose(Rewriter& r, Node& node, const Node& transpose) {
  const Node* flatten = transpose.input(0)->producer();
  const std::optional<Axes> inner = PermutationOf(r, transpose);
  const Shape* source = r.shape(flatten->input(0));
  const Shape* middle = r.shape(flatten->output());
  const Shape* result = r.shape(node.output());
  if (!inner || (*inner)[0] != 0 || source == nullptr || middle == nullptr || result == nullptr ||
      result->size() != source->size() || source->size() < middle->size()) {
    return false;
  }
  // Where an operand's size is zero it means another, but then there are no elements to move.
  const Shape wanted = ElementsOf(r, flatten->input(1)).value_or(*middle);
  const size_t shift = source->size() - middle->size();
  std::vector<int64_t> order;
  for (size_t axis = 0; axis < source->size(); ++axis) {
    const Dim& size = (*source)[axis];
    if (axis > shift && size != (*middle)[axis - shift] && size != wanted[axis - shift])
      return false;
    order.push_back(static_cast<int64_t>(axis > shift ? shift + (*inner)[axis - shift] : axis));
    if ((*result)[axis] != (*source)[order.back()]) return false;
  }
  return r.Become(node, "Transpose", {flatten->input(0)}, {{"perm", std::move(order)}});
}

// Whether a Reshape gives the same shape from `source`: a zero in its operand copies a size.
bool IgnoresInputShape(Rewriter& r, const Node& node, const Value& source) {
  if (node.GetInt("allowzero", 0) != 0) return true;
  const std::optional<Shape> wanted = ElementsOf(r, node.input(1));
  const Shape* now = r.shape(node.input(0));
  const Shape* then = r.shape(&source);
  if (!wanted) return false;
  for (size_t axis = 0; axis < wanted->size(); ++axis) {
    if (Differ((*wanted)[axis], 0)) continue;
    if (now == nullptr || then == nullptr || axis >= std::min(now->size(), then->size()) ||
        (*now)[axis] != (*then)[axis]) {
      return false;
    }
  }
  return true;
}

bool MergeUnsqueezes(Rewriter& r, Node& node, const Node& first) {
  const Shape* result = r.shape(node.output());
  const std::optional<Dims> inner = IntsOf(r, first, 1, "axes");
  const std::optional<Dims> outer = IntsOf(r, node, 1, "axes");
  if (result == nullptr || !inner || !outer) return false;
  const int64_t rank = std::ssize(*result);
  const absl::StatusOr<Axes> added_last = NormalizeAxes(*outer, rank);
  const absl::StatusOr<Axes> added_first = NormalizeAxes(*inner, rank - std::ssize(*outer));
  if (!added_last.ok() || !added_first.ok()) return false;
  Dims axes;
  for (int axis = 0, middle = 0; axis < rank; ++axis) {
    if (std::ranges::count(*added_last, axis) > 0 ||
        std::ranges::count(*added_first, middle++) > 0) {
      axes.push_back(axis);
    }
  }
  r.Become(node, "Unsqueeze", {first.input(0)});
  r.SetAxes(node, axes);
  return true;
}

bool MergeReshapes(Rewriter& r, Node& node, const Node& first) {
  Value* source = first.input(0);
  if (r.SameShape(source, node.output())) return r.Replace(node, source);
  if (node.Is("Reshape") && IgnoresInputShape(r, node, *source)) {
    node.SetInput(0, source);
    return true;
  }
  return node.Is("Unsqueeze") && first.Is("Unsqueeze") && MergeUnsqueezes(r, node, first);
}

// Whether `wide` has every value of `narrow`.
bool Holds(DType wide, DType narrow) {
  if (wide > DType::kBFloat16 || narrow > DType::kBFloat16) return false;
  if (narrow == DType::kBool) return IsInteger(wide) || IsFloat(wide);
  if (BitWidth(wide) <= BitWidth(narrow)) return false;
  const bool is_signed = wide == DType::kInt16 || wide == DType::kInt32 || wide == DType::kInt64;
  return (IsFloat(wide) && IsFloat(narrow)) || (is_signed && IsInteger(narrow));
}

bool MergeCasts(Rewriter& r, Node& node, const Node& first) {
  const DType source = r.fact(*first.input(0)).dtype;
  const DType result = r.fact(*node.output()).dtype;
  if (!Holds(r.fact(*node.input(0)).dtype, source)) return r.Decline("the first cast may round");
  if (result == source) return r.Replace(node, first.input(0));
  if (result > DType::kBFloat16 || !(IsFloat(result) || IsInteger(result))) return false;
  node.SetInput(0, first.input(0));
  return true;
}

// A cast of an expanded constant is done before the expansion, where it folds.
bool CastBeforeExpanding(Rewriter& r, Node& node, const Node& expand) {
  if (expand.input(0)->constant() == nullptr || r.fact(*node.output()).dtype >= DType::kBFloat16) {
    return false;
  }
  return r.Become(node, "Expand", {r.AddLike(node, {expand.input(0)}).output(), expand.input(1)});
}

bool CancelNegations(Rewriter& r, Node& node, const Node& first) {
  return r.Replace(node, first.input(0));
}

// Two slices with constant bounds along different axes.
bool MergeSlices(Rewriter& r, Node& node, const Node& first) {
  const Shape* shape = r.shape(node.input(0));
  if (shape == nullptr || node.opset() < 10) return false;
  Dims merged[4];  // Starts, ends, axes and steps.
  for (const Node* slice : {&first, &std::as_const(node)}) {
    const size_t before = merged[0].size();
    for (int i = 0; i < 4; ++i) {
      const std::optional<Dims> values = IntsOf(r, *slice, i + 1);
      if (!values) return false;
      merged[i].insert(merged[i].end(), values->begin(), values->end());
    }
    while (slice->input(3) == nullptr && merged[2].size() < merged[0].size()) {
      merged[2].push_back(static_cast<int64_t>(merged[2].size() - before));
    }
    if (slice->input(4) == nullptr) merged[3].resize(merged[0].size(), 1);
  }
  if (!NormalizeAxes(merged[2], std::ssize(*shape)).ok()) return false;
  node.SetInput(0, first.input(0));
  constexpr const char* kNames[] = {"_starts", "_ends", "_axes", "_steps"};
  for (int i = 0; i < 4; ++i) {
    node.SetInput(i + 1, r.Ints(merged[i], node.name + kNames[i]));
  }
  return true;
}

}  // namespace

absl::Status MergeChains(Rewriter& r, WeightBudget& /*budget*/) {
  const Capture x, y, shape;
  // `second` reads what `first` matches.
  const auto chain = [&](const char* name, const Pattern& first, std::string_view second,
                         bool (*merge)(Rewriter&, Node&, const Node&)) {
    return Rule{name, Op(second, first, Rest()).As(y), [merge](Match& m, Rewriter& r) {
                  return merge(r, m.root(), *m.root().input(0)->producer());
                }};
  };
  return SweepAs(
      r, "merged chains",
      {chain("merge-batched-transpose", Op("Transpose", Op("Reshape", x, Rest())), "Reshape",
             MergeBatchedTranspose),
       chain("merge-transposes", Op("Transpose", x), "Transpose", MergeTransposes),
       chain("merge-reshapes", Op(kReshaping, x, Rest()), kReshaping, MergeReshapes),
       chain("merge-casts", Op("Cast", x), "Cast", MergeCasts),
       chain("cast-before-expanding", OneUse(Op("Expand", x, shape)), "Cast", CastBeforeExpanding),
       chain("merge-slices", OneUse(Op("Slice", x, Rest())), "Slice", MergeSlices),
       chain("cancel-negations", Op("Not", x), "Not", CancelNegations)});
}

}  // namespace onnxopt
