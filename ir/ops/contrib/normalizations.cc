// Normalisations, with the sums and the embeddings before them.
#include <climits>
#include <numeric>

#include "ir/ops/contrib/contrib.h"
#include "onnxopt/axes.h"
#include "onnxopt/elements.h"

namespace onnxopt::contrib {
namespace {

constexpr float kBertEpsilon = 1e-12F;
constexpr int64_t kMostUnknownAxes = 64;  // That are named of a tensor whose rank is unknown.

struct Norm {
  DType dtype;  // Of the input.
  bool centers = true;
  std::vector<int64_t> axes = {-1};
};

// Spelled out in float or double, without the scale.
struct Standardized {
  Value* result = nullptr;
  Value* mean = nullptr;
  Value* inverse_deviation = nullptr;
};

float EpsilonOf(const Expansion& b) {
  return std::get<float>(AttributeOrDefault(b.node(), "epsilon"));
}

Standardized SpellOut(Expansion& b, Value* x, const Norm& norm) {
  const DType wide = IsHalf(norm.dtype) ? DType::kFloat32 : norm.dtype;
  if (wide != norm.dtype) x = b.Cast(x, wide);
  Value* mean = b.AlongAxes("ReduceMean", x, norm.axes);
  if (norm.centers) x = b.Op("Sub", x, mean);
  Value* variance = b.AlongAxes("ReduceMean", b.Op("Mul", x, x), norm.axes);
  Value* deviation = b.Op("Sqrt", b.Op("Add", variance, b.Scalar(wide, EpsilonOf(b))));
  return {b.Op("Div", x, deviation), mean, b.Op("Reciprocal", deviation)};
}

// By ONNX's operator where the opset has it. The result has the type of `scale`.
Value* Normalized(Expansion& b, Value* x, const Norm& norm, Value* scale, Value* bias,
                  DType scale_type) {
  if (b.opset() >= (norm.centers ? 17 : 23) && scale_type == norm.dtype) {
    return b.Add(norm.centers ? "LayerNormalization" : "RMSNormalization", {x, scale, bias},
                 {{"axis", norm.axes[0]}, {"epsilon", EpsilonOf(b)}});
  }
  Value* y = SpellOut(b, x, norm).result;
  if (IsHalf(norm.dtype) ? scale_type != DType::kFloat32 : scale_type != norm.dtype) {
    y = b.Cast(y, scale_type);
  }
  return Plus(b, b.Op("Mul", y, scale), bias);
}

// Statistics have nodes of their own, so that the normalisation fuses where nothing reads them.
void SetStatistic(Expansion& b, int slot, Value* x, const Norm& norm,
                  Value* Standardized::* which) {
  if (b.node().output(slot) == nullptr) return;
  Value* statistic = SpellOut(b, x, norm).*which;
  const DType dtype = b.result(slot).dtype;
  const bool is_double = norm.dtype == DType::kFloat64;
  b.SetResult(slot, is_double == (dtype == DType::kFloat64) ? statistic : b.Cast(statistic, dtype));
}

absl::Status InferSimplified(Site& site) {
  std::optional<Shape> statistics = site[0].shape;
  if (statistics) {
    ASSIGN_OR_RETURN(const int axis, ReadAxis(site.node(), std::ssize(*statistics), -1));
    std::fill(statistics->begin() + axis, statistics->end(), 1);
  }
  RETURN_IF_ERROR(site.Set(1, site.TypeAttribute("stash_type", DType::kFloat32), statistics));
  return site.Set(0, site.dtype(1), site[0].shape);
}

Value* ExpandSimplified(Expansion& b) {
  NeedOpset(b, b.rank() < 0 ? 11 : 7);
  int64_t axis = b.node().GetInt("axis", -1);
  if (b.rank() < 0 && (axis >= 0 || axis < -kMostUnknownAxes))
    return Refuse(b, "an input of unknown rank");
  // Counting from the end needs opset 11.
  if (axis < 0 && b.opset() < 11) axis += b.rank();
  Norm norm = {b.dtype(), false, std::vector<int64_t>((axis < 0 ? 0 : b.rank()) - axis)};
  std::iota(norm.axes.begin(), norm.axes.end(), axis);
  SetStatistic(b, 1, b.input(0), norm, &Standardized::inverse_deviation);
  return Normalized(b, b.input(0), norm, b.input(1), nullptr, b.in().dtype(1));
}

absl::Status InferSkip(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(0, 1, INT_MAX));
  for (int slot = 2; slot < site.size(); ++slot) {
    RETURN_IF_ERROR(site.CheckShape(slot, {site.dim(0, -1)}));
  }
  std::optional<Shape> statistics = site[0].shape;
  if (statistics) {
    RETURN_IF_ERROR(site.CheckBroadcastsTo(1, *statistics));
    statistics->back() = 1;
  }
  for (const int slot : {1, 2}) RETURN_IF_ERROR(site.Set(slot, DType::kFloat32, statistics));
  RETURN_IF_ERROR(site.Set(3, site.dtype(0), site[0].shape));
  return site.Set(site[0].shape);
}

// The bias comes first, so that it joins the product before it.
Value* ExpandSkip(Expansion& b) {
  NeedOpset(b, 11);
  const Norm norm = {b.dtype(), b.node().op == "SkipLayerNormalization"};
  Value* sum = b.Op("Add", Plus(b, b.input(0), b.input(norm.centers ? 4 : 3)), b.input(1));
  SetStatistic(b, 1, sum, norm, &Standardized::mean);
  SetStatistic(b, 2, sum, norm, &Standardized::inverse_deviation);
  b.SetResult(3, sum);
  return Normalized(b, sum, norm, b.input(2), norm.centers ? b.input(3) : nullptr, b.dtype());
}

enum EmbeddingSlot : uint8_t {
  kWordIds,
  kSegmentIds,
  kWords,
  kPlaces,
  kSegments,
  kGamma,
  kBeta,
  kWordMask,
  kPlaceIds,
};

// QEmbedLayerNormalization goes on with a scale, and then a zero point, for each of the five
// tables.
constexpr int kToScale = 6;
constexpr int kToZeroPoint = 11;
bool HasLevels(const Node& node) { return node.op == "QEmbedLayerNormalization"; }

absl::Status InferEmbedding(Site& site) {
  const bool quantized = HasLevels(site.node());
  for (const int slot : {kWords, kPlaces, kSegments, kGamma, kBeta}) {
    if (slot == kSegments && !site.has(kSegmentIds)) continue;
    if (!site.has(slot) ||
        (quantized && !(site.has(slot + kToScale) && site.has(slot + kToZeroPoint)))) {
      return Invalid("input ", slot, quantized ? ", its scale or its zero point" : "",
                     " is missing");
    }
    RETURN_IF_ERROR(site.CheckRank(slot, slot < kGamma ? 2 : 1));
    if (Differ(site.dim(slot, -1), site.dim(kWords, 1)))
      return Invalid("its tables differ in width");
  }
  const Shape tokens = {site.dim(kWordIds, 0), site.dim(kWordIds, 1)};
  for (const int slot : {kWordIds, kSegmentIds, kWordMask})
    RETURN_IF_ERROR(site.CheckShape(slot, tokens));
  const Shape shape = {tokens[0], tokens[1], site.dim(kWords, 1)};
  const DType dtype = quantized ? DType::kFloat32 : site.dtype(kWords);
  RETURN_IF_ERROR(site.Set(1, DType::kInt32, Shape{tokens[0]}));
  RETURN_IF_ERROR(site.Set(2, dtype, shape));
  return site.Set(0, dtype, shape);
}

Value* ExpandEmbedding(Expansion& b) {
  NeedOpset(b, 11);
  const bool quantized = HasLevels(b.node());
  const auto read = [&](int slot, Value* ids) {
    Value* rows = ids != nullptr ? Gather(b, b.input(slot), ids) : b.input(slot);
    if (!quantized) return rows;
    return b.Add("DequantizeLinear",
                 {rows, b.input(slot + kToScale), b.input(slot + kToZeroPoint)});
  };
  Value* ids = b.input(kWordIds);
  Value* places =
      !quantized && b.in().has(kPlaceIds) ? b.input(kPlaceIds) : Iota(b, Length(b, ids, 1));
  Value* sum = b.Add("Add", {read(kWords, ids), read(kPlaces, places)});
  if (Value* segments = b.input(kSegmentIds)) sum = b.Op("Add", sum, read(kSegments, segments));
  b.SetResult(2, sum);

  // The number of ones in each row of the mask.
  if (Value* mask = b.input(kWordMask)) {
    Value* ones = b.Cast(b.Op("Equal", mask, b.Scalar(DType::kInt32, 1)), DType::kInt32);
    Value* counts = b.AlongAxes("ReduceSum", ones, {1});
    counts->producer()->SetAttribute({"keepdims", int64_t{0}});
    b.SetResult(1, counts);
  } else {
    b.SetResult(1, b.Add("Expand", {b.Scalar(DType::kInt32, 0), Sizes(b, {Length(b, ids, 0)})}));
  }
  const DType dtype = quantized ? DType::kFloat32 : b.in().dtype(kWords);
  Value* gamma = read(kGamma, nullptr);
  return Normalized(b, sum, {dtype}, gamma, read(kBeta, nullptr), dtype);
}

int ChannelAxis(const Node& node) { return node.GetInt("channels_last", 1) != 0 ? 3 : 1; }

absl::Status InferGroupNorm(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(0, 4));
  const Dim channels = site.dim(0, ChannelAxis(site.node()));
  const int64_t groups = site.node().GetInt("groups", 0);
  if (groups < 1 || groups > 1 << 20 || Differ(FloorMod(channels, groups), 0)) {
    return Invalid("groups=", groups, " does not divide the channels of ", site[0].ToString());
  }
  for (const int slot : {1, 2, 4}) RETURN_IF_ERROR(site.CheckShape(slot, {channels}));
  RETURN_IF_ERROR(site.Set(1, site.dtype(0), site[0].shape));
  return site.Set(site[0].shape);
}

