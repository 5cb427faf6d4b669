// Elementwise arithmetic, comparisons and logic.
#include <bit>
#include <limits>

#include "ir/ops/defs/family.h"
#include "ir/ops/defs/tracking.h"
#include "ir/ops/elementwise.h"

namespace onnxopt {
namespace {

absl::Status Power(Site& site) { return InferBroadcastAs(site, site.dtype(0)); }
absl::Status Comparison(Site& site) { return InferBroadcastAs(site, DType::kBool); }

absl::Status CheckBoolean(const Site& site) {
  if (site.dtype(0) == DType::kBool || site.dtype(0) == DType::kUndefined) return absl::OkStatus();
  return Invalid("input 0 must hold booleans, but is ", site[0].ToString());
}

absl::Status Logic(Site& site) {
  RETURN_IF_ERROR(CheckBoolean(site));
  return Comparison(site);
}

absl::Status Where(Site& site) {
  RETURN_IF_ERROR(CheckBoolean(site));
  return InferBroadcastAs(site, std::max(site.dtype(1), site.dtype(2)));
}

absl::Status CheckScalars(const Site& site) {
  for (int slot = 1; slot < site.size(); ++slot) {
    if (site.shape(slot) != nullptr && Differ(Product(*site.shape(slot)), 1)) {
      return Invalid("input ", slot, " must have one element, but is ", site[slot].ToString());
    }
  }
  return absl::OkStatus();
}

absl::Status Clip(Site& site) {
  RETURN_IF_ERROR(CheckScalars(site));
  return site.Set(site[0].shape);
}

absl::Status Dropout(Site& site) {
  RETURN_IF_ERROR(site.Set(1, site.opset() < 10 ? site.dtype(0) : DType::kBool, site[0].shape));
  return Clip(site);
}

Value* ExpandLogic(Expansion& b) {
  const auto number = [&](int slot) { return b.Cast(b.input(slot), DType::kInt32); };
  if (b.node().op == "Not") {
    return b.Cast(b.Op("Sub", b.Scalar(DType::kInt32, 1), number(0)), DType::kBool);
  }
  if (!b.in().has(1)) return nullptr;
  Value* a = number(0);
  Value* second = number(1);
  const char* op = b.node().op == "Or" ? "Add" : "Sub";
  return b.Cast(b.Op(b.node().op == "And" ? "Mul" : op, a, second), DType::kBool);
}

Value* ExpandEqual(Expansion& b) {
  Value* x = b.input(0);
  Value* y = b.input(1);
  if (b.dtype() == DType::kBool) return b.Op("Not", b.Op("Xor", x, y));
  Value* at_least = b.Op("GreaterOrEqual", x, y);
  return b.Op("And", at_least, b.Op("LessOrEqual", x, y));
}

Value* ExpandExtreme(Expansion& b) {
  Value* best = b.input(0);
  for (int slot = 1; slot < b.in().size(); ++slot) {
    Value* next = b.input(slot);
    // A NaN in `next` loses the comparison and so is chosen; one in `best` needs its own test.
    Value* chosen =
        b.Where(b.Op(b.node().op == "Max" ? "Greater" : "Less", best, next), best, next);
    best = IsFloat(b.dtype()) ? b.Where(b.Op("Equal", best, best), chosen, best) : chosen;
  }
  return best;
}

Value* ExpandIsNaN(Expansion& b) { return b.Op("Not", b.Op("Equal", b.input(0), b.input(0))); }

Value* ExpandIsInf(Expansion& b) {
  Value* x = b.input(0);
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const bool negative = b.node().GetInt("detect_negative", 1) != 0;
  const bool positive = b.node().GetInt("detect_positive", 1) != 0;
  if (negative && positive) return b.Op("Equal", b.Op("Abs", x), kInfinity);
  return negative || positive ? b.Op("Equal", x, positive ? kInfinity : -kInfinity) : nullptr;
}

Value* ExpandSign(Expansion& b) {
  Value* x = b.input(0);
  Value* unless_positive = b.Where(b.Op("Less", x, 0.0), b.Number(-1), x);
  return b.Where(b.Op("Greater", x, 0.0), b.Number(1), unless_positive);
}

Value* ExpandNeg(Expansion& b) { return b.Op("Mul", b.input(0), -1.0); }

Value* ExpandSum(Expansion& b) {
  Value* sum = b.input(0);
  for (int slot = 1; slot < b.in().size(); ++slot) sum = b.Op("Add", sum, b.input(slot));
  return b.node().op == "Mean" ? b.Op("Div", sum, static_cast<double>(b.in().size())) : sum;
}

Value* ExpandPRelu(Expansion& b) {
  Value* x = b.input(0);
  Value* negative = b.Op("Less", x, 0.0);
  return b.Where(negative, b.Op("Mul", x, b.input(1)), x);
}

Value* ExpandClip(Expansion& b) {
  const ClipBounds bounds = ReadClip(b.node());
  const auto read = [&](const ClipBound& bound, double sign) -> Value* {
    if (bound.slot) return b.input(*bound.slot);
    if (bound.value) return b.Number(*bound.value);
    return IsFloat(b.dtype()) ? b.Number(sign * ClipLimit(b.node(), b.dtype())) : nullptr;
  };
  Value* y = b.input(0);
  if (Value* low = read(bounds.low, -1)) y = b.Where(b.Op("Less", y, low), low, y);
  if (Value* high = read(bounds.high, 1)) y = b.Where(b.Op("Less", high, y), high, y);
  return y;
}

std::string ClipExpression(const Operands& in) {
  const ClipBounds bounds = ReadClip(in.node());
  const auto write = [&](const ClipBound& bound, double sign) -> std::string {
    if (bound.slot) return absl::StrCat("$", *bound.slot);
    if (!bound.value && !IsFloat(in.dtype(0))) return sign < 0 ? "Lowest<$T>()" : "Highest<$T>()";
    const double value = bound.value ? *bound.value : sign * ClipLimit(in.node(), in.dtype(0));
    return absl::StrCat("BitCast<double>(", std::bit_cast<uint64_t>(value), "ull)");
  };
  return absl::StrCat("Minimum()(Maximum()($0, $T(", write(bounds.low, -1), ")), $T(",
                      write(bounds.high, 1), "))");
}

std::string VariadicExpression(const Operands& in) {
  const Node& node = in.node();
  const char* function = node.Is("Max") ? "Maximum" : node.Is("Min") ? "Minimum" : "Sum";
  std::string text = "$0";
  for (int slot = 1; slot < in.size(); ++slot) {
    text = absl::StrCat(function, "()(", text, ", $", slot, ")");
  }
  return node.Is("Mean") ? absl::StrCat(text, " / ", in.size()) : text;
}

std::string ModExpression(const Operands& in) {
  return in.node().GetInt("fmod", 0) != 0 ? "Remainder($0, $1, fault)" : "Modulo($0, $1, fault)";
}

std::string ShiftExpression(const Operands& in) {
  return absl::StrCat("$1 >= 8 * sizeof($T) ? 0 : Wrapping($0)",
                      in.node().GetString("direction", "") == "LEFT" ? " << " : " >> ", "$1");
}

std::string PowExpression(const Operands& in) {
  const double exponent = in.Real(1).value_or(0);
  if (exponent == 2) return "Product()($0, $0)";
  return exponent == 3 ? "Product()(Product()($0, $0), $0)" : "Power($0, $1)";
}

// An absent bound is the largest number of a type that follows from the node's type and opset.
absl::Status AdaptClip(Expansion& b, Node& copy, DType dtype) {
  if (b.opset() < 11 || !IsFloat(dtype)) return absl::OkStatus();
  const double limit = ClipLimit(b.node(), b.dtype());
  if (limit >= ClipLimit(copy, dtype)) return absl::OkStatus();
  for (const int slot : {1, 2}) {
    if (copy.input(slot) == nullptr)
      copy.SetInput(slot, b.Scalar(dtype, slot == 1 ? -limit : limit));
  }
  return absl::OkStatus();
}

absl::Status AdaptVariadic(Expansion& b, Node& copy, DType /*dtype*/) {
  const bool fails = b.Crosses(8) && b.opset() < 8 && copy.num_inputs() > 1;
  return fails ? Unsupported("it does not broadcast there") : absl::OkStatus();
}

Finding DisputeDropout(const Operands& in) {
  const Value* mask = in.node().output(1);
  return OverElements(in.opset() < 12 && mask != nullptr && !mask->uses().empty(),
                      "the mask before opset 12");
}

absl::Status AdaptDropout(Expansion& b, Node& copy, DType /*dtype*/) {
  return MeaningChanged(b.Crosses(10) && copy.num_outputs() > 1);
}

}  // namespace

void AddArithmeticOps(OpRegistry& ops) {
  // clang-format off
  constexpr OpInputs kTwo = {2, kEverySlot};
  constexpr OpInputs kMany = {-1, kEverySlot};
  constexpr uint32_t kSettled = kElementwise | kExact;
  constexpr uint32_t kRing = kSettled | kWraps | kTimeless;
  constexpr uint32_t kOrders = kElementwise | kSelects | kMisordersInt64;
  constexpr uint32_t kTest = kSettled | kSelects | kCompares;
  constexpr Expands kNumbers = Expands::kNumbers;
  ops.Add({.name = "Abs", .traits = kRing, .expression = "Magnitude($0)",
           .follow = Each(tracking::kAbs)});
  ops.Add({.name = "Neg", .traits = kRing, .expand = ExpandNeg, .expands = Expands::kFloats,
           .expression = "-Wrapping($0)", .follow = Each(tracking::kNeg)});
  ops.Add({.name = "Add", .inputs = kTwo, .traits = kRing | kCommutative,
           .expression = "Sum()($0, $1)", .follow = Each(tracking::kAdd)});
  ops.Add({.name = "Sub", .inputs = kTwo, .traits = kRing,
           .expression = "Wrapping($0) - Wrapping($1)", .follow = Each(tracking::kSub)});
  ops.Add({.name = "Mul", .inputs = kTwo, .traits = kRing | kCommutative,
           .expression = "Product()($0, $1)", .follow = Each(tracking::kMul)});
  ops.Add({.name = "Div", .inputs = kTwo, .traits = kSettled | kTimeless,
           .expression = "Divide($0, $1, fault)", .follow = Each(tracking::kDiv)});
  ops.Add({.name = "Mod", .since = 10, .inputs = kTwo, .traits = kElementwise,
           .expression = ModExpression, .follow = tracking::Mod});
  ops.Add({.name = "Pow", .inputs = {2}, .infer = Power, .traits = kElementwise | kTimeless,
           .cost = {8}, .expression = PowExpression, .follow = tracking::Pow});
  ops.Add({.name = "PRelu", .inputs = kTwo, .traits = kElementwise, .expand = ExpandPRelu,
           .expands = Expands::kFloats, .expression = "$0 < 0 ? Product()($0, $1) : $0"});
  ops.Add({.name = "Sum", .inputs = kMany, .traits = kElementwise | kCommutative | kTimeless,
           .expand = ExpandSum, .expands = Expands::kWideFloats, .expression = VariadicExpression,
           .follow = Variadic(tracking::kAdd), .adapt = AdaptVariadic});
  ops.Add({.name = "Mean", .inputs = kMany, .traits = kElementwise | kCommutative,
           .expand = ExpandSum, .expands = Expands::kWideFloats, .expression = VariadicExpression});

  for (const bool most : {true, false}) {
    ops.Add({.name = most ? "Max" : "Min", .inputs = kMany,
             .traits = kOrders | kCommutative | kExact | kTimeless, .expand = ExpandExtreme,
             .expands = kNumbers, .expression = VariadicExpression,
             .follow = Variadic(most ? tracking::kMax : tracking::kMin), .adapt = AdaptVariadic});
  }
  ops.Add({.name = "Clip", .inputs = {1, kEverySlot}, .infer = Clip, .traits = kOrders,
           .expand = ExpandClip, .expands = kNumbers, .expression = ClipExpression,
           .follow = tracking::Clip, .moved = {{"min", 11, 1}, {"max", 11, 2}}, .adapt = AdaptClip});
  ops.Add({.name = "Sign", .since = 9, .traits = kOrders, .expand = ExpandSign,
           .expands = Expands::kFloats, .expression = "$0 > 0 ? 1 : $0 < 0 ? -1 : $0"});
  ops.Add({.name = "Where", .since = 9, .inputs = {.required = 3, .same_type = k1 | k2, .conditions = k0},
           .infer = Where, .traits = kElementwise | kMoves | kTimeless, .expression = "$0 ? $1 : $2",
           .follow = tracking::Where});
  ops.Add({.name = "Dropout", .inputs = {.host = k1 | k2}, .infer = Dropout, .traits = kTypeBound,
           .dispute = DisputeDropout, .moved = {{"ratio", 12, 1}}, .adapt = AdaptDropout});

  ops.Add({.name = "Equal", .inputs = kTwo, .infer = Comparison,
           .traits = kTest | kCommutative | kTimeless, .expand = ExpandEqual, .expands = kNumbers,
           .expression = "$0 == $1", .follow = Each(tracking::kEqual)});
  ops.Add({.name = "Greater", .inputs = kTwo, .infer = Comparison, .traits = kTest | kTimeless,
           .expression = "$0 > $1", .follow = Each(tracking::kGreater)});
  ops.Add({.name = "Less", .inputs = kTwo, .infer = Comparison, .traits = kTest | kTimeless,
           .expression = "$0 < $1", .follow = Each(tracking::kLess)});
  ops.Add({.name = "GreaterOrEqual", .since = 12, .inputs = kTwo, .infer = Comparison,
           .traits = kTest, .expand = ExpandByOnnx, .expands = kNumbers, .expression = "$0 >= $1",
           .follow = Each(tracking::kGreaterOrEqual)});
  ops.Add({.name = "LessOrEqual", .since = 12, .inputs = kTwo, .infer = Comparison, .traits = kTest,
           .expand = ExpandByOnnx, .expands = kNumbers, .expression = "$0 <= $1",
           .follow = Each(tracking::kLessOrEqual)});
  ops.Add({.name = "IsNaN", .since = 9, .infer = Comparison, .traits = kSettled | kCompares,
           .expand = ExpandIsNaN, .expands = Expands::kFloats, .expression = "$0 != $0"});
  ops.Add({.name = "IsInf", .since = 10,
           .attributes = {{"detect_positive", int64_t{1}}, {"detect_negative", int64_t{1}}},
           .infer = Comparison, .traits = kSettled | kCompares, .expand = ExpandIsInf,
           .expands = Expands::kFloats,
           .expression = "($detect_positive && $0 == Infinity()) || "
                         "($detect_negative && $0 == -Infinity())"});

  constexpr uint32_t kBits = kSettled | kCommutative;
  ops.Add({.name = "And", .inputs = kTwo, .infer = Logic, .traits = kBits | kTimeless,
           .expand = ExpandLogic, .expands = kNumbers, .expression = "$0 && $1",
           .follow = Each(tracking::kMin)});
  ops.Add({.name = "Or", .inputs = kTwo, .infer = Logic, .traits = kBits | kTimeless,
           .expand = ExpandLogic, .expands = kNumbers, .expression = "$0 || $1",
           .follow = Each(tracking::kMax)});
  ops.Add({.name = "Xor", .inputs = kTwo, .infer = Logic, .traits = kBits, .expand = ExpandLogic,
           .expands = kNumbers, .expression = "$0 != $1", .follow = Each(tracking::kXor)});
  ops.Add({.name = "Not", .infer = Logic, .traits = kSettled | kTimeless, .expand = ExpandLogic,
           .expands = kNumbers, .expression = "!$0", .follow = Each(tracking::kNot)});
  ops.Add({.name = "BitwiseAnd", .since = 18, .inputs = kTwo, .traits = kBits, .expression = "$0 & $1"});
  ops.Add({.name = "BitwiseOr", .since = 18, .inputs = kTwo, .traits = kBits, .expression = "$0 | $1"});
  ops.Add({.name = "BitwiseXor", .since = 18, .inputs = kTwo, .traits = kBits, .expression = "$0 ^ $1"});
  ops.Add({.name = "BitwiseNot", .since = 18, .traits = kSettled, .expression = "~$0"});
  ops.Add({.name = "BitShift", .since = 11, .inputs = kTwo, .traits = kElementwise,
           .expression = ShiftExpression});
  // clang-format on
}

}  // namespace onnxopt
