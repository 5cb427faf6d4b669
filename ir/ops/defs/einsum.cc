// Einsum as matrix products, one operand after another. Labels that only one side of a product has
// become broadcast batch axes, so no Reshape needs a size that varies.
#include <algorithm>

#include "ir/ops/defs/family.h"
#include "ir/ops/matmul.h"

namespace onnxopt {
namespace {

// A value, and the label of each of its axes.
struct Term {
  Value* value;
  Axes labels;

  int AxisOf(int label) const {
    const auto found = std::ranges::find(labels, label);
    return found == labels.end() ? -1 : static_cast<int>(found - labels.begin());
  }
  bool Has(int label) const { return AxisOf(label) >= 0; }
};

// Stands for an axis of size 1 that a vector needs to be a matrix.
constexpr int kNoLabel = -1;

Axes Chain(Axes first, const Axes& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

class EinsumExpansion {
 public:
  EinsumExpansion(Expansion& b, const Einsum& einsum, const Shape& sizes)
      : in_(b.in()), einsum_(einsum), sizes_(sizes), b_(b) {}

  Value* Build() {
    std::optional<Term> term = Operand(0);
    for (int slot = 1; term && slot < std::ssize(einsum_.inputs); ++slot) {
      term = Contract(*term, Operand(slot), slot);
    }
    if (!term) return nullptr;
    Axes output = term->labels;
    std::ranges::sort(output);
    return Arrange(*term, output);
  }

 private:
  // Whether the output has `label`, or an operand from `first` on other than `except`.
  bool IsNeeded(int label, int first, int except = -1) const {
    for (int slot = first; slot < std::ssize(einsum_.inputs); ++slot) {
      if (slot != except && Term{nullptr, einsum_.inputs[slot]}.Has(label)) return true;
    }
    return label < einsum_.output_rank;
  }

  // A matrix product does not broadcast what it sums over. So where such an axis of the input may
  // be 1 and another operand's may not, it is expanded to that.
  Value* Stretched(int slot) {
    Value* value = b_.input(slot);
    const Shape& shape = *in_[slot].shape;
    for (int axis = 0; axis < std::ssize(shape); ++axis) {
      const int label = einsum_.inputs[slot][axis];
      if (label < einsum_.output_rank || Differ(shape[axis], 1)) continue;
      for (int other = 0; other < in_.size(); ++other) {
        const int theirs = Term{nullptr, einsum_.inputs[other]}.AxisOf(label);
        const Dim& size = theirs >= 0 ? (*in_[other].shape)[theirs] : shape[axis];
        if (size == shape[axis] || size == 1) continue;
        Dims target(shape.size() - axis, 1);
        target[0] = size.constant().value_or(1);
        Value* sizes = b_.Ints(target);
        if (!size.is_constant()) {
          Value* all = b_.Add("Shape", {b_.input(other)});
          sizes = b_.Add("Gather", {all, b_.Ints({theirs})});
          target.pop_back();
          if (!target.empty()) {
            sizes = b_.Add("Concat", {sizes, b_.Ints(target)}, {{"axis", int64_t{0}}});
          }
        }
        value = b_.Add("Expand", {value, sizes});
      }
    }
    return value;
  }

  // An input, summed over the labels that are its alone.
  Term Operand(int slot) {
    Term term = {Stretched(slot)};
    std::vector<int64_t> summed;
    for (const int label : einsum_.inputs[slot]) {
      if (IsNeeded(label, 0, slot)) {
        term.labels.push_back(label);
      } else {
        summed.push_back(std::ssize(term.labels) + std::ssize(summed));
      }
    }
    if (summed.empty()) return term;
    term.value = b_.AlongAxes("Squeeze", b_.AlongAxes("ReduceSum", term.value, summed), summed);
    return term;
  }

  // Puts the axes in the order of `labels`, with size 1 for a label that the term lacks.
  Value* Arrange(const Term& term, const Axes& labels) {
    std::vector<int64_t> order;
    std::vector<int64_t> added;
    for (int axis = 0; axis < std::ssize(labels); ++axis) {
      const int from = term.AxisOf(labels[axis]);
      from >= 0 ? order.push_back(from) : added.push_back(axis);
    }
    Value* value = term.value;
    if (!std::ranges::is_sorted(order)) value = b_.Add("Transpose", {value}, {{"perm", order}});
    return added.empty() ? value : b_.AlongAxes("Unsqueeze", value, added);
  }

  // The axes `outer`, then all of `summed` as one.
  Value* Merge(const Term& term, const Axes& outer, const Axes& summed, int64_t depth) {
    Dims shape(outer.size(), 0);
    shape.push_back(depth);
    return b_.Add("Reshape", {Arrange(term, Chain(outer, summed)), b_.Ints(shape)});
  }

  // Whether `term` may have size 1 on an axis of `batch` where `other` has size 0.
  bool MayMeetEmpty(const Term& term, const Term& other, const Axes& batch) const {
    return std::ranges::any_of(batch, [&](int label) {
      if (!other.Has(label) || sizes_[label].lower_bound() > 0) return false;
      bool may_be_one = !term.Has(label);
      for (int slot = 0; slot < in_.size(); ++slot) {
        const int axis = Term{nullptr, einsum_.inputs[slot]}.AxisOf(label);
        may_be_one |= axis >= 0 && (*in_[slot].shape)[axis] != sizes_[label];
      }
      return may_be_one;
    });
  }

  // ONNX Runtime's MatMul does not broadcast a batch of 1 to 0. This empties `value` wherever the
  // batch of `other` is empty, and otherwise leaves its sizes.
  Value* EmptiedLike(Value* value, Value* other) {
    Value* sizes = b_.Add("Shape", {other});
    sizes = b_.Add("Slice", {sizes, b_.Ints({0}), b_.Ints({-2})});
    sizes = b_.Cast(b_.Cast(sizes, DType::kBool), DType::kInt64);
    sizes = b_.Add("Concat", {sizes, b_.Ints({1, 1})}, {{"axis", int64_t{0}}});
    return b_.Add("Expand", {value, sizes});
  }

  std::optional<Term> Contract(const Term& a, const Term& b, int slot) {
    Axes batch;
    Axes summed;
    int row = kNoLabel;
    int column = kNoLabel;
    for (int label = 0; label < einsum_.num_labels; ++label) {
      if (!a.Has(label) && !b.Has(label)) continue;
      if (!IsNeeded(label, slot + 1)) {
        summed.push_back(label);
        continue;
      }
      batch.push_back(label);
      if (!b.Has(label)) row = label;
      if (!a.Has(label)) column = label;
    }
    if (summed.empty()) {
      Value* left = Arrange(a, batch);
      return Term{b_.Add("Mul", {left, Arrange(b, batch)}), batch};
    }
    batch.erase(
        std::ranges::remove_if(batch, [&](int l) { return l == row || l == column; }).begin(),
        batch.end());
    // One matrix on the right serves any batch, in one product.
    const auto is_batched = [&](const Term& term) {
      return std::ranges::any_of(batch, [&](int label) { return term.Has(label); });
    };
    if (!is_batched(a) && is_batched(b)) return Contract(b, a, slot);

    Value* left = nullptr;
    Value* right = nullptr;
    if (summed.size() == 1) {
      left = Arrange(a, Chain(batch, {row, summed[0]}));
      right = Arrange(b, Chain(batch, {summed[0], column}));
    } else {
      Dims dims;
      for (const int label : summed) dims.push_back(sizes_[label].constant().value_or(0));
      const int64_t depth = ElementCount(dims).value_or(0);
      if (depth == 0) return std::nullopt;
      left = Merge(a, Chain(batch, {row}), summed, depth);
      const Term merged = {Merge(b, Chain(batch, {column}), summed, depth),
                           Chain(batch, {column, summed[0]})};
      right = Arrange(merged, Chain(batch, {summed[0], column}));
    }
    if (is_batched(b)) {
      if (MayMeetEmpty(a, b, batch)) left = EmptiedLike(left, right);
      if (MayMeetEmpty(b, a, batch)) right = EmptiedLike(right, left);
    }
    Term product = {b_.Add("MatMul", {left, right}), batch};
    std::vector<int64_t> unlabelled;
    for (const int label : {row, column}) {
      if (label != kNoLabel) {
        product.labels.push_back(label);
      } else {
        unlabelled.push_back(std::ssize(product.labels) + std::ssize(unlabelled));
      }
    }
    if (!unlabelled.empty()) product.value = b_.AlongAxes("Squeeze", product.value, unlabelled);
    return product;
  }

  const Operands& in_;
  const Einsum& einsum_;
  const Shape& sizes_;
  Expansion& b_;
};

}  // namespace

Value* ExpandEinsum(Expansion& b) {
  const Operands& in = b.in();
  std::vector<int> ranks;
  for (int slot = 0; slot < in.size(); ++slot) {
    if (!in[slot].shape) return nullptr;
    ranks.push_back(static_cast<int>(in[slot].shape->size()));
  }
  const absl::StatusOr<Einsum> einsum = ReadEinsum(in.node(), ranks);
  const absl::StatusOr<Shape> sizes = einsum.ok() ? EinsumLabelSizes(*einsum, in) : einsum.status();
  if (!sizes.ok()) return nullptr;
  for (int slot = 0; slot < in.size(); ++slot) {
    const Term term = {nullptr, einsum->inputs[slot]};
    for (int axis = 0; axis < ranks[slot]; ++axis) {
      if (term.AxisOf(term.labels[axis]) != axis) return nullptr;  // A diagonal.
    }
  }
  Value* result = EinsumExpansion(b, *einsum, *sizes).Build();
  // In half precision, a partial result would be rounded and could overflow.
  int steps = 0;
  for (const Node& node : b.graph().nodes()) {
    steps += static_cast<int>(node.Is("ReduceSum") || node.Is("Mul") || node.Is("MatMul"));
  }
  return IsHalf(in[0].dtype) && steps > 1 ? nullptr : result;
}

}  // namespace onnxopt