Value* ExpandGroupNorm(Expansion& b) {
  const int64_t activation = b.node().GetInt("activation", 0);
  if (activation != 0 && activation != 1) return Refuse(b, "activation=", activation);
  const bool last = ChannelAxis(b.node()) == 3;
  const auto by_channel = [&](int slot) {
    Value* vector =
        b.in().dtype(slot) == b.dtype() ? b.input(slot) : b.Cast(b.input(slot), b.dtype());
    return last ? vector : Unsqueeze(b, vector, {1, 2});
  };
  Value* x = b.input(0);
  if (Value* skip = b.input(3)) {
    const int rank = b.in()[3].rank();
    if (rank != 2 && rank != 4) return Refuse(b, "a skip of ", b.in()[3].ToString());
    if (rank == 2) skip = last ? Unsqueeze(b, skip, {1, 2}) : Unsqueeze(b, skip, {2, 3});
    x = b.Op("Add", x, skip);
    if (b.in().has(4)) x = b.Op("Add", x, by_channel(4));
    b.SetResult(1, x);
  }
  if (last) x = ChannelsFirst(b, x, 4);
  const int64_t groups = b.node().GetInt("groups", 1);
  Value* y = b.Add("InstanceNormalization",
                   {Reshape(b, x, {0, groups, -1}), b.Constant(b.dtype(), {groups}, {1.0}),
                    b.Constant(b.dtype(), {groups}, {0.0})},
                   {{"epsilon", EpsilonOf(b)}});
  y = b.Op("Reshape", y, b.Op("Shape", x));
  y = b.Add("Mul", {last ? ChannelsLast(b, y, 4) : y, by_channel(1)});
  y = b.Op("Add", y, by_channel(2));
  return activation == 1 ? b.Op("Mul", y, b.Op("Sigmoid", y)) : y;
}

}  // namespace

