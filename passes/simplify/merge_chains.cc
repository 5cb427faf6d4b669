// A node that undoes or continues its input's writer reads that writer's input instead.
#include "absl/strings/str_cat.h"
#include "onnxopt/axes.h"
#include "passes/simplify/rewrites.h"

namespace onnxopt {
namespace {

std::optional<Axes> PermutationOf(Rewriter& rewriter, const Node& node) {
  const Shape* shape = rewriter.shape(node.input(0));
  const size_t rank = shape != nullptr ? shape->size() : node.GetInts("perm").size();
  const absl::StatusOr<Axes> order = ReadPermutation(node, static_cast<int>(rank));
  return order.ok() && rank > 0 ? std::optional(*order) : std::nullopt;
}

void BecomeTranspose(Rewriter& rewriter, Node& node, Value* input, std::vector<int64_t> order) {
  rewriter.Become(node, "Transpose", {input});
  node.SetAttribute({"perm", std::move(order)});
}

bool MergeTransposes(Rewriter& rewriter, Node& node) {
  const Node* first = WriterOf(node.input(0), "Transpose");
  if (first == nullptr) return false;
  const std::optional<Axes> inner = PermutationOf(rewriter, *first);
  const std::optional<Axes> outer = PermutationOf(rewriter, node);
  if (!inner || !outer || inner->size() != outer->size()) return false;
  std::vector<int64_t> order;
  for (const int axis : *outer) order.push_back((*inner)[axis]);
  BecomeTranspose(rewriter, node, first->input(0), std::move(order));
  return true;
}

// Reshape([-1, a, b]), Transpose(0, 2, 1), Reshape([..., b, a]) is one Transpose of the last axes.
bool MergeBatchedTranspose(Rewriter& rewriter, Node& node) {
  const Node* transpose = WriterOf(node.input(0), "Transpose");
  const Node* flatten = transpose != nullptr ? WriterOf(transpose->input(0), "Reshape") : nullptr;
  if (flatten == nullptr) return false;
  const std::optional<Axes> inner = PermutationOf(rewriter, *transpose);
  const Shape* source = rewriter.shape(flatten->input(0));
  const Shape* middle = rewriter.shape(flatten->output());
  const Shape* result = rewriter.shape(node.output());
  if (!inner || (*inner)[0] != 0 || source == nullptr || middle == nullptr || result == nullptr ||
      result->size() != source->size() || source->size() < middle->size()) {
    return false;
  }
  // Where an operand's size is zero it means another, but then there are no elements to move.
  const Shape wanted = rewriter.elements(flatten->input(1)).value_or(*middle);
  const size_t shift = source->size() - middle->size();
  std::vector<int64_t> order;
  for (size_t axis = 0; axis < source->size(); ++axis) {
    const Dim& size = (*source)[axis];
    if (axis > shift && size != (*middle)[axis - shift] && size != wanted[axis - shift])
      return false;
    order.push_back(static_cast<int64_t>(axis > shift ? shift + (*inner)[axis - shift] : axis));
    if ((*result)[axis] != (*source)[order.back()]) return false;
  }
  BecomeTranspose(rewriter, node, flatten->input(0), std::move(order));
  return true;
}

// Whether a Reshape gives the same shape from `source`: a zero in its operand copies a size.
bool IgnoresInputShape(Rewriter& rewriter, const Node& node, const Value& source) {
  if (node.GetInt("allowzero", 0) != 0) return true;
  const std::optional<Shape> wanted = rewriter.elements(node.input(1));
  const Shape* now = rewriter.shape(node.input(0));
  const Shape* then = rewriter.shape(&source);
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

bool MergeUnsqueezes(Rewriter& rewriter, Node& node, const Node& first) {
  const Shape* result = rewriter.shape(node.output());
  const std::optional<Dims> inner = rewriter.Ints(first, 1, "axes");
  const std::optional<Dims> outer = rewriter.Ints(node, 1, "axes");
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
  rewriter.Become(node, "Unsqueeze", {first.input(0)});
  rewriter.SetAxes(node, axes);
  return true;
}

bool MergeReshapes(Rewriter& rewriter, Node& node) {
  const Node* first = node.input(0)->producer();
  if (first == nullptr || !IsReshaping(*first)) return false;
  Value* source = first->input(0);
  if (rewriter.SameShape(source, node.output())) return rewriter.Replace(node, {source});
  if (node.Is("Reshape") && IgnoresInputShape(rewriter, node, *source)) {
    node.SetInput(0, source);
    return true;
  }
  return node.Is("Unsqueeze") && first->Is("Unsqueeze") && MergeUnsqueezes(rewriter, node, *first);
}

// Whether `wide` has every value of `narrow`.
bool Holds(DType wide, DType narrow) {
  if (wide > DType::kBFloat16 || narrow > DType::kBFloat16) return false;
  if (narrow == DType::kBool) return IsInteger(wide) || IsFloat(wide);
  if (BitWidth(wide) <= BitWidth(narrow)) return false;
  const bool is_signed = wide == DType::kInt16 || wide == DType::kInt32 || wide == DType::kInt64;
  return (IsFloat(wide) && IsFloat(narrow)) || (is_signed && IsInteger(narrow));
}

bool MergeCasts(Rewriter& rewriter, Node& node) {
  const Node* first = WriterOf(node.input(0), "Cast");
  if (first == nullptr || first->input(0) == nullptr) return false;
  const DType source = rewriter.fact(*first->input(0)).dtype;
  const DType result = rewriter.fact(*node.output()).dtype;
  if (!Holds(rewriter.fact(*node.input(0)).dtype, source)) return false;
  if (result == source) return rewriter.Replace(node, {first->input(0)});
  if (result > DType::kBFloat16 || !(IsFloat(result) || IsInteger(result))) return false;
  node.SetInput(0, first->input(0));
  return true;
}

// A cast of an expanded constant is done before the expansion, where it folds.
bool CastBeforeExpanding(Rewriter& rewriter, Node& node) {
  const Node* expand = WriterOf(node.input(0), "Expand");
  if (expand == nullptr || node.input(0)->uses().size() != 1 || expand->input(1) == nullptr ||
      rewriter.constant(expand->input(0)) == nullptr ||
      rewriter.fact(*node.output()).dtype >= DType::kBFloat16) {
    return false;
  }
  Value& cast = rewriter.AddNode(node, "Cast", {expand->input(0)});
  for (const Attribute& attribute : node.attributes()) cast.producer()->SetAttribute(attribute);
  rewriter.Become(node, "Expand", {&cast, expand->input(1)});
  return true;
}

// Two slices with constant bounds along different axes.
bool MergeSlices(Rewriter& rewriter, Node& node) {
  const Node* first = WriterOf(node.input(0), "Slice");
  const Shape* shape = rewriter.shape(node.input(0));
  if (first == nullptr || node.input(0)->uses().size() != 1 || shape == nullptr ||
      node.opset() < 10) {
    return false;
  }
  Dims merged[4];  // Starts, ends, axes and steps.
  for (const Node* slice : {first, &std::as_const(node)}) {
    const size_t before = merged[0].size();
    for (int i = 0; i < 4; ++i) {
      const std::optional<Dims> values = rewriter.Ints(*slice, i + 1);
      if (!values) return false;
      merged[i].insert(merged[i].end(), values->begin(), values->end());
    }
    while (slice->input(3) == nullptr && merged[2].size() < merged[0].size()) {
      merged[2].push_back(static_cast<int64_t>(merged[2].size() - before));
    }
    if (slice->input(4) == nullptr) merged[3].resize(merged[0].size(), 1);
  }
  if (!NormalizeAxes(merged[2], std::ssize(*shape)).ok()) return false;
  node.SetInput(0, first->input(0));
  constexpr const char* kNames[] = {"_starts", "_ends", "_axes", "_steps"};
  for (int i = 0; i < 4; ++i) {
    node.SetInput(i + 1,
                  &rewriter.AddInts(node.graph(), absl::StrCat(node.name, kNames[i]), merged[i]));
  }
  return true;
}

}  // namespace

void MergeChains(Rewriter& rewriter) {
  rewriter.Apply("merged chains", [&](Node& node) {
    if (node.input(0) == nullptr || node.output() == nullptr || node.num_outputs() != 1)
      return false;
    if (node.Is("Reshape") && MergeBatchedTranspose(rewriter, node)) {
      MergeTransposes(rewriter, node);
      return true;
    }
    if (IsReshaping(node)) return MergeReshapes(rewriter, node);
    if (node.Is("Transpose")) return MergeTransposes(rewriter, node);
    if (node.Is("Cast")) return MergeCasts(rewriter, node) || CastBeforeExpanding(rewriter, node);
    if (node.Is("Slice")) return MergeSlices(rewriter, node);
    const Node* first = node.Is("Not") ? WriterOf(node.input(0), "Not") : nullptr;
    return first != nullptr && first->input(0) != nullptr &&
           rewriter.Replace(node, {first->input(0)});
  });
}

}  // namespace onnxopt
