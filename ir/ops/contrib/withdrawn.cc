// The experimental operators that ONNX withdrew in its release 1.5, and that ONNX Runtime still
// runs.
#include "ir/ops/contrib/contrib.h"

namespace onnxopt::contrib {
namespace {

Value* ExpandAffine(Expansion& b) {
  return b.Add("Add", {b.Op("Mul", b.input(0), b.Parameter("alpha")), b.Parameter("beta")});
}

// alpha * f(beta * x)
Value* ExpandScaledCurve(Expansion& b) {
  const char* curve = b.node().op == "ScaledTanh" ? "Tanh" : "Softplus";
  return b.Add("Mul",
               {b.Op(curve, b.Op("Mul", b.input(0), b.Parameter("beta"))), b.Parameter("alpha")});
}

absl::Status InferImageScaler(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(0, 4));
  const auto* bias = site.node().Get<std::vector<float>>("bias");
  if (bias != nullptr && !bias->empty() && Differ(site.dim(0, 1), std::ssize(*bias))) {
    return Invalid("it has ", bias->size(), " biases for the channels of ", site[0].ToString());
  }
  return site.Set(site[0].shape);
}

Value* ExpandImageScaler(Expansion& b) {
  Value* scaled = b.Op("Mul", b.input(0), b.Parameter("scale"));
  const auto* bias = b.node().Get<std::vector<float>>("bias");
  if (bias == nullptr || bias->empty()) return scaled;
  const std::vector<double> values(bias->begin(), bias->end());
  return b.Op("Add", scaled, b.Constant(b.dtype(), {std::ssize(values), 1, 1}, values));
}

// `border` is left, top, right and bottom. `scale`, a height and a width, replaces the last two.
absl::Status InferCrop(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(0, 4));
  const absl::Span<const int64_t> border = site.node().GetInts("border");
  const absl::Span<const int64_t> scale = site.node().GetInts("scale");
  const auto is_size = [](int64_t size) { return size >= 0 && size <= INT32_MAX; };
  if (border.size() != 4 || (!scale.empty() && scale.size() != 2) ||
      !std::ranges::all_of(border, is_size) || !std::ranges::all_of(scale, is_size)) {
    return Invalid("border must hold four sizes, and scale two");
  }
  Shape shape = {site.dim(0, 0), site.dim(0, 1)};
  for (const int i : {0, 1}) {
    const Dim rest = site.dim(0, 2 + i) - border[1 - i];
    shape.push_back(scale.empty() ? rest - border[3 - i] : scale[i]);
    if (Below(rest, shape.back())) return Invalid("the crop leaves ", site[0].ToString());
  }
  return site.Set(std::move(shape));
}

Value* ExpandCrop(Expansion& b) {
  const absl::Span<const int64_t> border = b.node().GetInts("border");
  const absl::Span<const int64_t> scale = b.node().GetInts("scale");
  if (border.size() != 4) return nullptr;
  Value* x = b.input(0);
  for (const int i : {0, 1}) {
    const int64_t begin = border[1 - i];
    const int64_t end = border[3 - i] == 0 ? INT64_MAX : -border[3 - i];
    x = Slice(b, x, 2 + i, begin, scale.size() == 2 ? begin + scale[i] : end);
  }
  return x;
}

Value* ExpandDynamicSlice(Expansion& b) {
  const std::optional<Dims> starts = b.in().Ints(1).constants();
  const std::optional<Dims> ends = b.in().Ints(2).constants();
  const std::optional<Dims> axes = b.in().Ints(3).constants();
  if (b.opset() >= 10 || !starts || !ends || (b.in().has(3) && !axes)) {
    NeedOpset(b, 10);
    return b.Add("Slice", b.inputs());
  }
  const auto list = [](const Dims& dims) { return std::vector(dims.begin(), dims.end()); };
  Value* y = b.Add("Slice", {b.input(0)}, {{"starts", list(*starts)}, {"ends", list(*ends)}});
  if (b.in().has(3)) y->producer()->SetAttribute({"axes", list(*axes)});
  return y;
}

}  // namespace

void AddWithdrawnOps(OpRegistry& ops) {
  // clang-format off
  constexpr OpInputs kOne = {.most = 1};
  Define(ops, {.name = "Affine", .inputs = kOne, .attributes = {{"alpha", 1.0F}, {"beta", 0.0F}},
               .infer = SameAs(0), .expand = ExpandAffine});
  for (const char* name : {"ParametricSoftplus", "ScaledTanh"}) {
    Define(ops, {.name = name, .inputs = kOne, .attributes = {Required("alpha"), Required("beta")},
                 .infer = SameAs(0), .cost = {8}, .expand = ExpandScaledCurve});
  }
  Define(ops, {.name = "Scale", .inputs = kOne, .attributes = {{"scale", 1.0F}}, .infer = SameAs(0),
               .expand = [](Expansion& b) { return b.Op("Mul", b.input(0), b.Parameter("scale")); }});
  Define(ops, {.name = "ImageScaler", .inputs = kOne, .attributes = {{"scale", 1.0F}, Reals("bias")},
               .infer = InferImageScaler, .expand = ExpandImageScaler});
  Define(ops, {.name = "Crop", .inputs = kOne, .attributes = {Integers("border"), Integers("scale")},
               .infer = InferCrop, .cost = {0}, .expand = ExpandCrop});
  constexpr Slots kBounds = SlotsOf(1, 2, 3);
  Define(ops, {.name = "DynamicSlice",
               .inputs = {.required = 3, .integers = kBounds, .host = kBounds, .most = 4},
               .infer = ByExpansion, .cost = {0}, .expand = ExpandDynamicSlice});
  // clang-format on
}

}  // namespace onnxopt::contrib