void AddNormalizationOps(OpRegistry& ops) {
  // clang-format off
  Define(ops, {.name = "SimplifiedLayerNormalization", .inputs = {.required = 2, .most = 2},
               .attributes = {Integer("axis", -1), {"epsilon", 1e-5F}, Integer("stash_type", 1)},
               .infer = InferSimplified, .cost = {8}, .expand = ExpandSimplified});
  for (const auto& [name, most] : {std::pair("com.microsoft:SkipLayerNormalization", 5),
                                   {"com.microsoft:SkipSimplifiedLayerNormalization", 4}}) {
    Define(ops, {.name = name, .inputs = {.required = 3, .same_type = kEverySlot, .most = most},
                 .attributes = {{"epsilon", kBertEpsilon}}, .infer = InferSkip, .cost = {8},
                 .expand = ExpandSkip});
  }

  const Cost lookup = {.work = [](const Operands& /*in*/, double results) { return Work{8 * results}; }};
  constexpr Slots kIds = SlotsOf(kWordIds, kSegmentIds, kWordMask);
  Define(ops, {.name = "com.microsoft:EmbedLayerNormalization",
               .inputs = {.same_type = SlotsOf(kWords, kPlaces, kSegments, kGamma, kBeta),
                          .integers = kIds | SlotsOf(kPlaceIds), .most = 9},
               .attributes = {{"epsilon", kBertEpsilon}, Integer("mask_index_type", 1)},
               .infer = InferEmbedding, .cost = lookup, .expand = ExpandEmbedding});
  Define(ops, {.name = "com.microsoft:QEmbedLayerNormalization", .inputs = {.integers = kIds, .most = 18},
               .attributes = {{"epsilon", kBertEpsilon}}, .infer = InferEmbedding, .cost = lookup,
               .expand = ExpandEmbedding});

  for (const auto& [name, inputs] : {std::pair("com.microsoft:GroupNorm", OpInputs{.required = 3, .most = 3}),
                                     {"com.microsoft:SkipGroupNorm", {.required = 4, .same_type = SlotsOf(0, 3, 4), .most = 5}}}) {
    Define(ops, {.name = name, .inputs = inputs,
                 .attributes = {Required("groups"), Required("activation"), {"epsilon", 1e-5F},
                                Integer("channels_last", 1)},
                 .infer = InferGroupNorm, .cost = {8}, .expand = ExpandGroupNorm});
  }
  // clang-format on
}

}  // namespace onnxopt::contrib
