// Normalisations and losses.
#include <algorithm>

#include "ir/ops/defs/family.h"

namespace onnxopt {
namespace {

absl::Status PerChannelNormalization(Site& site) {
  const Node& node = site.node();
  RETURN_IF_ERROR(site.CheckRank(0, node.op == "BatchNormalization" ? 1 : 2, INT_MAX));
  const Shape* input = site.shape(0);
  Shape parameters = {input != nullptr && input->size() == 1 ? 1 : site.dim(0, 1)};
  if (input != nullptr && node.GetInt("spatial", 1) == 0) {
    parameters.assign(input->begin() + 1, input->end());
  }
  if (node.op == "GroupNormalization") {
    const int64_t groups = node.GetInt("num_groups", 0);
    if (groups < 1 || Differ(FloorMod(parameters[0], groups), 0)) {
      return Invalid("num_groups=", groups, " does not divide the channels of ",
                     site[0].ToString());
    }
    if (site.opset() < 21) parameters = {groups};
  }
  for (int slot = 1; slot < site.size(); ++slot) RETURN_IF_ERROR(site.CheckShape(slot, parameters));
  for (int slot = 1; slot < site.num_outputs(); ++slot) {
    RETURN_IF_ERROR(site.Set(slot, site.dtype(3), site[3].shape));
  }
  return site.Set(site[0].shape);
}

absl::Status LayerNormalization(Site& site) {
  std::optional<Shape> statistics = site[0].shape;
  if (statistics) {
    ASSIGN_OR_RETURN(const int axis, ReadAxis(site.node(), std::ssize(*statistics), -1));
    RETURN_IF_ERROR(site.CheckBroadcastsTo(1, *statistics));
    RETURN_IF_ERROR(site.CheckBroadcastsTo(2, *statistics));
    std::fill(statistics->begin() + axis, statistics->end(), 1);
  }
  for (int slot = 1; slot < site.num_outputs(); ++slot) {
    RETURN_IF_ERROR(site.Set(slot, site.TypeAttribute("stash_type", DType::kFloat32), statistics));
  }
  const bool like_scale =
      site.node().op == "RMSNormalization" || site.dtype(0) == DType::kUndefined;
  return site.Set(0, site.dtype(like_scale ? 1 : 0), site[0].shape);
}

absl::Status LpNormalization(Site& site) {
  if (site.shape(0))
    RETURN_IF_ERROR(ReadAxis(site.node(), std::ssize(*site.shape(0)), -1).status());
  return site.Set(site[0].shape);
}

absl::Status Lrn(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(0, 2, INT_MAX));
  if (site.node().GetInt("size", 0) < 1) return Invalid("attribute 'size' must be positive");
  return site.Set(site[0].shape);
}

absl::Status Loss(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(0, 2, INT_MAX));
  if (site.shape(0) != nullptr) {
    Shape labels = *site.shape(0);
    labels.erase(labels.begin() + 1);
    RETURN_IF_ERROR(site.CheckShape(1, labels));
  }
  RETURN_IF_ERROR(site.CheckShape(2, {site.dim(0, 1)}));
  RETURN_IF_ERROR(site.Set(1, site.dtype(0), site[0].shape));
  return site.Set(site.node().GetString("reduction", "mean") == "none" ? site[1].shape : Shape());
}

Demand LrnDemand(const Operands& in, const Fact& result) {
  return {Extent(result) * std::max(1.0, static_cast<double>(in.node().GetInt("size", 1)))};
}

Value* Epsilon(Expansion& b) { return b.Number(b.node().GetFloat("epsilon", 1e-5F)); }

Value* DivideByDeviation(Expansion& b, Value* centred, Value* variance, Value* epsilon) {
  return b.Op("Div", centred, b.Op("Sqrt", b.Op("Add", variance, epsilon)));
}

