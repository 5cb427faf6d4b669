#include <cmath>

#include "onnxopt/axes.h"
#include "onnxopt/elements.h"
#include "passes/simplify/rewrites.h"

namespace onnxopt {
namespace {

// A small constant all of whose elements are `number`, with its sign if they have one.
Pattern All(double number) {
  return Constant().If(absl::StrCat("all ", number), [=](const Value& value, const Match& /*m*/) {
    const Tensor* tensor = value.constant();
    if (tensor == nullptr || !IsNumeric(tensor->dtype()) || tensor->size() > 4096) return false;
    for (int64_t i = 0; i < tensor->size(); ++i) {
      const double element = LoadDouble(tensor->dtype(), tensor->data(), i);
      if (element != number) return false;
      if (IsFloat(tensor->dtype()) && std::signbit(element) != std::signbit(number)) return false;
    }
    return true;
  });
}

bool AllAre(const std::optional<Dims>& values, int64_t number) {
  return values && std::ranges::all_of(*values, [&](int64_t value) { return value == number; });
}

bool KeepsShape(const Node& node, const Rewriter& r) {
  return r.SameShape(node.input(0), node.output()) && node.num_outputs() == 1 &&
         (!node.Is("Slice") || AllAre(IntsOf(r, node, 4), 1));
}

bool PadsNothing(const Node& node, const Rewriter& r) {
  return node.opset() >= 2 && AllAre(IntsOf(r, node, 1, "pads"), 0);
}

bool DropsNothing(const Node& node, const Rewriter& r) {
  const Value* mask = node.output(1);
  return node.opset() >= 7 && AllAre(IntsOf(r, node, 2), 0) && (!mask || mask->uses().empty());
}

bool KeepsType(const Node& node, const Rewriter& r) {
  const DType from = r.fact(*node.input(0)).dtype;
  // A saturating cast changes an infinity even within one 8-bit type.
  return from != DType::kUndefined && from <= DType::kBFloat16 &&
         from == r.fact(*node.output()).dtype;
}

bool KeepsOrder(const Node& node, const Rewriter& r) {
  const int rank = r.fact(*node.input(0)).rank();
  const absl::StatusOr<Axes> order = rank >= 0 ? ReadPermutation(node, rank) : Invalid();
  return order.ok() && std::ranges::is_sorted(*order);
}

// Takes out of a Concat the inputs that are empty along its axis.
bool DropEmptyInputs(Match& m, Rewriter& r) {
  Node& node = m.root();
  std::vector<Value*> kept;
  for (Value* input : node.inputs()) {
    const Shape* shape = r.shape(input);
    const absl::StatusOr<int> axis = shape != nullptr ? ReadAxis(node, std::ssize(*shape), 1) : -1;
    if (!axis.ok() || *axis < 0 || (*shape)[*axis].constant() != 0) kept.push_back(input);
  }
  return !kept.empty() && std::ssize(kept) < node.num_inputs() &&
         r.Become(node, "Concat", kept, {{"axis", node.GetInt("axis", 1)}});
}

}  // namespace

absl::Status RemoveNoOps(Rewriter& r, WeightBudget& /*budget*/) {
  const Capture x, y, other;
  const auto idle = [&](const char* name, std::string_view ops,
                        bool (*is_idle)(const Node&, const Rewriter&)) {
    return Rule{name, Op(ops, x, Rest()).As(y), [=](Match& m, Rewriter& r) {
                  if (!is_idle(m.root(), r)) return r.Decline("it may change its input");
                  return r.Replace(m.root(), m[x]);
                }};
  };
  const auto hand_on = [=](Match& m, Rewriter& r) { return r.Replace(m.root(), m[x]); };
  // Runtimes take an integer's power through a double, which may round it. And -0 + 0 is not -0.
  const Pattern real =
      x.If("a float", [](const Value& v, const Match& m) { return IsFloat(m.fact(v).dtype); });
  const Pattern beside_neutral =
      AnyOf({Op("Mul Div And", x, All(1)), Op("Pow", real, All(1)), Op("Sub Or", x, All(0)),
             Op("Add", x, All(-0.0)), Op("Where", All(1), x, other), Op("Where", All(0), other, x)})
          .If("of its operand's shape", [=](const Value& value, const Match& m) {
            return m.fact(x).shape && m.fact(x).shape == m.fact(value).shape;
          });
  return SweepAs(
      r, "no-ops",
      {{"drop-empty-operands", Op("Concat"), DropEmptyInputs},
       {"remove-identity", Op("Identity Concat Sum Mean Min Max", x), hand_on},
       {"remove-neutral-operand", beside_neutral, hand_on},
       idle("remove-idle-move", absl::StrCat(kReshaping, " Expand Tile Slice Split"), KeepsShape),
       idle("remove-idle-pad", "Pad", PadsNothing),
       idle("remove-dropout", "Dropout", DropsNothing),
       idle("remove-idle-cast", "Cast CastLike", KeepsType),
       idle("remove-idle-transpose", "Transpose", KeepsOrder)});
}

}  // namespace onnxopt
