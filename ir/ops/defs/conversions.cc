// Operators that cast or quantise elements, and those that draw them at random.
#include "ir/ops/defs/family.h"
#include "ir/ops/defs/tracking.h"
#include "ir/ops/elementwise.h"

namespace onnxopt {
namespace {

absl::Status Cast(Site& site) {
  const DType to = site.TypeAttribute("to", DType::kUndefined);
  if (to == DType::kUndefined) return Invalid("attribute 'to' names no element type");
  if (site.node().op == "BitCast" && site.dtype(0) != DType::kUndefined &&
      (BitWidth(to) != BitWidth(site.dtype(0)) || BitWidth(to) == 0)) {
    return Invalid(DTypeName(site.dtype(0)), " and ", DTypeName(to), " differ in width");
  }
  return site.Set(0, to, site[0].shape);
}

absl::Status CastLike(Site& site) { return site.Set(0, site.dtype(1), site[0].shape); }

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

// A tensor of zeros has no range, and gets the scale 1.
Value* ExpandDynamicQuantize(Expansion& b) {
  Value* x = b.input(0);
  if (b.rank() < 1) return nullptr;
  const auto extreme = [&](const std::string& op) {
    Value* found = b.AlongAxes("Reduce" + op, x, AxesBetween(0, b.rank()));
    found->producer()->SetAttribute({"keepdims", int64_t{0}});
    return b.Op(op, found, 0.0);
  };
  Value* least = extreme("Min");
  Value* range = b.Op("Sub", extreme("Max"), least);
  Value* is_wide = b.Op("Greater", range, 0.0);
  Value* step = b.Op("Div", range, 255.0);
  Value* scale = b.Where(is_wide, step, b.Number(1));
  Value* position = b.Op("Min", b.Op("Div", b.Op("Neg", least), scale), 255.0);
  Value* zero = b.Cast(b.Op("Round", position), DType::kUint8);
  b.SetResult(1, scale);
  b.SetResult(2, zero);
  return b.Add("QuantizeLinear", {x, scale, zero});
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

}  // namespace

void AddConversionOps(OpRegistry& ops) {
  // clang-format off
  constexpr uint32_t kCasts = kElementwise | kTypeBound;
  ops.Add({.name = "Cast", .infer = Cast, .traits = kCasts | kTimeless,
           .expression = "Convert<$R>($0)", .follow = tracking::Cast});
  ops.Add({.name = "CastLike", .since = 15, .inputs = {.required = 2, .shape_only = k1},
           .infer = CastLike, .traits = kCasts, .expand = ExpandByOnnx, .expands = Expands::kAll,
           .expression = "Convert<$R>($0)", .follow = tracking::Cast});
  ops.Add({.name = "BitCast", .since = 26, .infer = Cast, .traits = kCasts | kOnlyMoves});
  ops.Add({.name = "QuantizeLinear", .since = 10, .inputs = {2}, .infer = Quantize,
           .traits = kTypeBound});
  ops.Add({.name = "DequantizeLinear", .since = 10, .inputs = {2, k0 | k2}, .infer = Dequantize,
           .traits = kTypeBound});
  ops.Add({.name = "DynamicQuantizeLinear", .since = 11, .infer = DynamicQuantize,
           .expand = ExpandDynamicQuantize, .expands = Expands::kWideFloats});

  constexpr uint32_t kDraws = kRandom | kTypeBound;
  ops.Add({.name = "Bernoulli", .since = 15, .infer = RandomLike, .traits = kDraws});
  ops.Add({.name = "Multinomial", .since = 7, .infer = Multinomial, .traits = kDraws});
  AddEach(ops, "RandomNormal RandomUniform", {.inputs = {0}, .infer = Random, .traits = kRandom});
  AddEach(ops, "RandomNormalLike RandomUniformLike",
          {.inputs = {.shape_only = k0}, .infer = RandomLike, .traits = kDraws});
  ops.Add({.name = "EyeLike", .since = 9, .inputs = {.shape_only = k0}, .infer = EyeLike,
           .traits = kOnlyMoves});
  // clang-format on
}

}  // namespace onnxopt
