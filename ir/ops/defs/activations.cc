// Elementwise functions of one float, most of them activations.
#include "ir/ops/defs/family.h"
#include "ir/ops/defs/tracking.h"

namespace onnxopt {
namespace {

Value* ExpandSigmoid(Expansion& b) {
  return b.Op("Reciprocal", b.Op("Add", b.Op("Exp", b.Op("Neg", b.input(0))), 1.0));
}

Value* ExpandTan(Expansion& b) {
  Value* x = b.input(0);
  Value* sine = b.Op("Sin", x);
  return b.Op("Div", sine, b.Op("Cos", x));
}

// ONNX's log(1 + exp(x)) overflows from x = 89, and is 0 from x = -17 down. What the sum rounds
// away comes back through the logarithm's slope.
Value* ExpandSoftplus(Expansion& b) {
  Value* x = b.input(0);
  Value* small = b.Op("Exp", b.Op("Neg", b.Op("Abs", x)));
  Value* sum = b.Op("Add", small, 1.0);
  Value* lost = b.Op("Div", b.Op("Sub", small, b.Op("Sub", sum, 1.0)), sum);
  Value* rest = b.Op("Add", b.Op("Log", sum), lost);
  return b.Op("Add", b.Op("Relu", x), rest);
}

// ONNX's body, alpha * Elu(x / alpha), overflows with x / alpha and takes alpha to be positive.
Value* ExpandCelu(Expansion& b) {
  Value* x = b.input(0);
  const float alpha = b.node().GetFloat("alpha", 1);
  Value* below = b.Scale(b.Op("Sub", b.Op("Exp", b.Op("Div", x, alpha)), 1.0), alpha);
  return b.Where(b.Op("Less", x, 0.0), below, x);
}

Value* ExpandSelu(Expansion& b) {
  Value* x = b.input(0);
  Value* below = b.Scale(b.Op("Sub", b.Op("Exp", x), 1.0), b.node().GetFloat("alpha", 1.67326319F));
  return b.Scale(b.Where(b.Op("Less", x, 0.0), below, x), b.node().GetFloat("gamma", 1.05070102F));
}

Value* ExpandRound(Expansion& b) {
  Value* x = b.input(0);
  Value* floor = b.Op("Floor", x);
  Value* fraction = b.Op("Sub", x, floor);
  Value* even = b.Op("Mul", b.Op("Ceil", b.Op("Mul", floor, 0.5)), 2.0);
  Value* nearest = b.Where(b.Op("Greater", fraction, 0.5), b.Op("Ceil", x), floor);
  return b.Where(b.Op("Equal", fraction, 0.5), even, nearest);
}

Value* ExpandReciprocal(Expansion& b) { return b.Op("Div", b.Number(1), b.input(0)); }

std::string GeluExpression(const Operands& in) {
  return in.node().GetString("approximate", "none") == "tanh"
             ? "$0 * Sigmoid($T(1.5957691216057308) * ($0 + $T(0.044715) * $0 * $0 * $0))"
             : "$T(0.5) * $0 * (1 + erf($0 * $T(0.7071067811865476)))";
}

}  // namespace

void AddActivationOps(OpRegistry& ops) {
  // clang-format off
  constexpr uint32_t kSettled = kElementwise | kExact;
  constexpr Expands kWide = Expands::kWideFloats;
  const auto function = [&](const char* name, int since, const char* expression, uint32_t traits = 0) {
    ops.Add({.name = name, .since = since, .traits = kElementwise | traits, .cost = {8},
             .expression = expression});
  };
  function("Acos", 7, "acos($0)");
  function("Acosh", 9, "acosh($0)");
  function("Asin", 7, "asin($0)");
  function("Asinh", 9, "asinh($0)");
  function("Atan", 7, "atan($0)");
  function("Atanh", 9, "atanh($0)");
  function("Cos", 7, "cos($0)");
  function("Cosh", 9, "cosh($0)");
  function("Erf", 9, "erf($0)", kTimeless);
  function("Exp", 1, "exp($0)", kTimeless | kExact);
  function("Log", 1, "log($0)", kTimeless | kExact);
  function("Sin", 7, "sin($0)");
  function("Sinh", 9, "sinh($0)");
  function("Tanh", 1, "tanh($0)", kTimeless);
  ops.Add({.name = "Tan", .since = 7, .traits = kElementwise, .cost = {8}, .expand = ExpandTan,
           .expands = kWide, .expression = "tan($0)"});
  ops.Add({.name = "Ceil", .traits = kSettled, .expression = "ceil($0)",
           .follow = Each(tracking::kCeil)});
  ops.Add({.name = "Floor", .traits = kSettled, .expression = "floor($0)",
           .follow = Each(tracking::kFloor)});
  ops.Add({.name = "Round", .since = 11, .traits = kElementwise, .expand = ExpandRound,
           .expands = Expands::kFloats, .expression = "rint($0)", .follow = Each(tracking::kRound)});
  ops.Add({.name = "Sqrt", .traits = kSettled | kTimeless, .expression = "sqrt($0)",
           .follow = Each(tracking::kSqrt)});
  ops.Add({.name = "Reciprocal", .traits = kSettled, .expand = ExpandReciprocal,
           .expands = Expands::kFloats, .expression = "1 / $0",
           .follow = Each(tracking::kReciprocal)});

  ops.Add({.name = "Celu", .since = 12, .attributes = {{"alpha", 1.0F}}, .traits = kElementwise,
           .cost = {8}, .expand = ExpandCelu, .expands = kWide,
           .expression = "$0 > 0 ? $0 : $alpha * expm1($0 / $alpha)"});
  ops.Add({.name = "Elu", .attributes = {{"alpha", 1.0F}}, .traits = kElementwise, .cost = {8},
           .expand = ExpandByOnnx, .expands = kWide,
           .expression = "$0 < 0 ? $alpha * expm1($0) : $0"});
  ops.Add({.name = "Gelu", .since = 20, .traits = kElementwise, .cost = {8}, .expand = ExpandByOnnx,
           .expands = kWide, .expression = GeluExpression});
  ops.Add({.name = "HardSigmoid", .attributes = {{"alpha", 0.2F}, {"beta", 0.5F}},
           .traits = kElementwise | kTimeless, .expand = ExpandByOnnx, .expands = kWide,
           .expression = "Clamp<$T>($alpha * $0 + $beta, 0, 1)"});
  ops.Add({.name = "HardSwish", .since = 14, .traits = kElementwise, .expand = ExpandByOnnx,
           .expands = kWide, .expression = "$0 * Clamp<$T>($0 * $T(1.0 / 6) + $T(0.5), 0, 1)"});
  ops.Add({.name = "LeakyRelu", .attributes = {{"alpha", 0.01F}}, .traits = kElementwise,
           .expand = ExpandByOnnx, .expands = kWide, .expression = "$0 < 0 ? $alpha * $0 : $0"});
  ops.Add({.name = "Mish", .since = 18, .traits = kElementwise, .cost = {8}, .expand = ExpandByOnnx,
           .expands = kWide, .expression = "$0 * tanh(Softplus($0))"});
  ops.Add({.name = "Relu", .traits = kElementwise | kSelects | kMisordersInt64 | kTimeless,
           .expand = ExpandByOnnx, .expands = Expands::kAll, .expression = "$0 < 0 ? 0 : $0"});
  ops.Add({.name = "Selu", .attributes = {{"alpha", 1.67326319F}, {"gamma", 1.05070102F}},
           .traits = kElementwise, .cost = {8}, .expand = ExpandSelu, .expands = kWide,
           .expression = "$gamma * ($0 > 0 ? $0 : $alpha * expm1($0))"});
  ops.Add({.name = "Shrink", .since = 9, .attributes = {{"lambd", 0.5F}, {"bias", 0.0F}},
           .traits = kElementwise, .expand = ExpandByOnnx, .expands = kWide,
           .expression = "$0 < -$lambd ? $0 + $bias : $0 > $lambd ? $0 - $bias : 0"});
  ops.Add({.name = "Sigmoid", .traits = kElementwise, .cost = {8}, .expand = ExpandSigmoid,
           .expands = kWide, .expression = "Sigmoid($0)"});
  ops.Add({.name = "Softplus", .traits = kElementwise | kTimeless, .cost = {8},
           .expand = ExpandSoftplus, .expands = kWide, .expression = "Softplus($0)"});
  ops.Add({.name = "Softsign", .traits = kElementwise, .expand = ExpandByOnnx, .expands = kWide,
           .expression = "$0 / (1 + Magnitude($0))"});
  ops.Add({.name = "Swish", .since = 24, .attributes = {{"alpha", 1.0F}}, .traits = kElementwise,
           .cost = {8}, .expand = ExpandByOnnx, .expands = kWide,
           .expression = "$0 * Sigmoid($alpha * $0)"});
  ops.Add({.name = "ThresholdedRelu", .since = 10, .attributes = {{"alpha", 1.0F}},
           .traits = kElementwise | kPredatesOnnx, .expand = ExpandByOnnx, .expands = kWide,
           .expression = "$0 > $alpha ? $0 : 0"});
  // clang-format on
}

}  // namespace onnxopt
