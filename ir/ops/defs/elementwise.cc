// Rules for operators whose output has the shape of their broadcast inputs.
#include "ir/ops/elementwise.h"

#include "ir/shapes/rule.h"
#include "onnxopt/axes.h"

namespace onnxopt {
namespace {

absl::Status Broadcasting(Site& site, DType dtype) {
  std::optional<Shape> shape = site[0].shape;
  for (int slot = 1; shape && slot < site.size(); ++slot) {
    if (site.shape(slot) == nullptr) return site.Set(0, dtype, std::nullopt);
    RETURN_IF_ERROR(BroadcastWith(*shape, *site.shape(slot)));
  }
  return site.Set(0, dtype, std::move(shape));
}

DType LastKnownType(const Site& site, int first) {
  const DType last = site.dtype(site.size() - 1);
  return last != DType::kUndefined ? last : site.dtype(first);
}

absl::Status Arithmetic(Site& site) { return Broadcasting(site, LastKnownType(site, 0)); }
absl::Status Power(Site& site) { return Broadcasting(site, site.dtype(0)); }
absl::Status Comparison(Site& site) { return Broadcasting(site, DType::kBool); }
absl::Status Predicate(Site& site) { return site.Set(0, DType::kBool, site[0].shape); }
absl::Status CastLike(Site& site) { return site.Set(0, site.dtype(1), site[0].shape); }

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
  return Broadcasting(site, LastKnownType(site, 1));
}

absl::Status Cast(Site& site) {
  const DType to = site.TypeAttribute("to", DType::kUndefined);
  if (to == DType::kUndefined) return Invalid("attribute 'to' names no element type");
  if (site.node().op == "BitCast" && site.dtype(0) != DType::kUndefined &&
      (BitWidth(to) != BitWidth(site.dtype(0)) || BitWidth(to) == 0)) {
    return Invalid(DTypeName(site.dtype(0)), " and ", DTypeName(to), " differ in width");
  }
  return site.Set(0, to, site[0].shape);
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
  return InferSame(site);
}

absl::Status Dropout(Site& site) {
  RETURN_IF_ERROR(site.Set(1, site.opset() < 10 ? site.dtype(0) : DType::kBool, site[0].shape));
  return Clip(site);
}

absl::Status Quantized(Site& site, DType dtype) {
  const std::optional<Dims> input = site[0].dims();
  const std::optional<Dims> scale = site[1].dims();
  if (input && scale) RETURN_IF_ERROR(ReadQuantization(site.node(), *input, *scale).status());
  if (scale && site.shape(2) != nullptr &&
      Differ(Product(*site.shape(2)), Product(*site.shape(1)))) {
    return Invalid("scale ", site[1].ToString(), " and zero point ", site[2].ToString(),
                   " differ in size");
  }
  return site.Set(0, dtype, site[0].shape);
}

absl::Status Quantize(Site& site) {
  return Quantized(site,
                   site.has(2) ? site.dtype(2) : site.TypeAttribute("output_dtype", DType::kUint8));
}

absl::Status Dequantize(Site& site) {
  return Quantized(site, site.TypeAttribute("output_dtype", site.dtype(1)));
}

absl::Status DynamicQuantize(Site& site) {
  RETURN_IF_ERROR(site.Set(1, DType::kFloat32, Shape()));
  RETURN_IF_ERROR(site.Set(2, DType::kUint8, Shape()));
  return site.Set(0, DType::kUint8, site[0].shape);
}

absl::Status RandomLike(Site& site) {
  return site.Set(0, site.TypeAttribute("dtype", site.dtype(0)), site[0].shape);
}

absl::Status Random(Site& site) {
  return site.Set(0, site.TypeAttribute("dtype", DType::kFloat32),
                  ToShape(site.node().GetInts("shape")));
}

absl::Status Multinomial(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(0, 2));
  return site.Set(0, site.TypeAttribute("dtype", DType::kInt32),
                  Shape{site.dim(0, 0), site.node().GetInt("sample_size", 1)});
}

absl::Status EyeLike(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(0, 2));
  return RandomLike(site);
}

constexpr Rule Binary(std::string_view op, absl::Status (*infer)(Site&) = Arithmetic) {
  return {op, infer, 2, kEverySlot};
}
constexpr Rule Unary(std::string_view op) { return {op, InferSame}; }

// clang-format off
constexpr Rule kElementwiseRules[] = {
    Unary("Abs"), Unary("Acos"), Unary("Acosh"), Unary("Asin"), Unary("Asinh"), Unary("Atan"),
    Unary("Atanh"), Unary("BitwiseNot"), Unary("Ceil"), Unary("Celu"), Unary("Cos"), Unary("Cosh"),
    Unary("Elu"), Unary("Erf"), Unary("Exp"), Unary("Floor"), Unary("Gelu"), Unary("HardSigmoid"),
    Unary("HardSwish"), Unary("LeakyRelu"), Unary("Log"), Unary("Mish"), Unary("Neg"),
    Unary("Reciprocal"), Unary("Relu"), Unary("Round"), Unary("Selu"), Unary("Shrink"),
    Unary("Sigmoid"), Unary("Sign"), Unary("Sin"), Unary("Sinh"), Unary("Softplus"),
    Unary("Softsign"), Unary("Sqrt"), Unary("Swish"), Unary("Tan"), Unary("Tanh"),
    Unary("ThresholdedRelu"),
    Binary("Add"), Binary("BitShift"), Binary("BitwiseAnd"), Binary("BitwiseOr"),
    Binary("BitwiseXor"), Binary("Div"), Binary("Mod"), Binary("Mul"), Binary("StringConcat"),
    Binary("Sub"), Binary("PRelu"),
    Binary("And", Logic), Binary("Or", Logic), Binary("Xor", Logic), {"Not", Logic},
    Binary("Equal", Comparison), Binary("Greater", Comparison), Binary("Less", Comparison),
    Binary("GreaterOrEqual", Comparison), Binary("LessOrEqual", Comparison),
    {"Max", Arithmetic, -1, kEverySlot}, {"Mean", Arithmetic, -1, kEverySlot},
    {"Min", Arithmetic, -1, kEverySlot}, {"Sum", Arithmetic, -1, kEverySlot},
    {"Pow", Power, 2}, {"Where", Where, 3, SlotsOf(1, 2)},
    {"IsInf", Predicate}, {"IsNaN", Predicate}, {"RegexFullMatch", Predicate},
    {"BitCast", Cast}, {"Cast", Cast}, {"CastLike", CastLike, 2},
    {"Clip", Clip, 1, kEverySlot}, {"Dropout", Dropout},
    {"DequantizeLinear", Dequantize, 2, SlotsOf(0, 2)}, {"DynamicQuantizeLinear", DynamicQuantize},
    {"QuantizeLinear", Quantize, 2},
    {"Bernoulli", RandomLike}, {"EyeLike", EyeLike}, {"Multinomial", Multinomial},
    {"RandomNormal", Random, 0}, {"RandomNormalLike", RandomLike}, {"RandomUniform", Random, 0},
    {"RandomUniformLike", RandomLike},
};
// clang-format on

}  // namespace

absl::Span<const Rule> ElementwiseRules() { return kElementwiseRules; }

}  // namespace onnxopt
