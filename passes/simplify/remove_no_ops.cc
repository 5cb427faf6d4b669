#include <cmath>

#include "onnxopt/axes.h"
#include "onnxopt/elements.h"
#include "passes/simplify/rewrites.h"

namespace onnxopt {
namespace {

// Whether `value` is a small constant all of whose elements are `number`, with its sign.
bool IsAll(Rewriter& rewriter, const Value* value, double number) {
  const Tensor* tensor = rewriter.constant(value);
  if (tensor == nullptr || !IsNumeric(tensor->dtype()) || tensor->size() > 4096) return false;
  for (int64_t i = 0; i < tensor->size(); ++i) {
    const double element = LoadDouble(tensor->dtype(), tensor->data(), i);
    if (element != number || std::signbit(element) != std::signbit(number)) return false;
  }
  return true;
}

bool AllAre(const std::optional<Dims>& values, int64_t number) {
  return values && std::ranges::all_of(*values, [&](int64_t value) { return value == number; });
}

// The operand beside a neutral one, where the neutral one does not widen it.
Value* OperandBesideNeutral(Rewriter& rewriter, const Node& node) {
  if (node.num_inputs() != 2) return nullptr;
  const bool commutes = node.Is("Add") || node.Is("Mul") || node.Is("And") || node.Is("Or");
  double neutral = 1;
  if (node.Is("Sub") || node.Is("Or")) {
    neutral = 0;
  } else if (node.Is("Add")) {
    neutral = IsInteger(rewriter.fact(*node.output()).dtype) ? 0.0 : -0.0;  // -0 + 0 is not -0.
  } else if (node.Is("Pow")) {
    // Runtimes take an integer through a double, which may round it.
    if (!IsFloat(rewriter.fact(*node.output()).dtype)) return nullptr;
  } else if (!commutes && !node.Is("Div")) {
    return nullptr;
  }
  for (int slot = 0; slot < (commutes ? 2 : 1); ++slot) {
    if (IsAll(rewriter, node.input(1 - slot), neutral) &&
        rewriter.SameShape(node.input(slot), node.output())) {
      return node.input(slot);
    }
  }
  return nullptr;
}

bool HandsOnFirstInput(Rewriter& rewriter, const Node& node) {
  const auto same_shape = [&] { return rewriter.SameShape(node.input(0), node.output()); };
  if (node.Is("Identity")) return true;
  if (IsReshaping(node) || node.Is("Expand") || node.Is("Tile")) return same_shape();
  if (node.Is("Slice")) return same_shape() && AllAre(rewriter.Ints(node, 4), 1);
  if (node.Is("Pad")) return node.opset() >= 2 && AllAre(rewriter.Ints(node, 1, "pads"), 0);
  if (node.Is("Split")) return node.num_outputs() == 1 && same_shape();
  if (node.Is("Dropout")) return node.opset() >= 7 && AllAre(rewriter.Ints(node, 2), 0);
  if (node.Is("Cast") || node.Is("CastLike")) {
    const DType from = rewriter.fact(*node.input(0)).dtype;
    // A saturating cast changes an infinity even within one 8-bit type.
    return from != DType::kUndefined && from <= DType::kBFloat16 &&
           from == rewriter.fact(*node.output()).dtype;
  }
  if (node.Is("Transpose")) {
    const Shape* shape = rewriter.shape(node.input(0));
    if (shape == nullptr) return false;
    const absl::StatusOr<Axes> order = ReadPermutation(node, static_cast<int>(shape->size()));
    return order.ok() && std::ranges::is_sorted(*order);
  }
  return node.num_inputs() == 1 && (node.Is("Concat") || node.Is("Sum") || node.Is("Mean") ||
                                    node.Is("Min") || node.Is("Max"));
}

Value* InputHandedOn(Rewriter& rewriter, const Node& node) {
  if (HandsOnFirstInput(rewriter, node)) return node.input(0);
  if (!node.Is("Where")) return OperandBesideNeutral(rewriter, node);
  for (const int slot : {1, 2}) {
    if (IsAll(rewriter, node.input(0), slot == 1 ? 1 : 0) &&
        rewriter.SameShape(node.input(slot), node.output())) {
      return node.input(slot);
    }
  }
  return nullptr;
}

// Takes out of a Concat the inputs that are empty along its axis.
bool DropEmptyInputs(Rewriter& rewriter, Node& node) {
  std::vector<Value*> kept;
  for (Value* input : node.inputs()) {
    const Shape* shape = rewriter.shape(input);
    const absl::StatusOr<int> axis = shape != nullptr ? ReadAxis(node, std::ssize(*shape), 1) : -1;
    if (!axis.ok() || *axis < 0 || (*shape)[*axis].constant() != 0) kept.push_back(input);
  }
  if (kept.empty() || std::ssize(kept) == node.num_inputs()) return false;
  const int64_t axis = node.GetInt("axis", 1);
  rewriter.Become(node, "Concat", kept);
  node.SetAttribute({"axis", axis});
  return true;
}

}  // namespace

void RemoveNoOps(Rewriter& rewriter) {
  rewriter.Apply("no-ops", [&](Node& node) {
    if (node.input(0) == nullptr || node.output() == nullptr) return false;
    if (node.Is("Concat") && DropEmptyInputs(rewriter, node) && node.num_inputs() > 1) return true;
    // Dropout has a second output, its mask.
    if (node.num_outputs() > (node.Is("Dropout") ? 2 : 1)) return false;
    if (const Value* mask = node.output(1); mask != nullptr && !mask->uses().empty()) return false;
    Value* input = InputHandedOn(rewriter, node);
    return input != nullptr && rewriter.Replace(node, {input, input});
  });
}

}  // namespace onnxopt
