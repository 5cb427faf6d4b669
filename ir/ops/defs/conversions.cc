// Operators that cast or quantise elements, and those that draw them at random.
#include <algorithm>

#include "ir/ops/contrib/blocks.h"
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

// The scale or the zero point in `slot` as a float, shaped so that it broadcasts to the data.
Value* BroadcastParameter(Expansion& b, int slot) {
  const std::optional<Dims> dims = b.in()[slot].dims();
  Value* parameter = b.input(slot);
  if (b.in().dtype(slot) != DType::kFloat32) parameter = b.Cast(parameter, DType::kFloat32);
  if (dims && dims->empty()) return parameter;
  if (dims && ElementCount(*dims) == 1) return blocks::Reshape(b, parameter, {});
  const absl::StatusOr<int> axis = ReadAxis(b.node(), b.rank(), 1);
  if (b.in()[slot].rank() != 1 || b.node().GetInt("block_size", 0) != 0 || !axis.ok()) {
    blocks::Refuse(b, "a scale by block, or along an unknown axis");
    return parameter;
  }
  Dims along(b.rank() - *axis, 1);
  along[0] = -1;
  return along.size() == 1 ? parameter : blocks::Reshape(b, parameter, along);
}

bool HasZeroPoint(const Operands& in) {
  const std::optional<std::vector<double>> zeros = in.Reals(2);
  return in.has(2) && !(zeros && std::ranges::count(*zeros, 0) == std::ssize(*zeros));
}

// Only of float: ONNX Runtime truncates float16, which the specification rounds.
Value* ExpandQuantize(Expansion& b) {
  blocks::NeedOpset(b, 11);
  const DType levels = b.result(0).dtype;
  const int bits = BitWidth(levels);
  if (!IsInteger(levels) || (bits != 8 && bits != 16) || b.dtype() != DType::kFloat32 ||
      b.node().GetInt("precision", 0) != 0) {
    return nullptr;
  }
  Value* x = b.Op("Round", b.Op("Div", b.input(0), BroadcastParameter(b, 1)));
  if (HasZeroPoint(b.in())) x = b.Op("Add", x, BroadcastParameter(b, 2));
  const int least = levels == DType::kInt8 || levels == DType::kInt16 ? -(1 << (bits - 1)) : 0;
  x = b.Add("Clip", {x, b.Scalar(DType::kFloat32, least),
                     b.Scalar(DType::kFloat32, least + (1 << bits) - 1)});
  return b.Cast(x, levels);
}

Value* ExpandDequantize(Expansion& b) {
  // A float holds the difference of two levels of up to 16 bits.
  const int bits = BitWidth(b.dtype());
  if (!IsInteger(b.dtype()) || bits < 8 || (bits > 16 && HasZeroPoint(b.in()))) return nullptr;
  Value* x = b.Cast(b.input(0), DType::kFloat32);
  if (HasZeroPoint(b.in())) x = b.Op("Sub", x, BroadcastParameter(b, 2));
  x = b.Op("Mul", x, BroadcastParameter(b, 1));
  return b.result(0).dtype == DType::kFloat32 ? x : b.Cast(x, b.result(0).dtype);
}

// The range of levels includes zero, and a runtime may refuse the extremes of an empty tensor. A
// Pad would be one node, but ONNX Runtime's on CUDA is many times slower than its Concat.
Value* WithZero(Expansion& b) {
  Value* flat = blocks::Reshape(b, b.input(0), {-1});
  return b.Add("Concat", {flat, b.Constant(b.dtype(), {1}, {0.0})}, {{"axis", int64_t{0}}});
}

// Each node costs a launch, so a QuantizeLinear also divides, rounds and clips the zero point.
Value* ExpandDynamicQuantize(Expansion& b) {
  Value* x = b.input(0);
  Value* with_zero = WithZero(b);
  const auto extreme = [&](const char* op) {
    return b.Add(op, {with_zero}, {{"keepdims", int64_t{0}}});
  };
  Value* least = extreme("ReduceMin");
  Value* range = b.Op("Sub", extreme("ReduceMax"), least);
  // A tensor of zeros has no range, and gets the scale 1.
  Value* is_wide = b.Op("Greater", range, 0.0);
  Value* step = b.Op("Div", range, 255.0);
  Value* scale = b.Where(is_wide, step, b.Number(1));
  Value* below = b.Op("Neg", least);
  Value* zero = b.Add("QuantizeLinear", {below, scale, b.Scalar(DType::kUint8, 0)});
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
           .traits = kTypeBound, .expand = ExpandQuantize, .expands = Expands::kAll});
  ops.Add({.name = "DequantizeLinear", .since = 10, .inputs = {2, k0 | k2}, .infer = Dequantize,
           .traits = kTypeBound, .expand = ExpandDequantize, .expands = Expands::kAll});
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