// The mean square of `value` / unit. Large rows are scaled down, or their squares could overflow.
struct MeanSquare {
  MeanSquare(Expansion& b, Value* value, const std::vector<int64_t>& axes) {
    Value* size = b.Op("Add", b.AlongAxes("ReduceMean", b.Op("Abs", value), axes), 1.0);
    Value* most = b.Number(b.dtype() == DType::kFloat32 ? 0x1p100 : 0x1p1000);
    unit = b.opset() >= 9 ? b.Where(b.Op("Less", size, most), size, most) : b.Op("Min", size, most);
    scaled = b.Op("Div", value, unit);
    square = b.AlongAxes("ReduceMean", b.Op("Mul", scaled, scaled), axes);
  }

  Value* unit;
  Value* scaled;
  Value* square;
};

Value* DivideByRoot(Expansion& b, Value* value, const std::vector<int64_t>& axes) {
  const auto [unit, scaled, square] = MeanSquare(b, value, axes);
  return DivideByDeviation(b, scaled, square, b.Op("Div", b.Op("Div", Epsilon(b), unit), unit));
}

// The mean of squares less the squared mean would cancel badly. The second centring takes away
// what the first mean rounded by, which a constant row would otherwise be scaled up from.
Value* Centre(Expansion& b, Value* value, const std::vector<int64_t>& axes) {
  const auto centre = [&](Value* x) { return b.Op("Sub", x, b.AlongAxes("ReduceMean", x, axes)); };
  return centre(centre(value));
}

Value* Standardize(Expansion& b, Value* value, const std::vector<int64_t>& axes) {
  return DivideByRoot(b, Centre(b, value, axes), axes);
}

// As it was before ONNX defined it, with two flags in place of the axes.
Value* ExpandOldMeanVariance(Expansion& b) {
  if (b.node().opset() >= 9 || b.rank() != 4) return nullptr;
  std::vector<int64_t> axes = AxesBetween(0, 4);
  if (b.node().GetInt("across_channels", 0) == 0) std::erase(axes, 1);
  Value* centred = Centre(b, b.input(0), axes);
  if (b.node().GetInt("normalize_variance", 1) == 0) return centred;
  const auto [unit, scaled, square] = MeanSquare(b, centred, axes);
  return b.Op("Div", scaled,
              b.Add("Add", {b.Op("Sqrt", square), b.Op("Div", b.Number(1e-9), unit)}));
}

Value* ByChannel(Expansion& b, int slot) {
  if (b.rank() == 2) return b.input(slot);
  return b.AlongAxes("Unsqueeze", b.input(slot), AxesBetween(1, b.rank() - 1));
}

Value* ScaleChannels(Expansion& b, Value* value) {
  Value* scaled = b.Op("Mul", value, ByChannel(b, 1));
  return b.Op("Add", scaled, ByChannel(b, 2));
}

Value* ExpandLayerNorm(Expansion& b) {
  constexpr int64_t kMaxUnknownAxes = 64;  // That it names of a tensor whose rank is unknown.
  Value* x = b.input(0);
  const int64_t given = b.node().GetInt("axis", -1);
  const bool from_end = b.rank() < 0 && given < 0 && given >= -kMaxUnknownAxes;
  const int64_t axis = given < 0 && !from_end ? given + b.rank() : given;
  if ((!from_end && (axis < 0 || axis >= b.rank())) || b.in()[1].dtype != b.dtype()) return nullptr;
  const std::vector<int64_t> axes = AxesBetween(axis, from_end ? 0 : b.rank());
  Value* normal =
      b.node().op == "RMSNormalization" ? DivideByRoot(b, x, axes) : Standardize(b, x, axes);
  Value* scaled = b.Op("Mul", normal, b.input(1));
  return b.in().has(2) ? b.Op("Add", scaled, b.input(2)) : scaled;
}

Value* ExpandInstanceNorm(Expansion& b) {
  if (b.rank() < 3 || !b.in().has(1) || !b.in().has(2)) return nullptr;
  return ScaleChannels(b, Standardize(b, b.input(0), AxesBetween(2, b.rank())));
}

Value* ExpandGroupNorm(Expansion& b) {
  Value* x = b.input(0);
  const int64_t groups = b.node().GetInt("num_groups", 0);
  if (b.node().opset() < 21 || b.rank() < 2 || groups < 1 || !b.in().has(1) || !b.in().has(2))
    return nullptr;
  Value* grouped = Standardize(b, b.Op("Reshape", x, b.Ints({0, groups, -1})), {2});
  return ScaleChannels(b, b.Op("Reshape", grouped, b.Op("Shape", x)));
}

Value* ExpandBatchNorm(Expansion& b) {
  if (b.rank() < 2 || b.in().size() != 5 || b.node().GetInt("spatial", 1) == 0) return nullptr;
  if (b.node().GetInt("training_mode", 0) != 0) return nullptr;
  Value* centred = b.Op("Sub", b.input(0), ByChannel(b, 3));
  return ScaleChannels(b, DivideByDeviation(b, centred, ByChannel(b, 4), Epsilon(b)));
}

absl::Status AdaptGroupNorm(Expansion& b, Node& /*copy*/, DType /*dtype*/) {
  return MeaningChanged(b.Crosses(21));
}

absl::Status AdaptBatchNorm(Expansion& b, Node& copy, DType /*dtype*/) {
  return MeaningChanged(b.Crosses(14) && copy.num_outputs() > 1);
}

}  // namespace

void AddNormalizationOps(OpRegistry& ops) {
  // clang-format off
  constexpr Expands kWide = Expands::kWideFloats;
  // Its kernel reads all but the first input along axis 1, so it is not elementwise.
  ops.Add({.name = "BatchNormalization", .inputs = {5, k3 | k4}, .attributes = {{"epsilon", 1e-5F}},
           .infer = PerChannelNormalization, .expand = ExpandBatchNorm, .expands = kWide,
           .expression = "($0 - $3) * ($1 * rsqrt($T($4) + $epsilon)) + $2",
           .layout = LayoutRule::kAny, .adapt = AdaptBatchNorm});
  ops.Add({.name = "GroupNormalization", .since = 18, .inputs = {3, kEverySlot},
           .infer = PerChannelNormalization, .cost = {8}, .expand = ExpandGroupNorm,
           .expands = kWide, .layout = LayoutRule::kAny, .adapt = AdaptGroupNorm});
  ops.Add({.name = "InstanceNormalization", .inputs = {3, kEverySlot},
           .infer = PerChannelNormalization, .cost = {8}, .expand = ExpandInstanceNorm,
           .expands = kWide, .layout = LayoutRule::kAny});
  ops.Add({.name = "LayerNormalization", .since = 17, .inputs = {2, kEverySlot},
           .infer = LayerNormalization, .traits = kPredatesOnnx, .cost = {8},
           .expand = ExpandLayerNorm, .expands = kWide, .layout = LayoutRule::kAny});
  ops.Add({.name = "RMSNormalization", .since = 23, .inputs = {2}, .infer = LayerNormalization,
           .cost = {8}, .expand = ExpandLayerNorm, .expands = kWide, .layout = LayoutRule::kAny});
  ops.Add({.name = "LpNormalization", .infer = LpNormalization});
  ops.Add({.name = "LRN", .infer = Lrn, .cost = {.flops = 32, .demand = LrnDemand}});
  ops.Add({.name = "MeanVarianceNormalization", .since = 9, .infer = SameAs(0),
           .expand = ExpandOldMeanVariance, .expands = kWide});
  AddEach(ops, "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss",
          {.since = 12, .inputs = {2, k0 | k2, k1}, .infer = Loss, .expand = ExpandByOnnx,
           .expands = kWide});
  // clang-format on
}

}  // namespace onnxopt
