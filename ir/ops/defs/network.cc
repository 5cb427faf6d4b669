// Rules for the layers of neural networks.
#include <climits>

#include "ir/ops/matmul.h"
#include "ir/ops/window.h"
#include "ir/shapes/rule.h"
#include "onnxopt/axes.h"

namespace onnxopt {
namespace {

absl::Status Multiply(Site& site, int second, DType dtype) {
  if (site.shape(0) == nullptr || site.shape(second) == nullptr) {
    return site.Set(0, dtype, std::nullopt);
  }
  const absl::Span<const Dim> a = *site.shape(0);
  const absl::Span<const Dim> b = *site.shape(second);
  if (a.empty() || b.empty() || Differ(a.back(), b[b.size() > 1 ? b.size() - 2 : 0])) {
    return Invalid("cannot multiply ", FormatShape(a), " by ", FormatShape(b));
  }
  Shape shape(a.begin(), a.end() - std::min<size_t>(a.size(), 2));
  RETURN_IF_ERROR(BroadcastWith(shape, b.first(b.size() - std::min<size_t>(b.size(), 2))));
  if (a.size() > 1) shape.push_back(a[a.size() - 2]);
  if (b.size() > 1) shape.push_back(b.back());
  return site.Set(0, dtype, std::move(shape));
}

absl::Status MatMul(Site& site) {
  return Multiply(site, 1, std::max(site.dtype(0), site.dtype(1)));
}
absl::Status MatMulInteger(Site& site) { return Multiply(site, 1, DType::kInt32); }
absl::Status QLinearMatMul(Site& site) { return Multiply(site, 3, site.dtype(7)); }

absl::Status Gemm(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(0, 2));
  RETURN_IF_ERROR(site.CheckRank(1, 2));
  const int a = site.node().GetInt("transA", 0) != 0 ? 1 : 0;
  const int b = site.node().GetInt("transB", 0) != 0 ? 1 : 0;
  if (Differ(site.dim(0, 1 - a), site.dim(1, b))) {
    return Invalid("cannot multiply ", site[0].ToString(), " by ", site[1].ToString(),
                   " with transA=", a, " and transB=", b);
  }
  Shape shape = {site.dim(0, a), site.dim(1, 1 - b)};
  RETURN_IF_ERROR(site.CheckBroadcastsTo(2, shape));
  return site.Set(0, std::max(site.dtype(0), site.dtype(1)), std::move(shape));
}

absl::Status InferEinsum(Site& site) {
  std::vector<int> ranks;
  for (int slot = 0; slot < site.size(); ++slot) {
    if (site.shape(slot) == nullptr) return site.Set(std::nullopt);
    ranks.push_back(static_cast<int>(site.shape(slot)->size()));
  }
  ASSIGN_OR_RETURN(const Einsum einsum, ReadEinsum(site.node(), ranks));
  ASSIGN_OR_RETURN(Shape sizes, EinsumLabelSizes(einsum, site));
  sizes.resize(einsum.output_rank);
  return site.Set(std::move(sizes));
}

absl::Status Det(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(0, 2, INT_MAX));
  const Shape* input = site.shape(0);
  if (input == nullptr) return site.Set(std::nullopt);
  if (Differ(input->back(), input->end()[-2])) return Invalid(site[0].ToString(), " is not square");
  return site.Set(Shape(input->begin(), input->end() - 2));
}

absl::Status Convolve(Site& site, int weights, int bias, DType dtype) {
  if (site.shape(weights) == nullptr) return site.Set(0, dtype, std::nullopt);
  Shape unknown;
  while (site.shape(0) == nullptr && unknown.size() < site.shape(weights)->size()) {
    unknown.push_back(Dim::Unknown());
  }
  ASSIGN_OR_RETURN(Shape shape,
                   WindowOutputShape(site.node(), site.shape(0) ? *site.shape(0) : unknown,
                                     *site.shape(weights)));
  RETURN_IF_ERROR(site.CheckShape(bias, {shape[1]}));
  return site.Set(0, dtype, std::move(shape));
}

absl::Status Conv(Site& site) {
  return Convolve(site, 1, 2, std::max(site.dtype(0), site.dtype(1)));
}
absl::Status ConvInteger(Site& site) { return Convolve(site, 1, site.size(), DType::kInt32); }
absl::Status QLinearConv(Site& site) { return Convolve(site, 3, 8, site.dtype(7)); }

absl::Status DeformConv(Site& site) {
  RETURN_IF_ERROR(Convolve(site, 1, 3, site.dtype(0)));
  if (site.output(0) == nullptr || !site.output(0)->shape) return absl::OkStatus();
  const int64_t groups = site.node().GetInt("offset_group", 1);
  if (groups < 1 || Differ(FloorMod(site.dim(0, 1), groups), 0)) {
    return Invalid("offset_group=", groups, " does not divide the channels");
  }
  Shape shape = *site.output(0)->shape;
  shape[1] = Product(absl::MakeSpan(*site.shape(1)).subspan(2)) * groups;
  RETURN_IF_ERROR(site.CheckShape(4, shape));
  shape[1] = shape[1] * (std::ssize(shape) - 2);
  return site.CheckShape(2, shape);
}

absl::Status Pool(Site& site) {
  std::optional<Shape> shape;
  if (site.shape(0) != nullptr) {
    ASSIGN_OR_RETURN(shape, WindowOutputShape(site.node(), *site.shape(0)));
  }
  if (site.output(1) != nullptr) RETURN_IF_ERROR(site.Set(1, DType::kInt64, shape));
  return site.Set(std::move(shape));
}

absl::Status MaxUnpool(Site& site) {
  const absl::Span<const int64_t> kernel = site.node().GetInts("kernel_shape");
  const absl::Span<const int64_t> strides = site.node().GetInts("strides");
  const absl::Span<const int64_t> pads = site.node().GetInts("pads");
  const int rank = static_cast<int>(kernel.size());
  if (rank == 0 || (!strides.empty() && std::ssize(strides) != rank) ||
      (!pads.empty() && pads.size() != 2 * kernel.size())) {
    return Invalid("kernel_shape, strides and pads do not agree in length");
  }
  RETURN_IF_ERROR(site.CheckRank(0, rank + 2));
  if (site.shape(0) != nullptr) RETURN_IF_ERROR(site.CheckShape(1, *site.shape(0)));
  RETURN_IF_ERROR(site.CheckShape(2, {rank + 2}));
  if (site.has(2)) return site.Set(site.Ints(2).values);
  Shape shape = {site.dim(0, 0), site.dim(0, 1)};
  for (int i = 0; i < rank; ++i) {
    const Dim full = (site.dim(0, i + 2) - 1) * (strides.empty() ? 1 : strides[i]) + kernel[i];
    shape.push_back(pads.empty() ? full : full - pads[i] - pads[i + rank]);
  }
  return site.Set(std::move(shape));
}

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
  return InferSame(site);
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
  return InferSame(site);
}

absl::Status Lrn(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(0, 2, INT_MAX));
  if (site.node().GetInt("size", 0) < 1) return Invalid("attribute 'size' must be positive");
  return InferSame(site);
}

absl::Status Recurrent(Site& site) {
  const Node& node = site.node();
  for (int slot = 0; slot < 3; ++slot) RETURN_IF_ERROR(site.CheckRank(slot, 3));
  const bool batch_first = node.GetInt("layout", 0) != 0;
  const Dim steps = site.dim(0, batch_first ? 1 : 0);
  const Dim batch = site.dim(0, batch_first ? 0 : 1);
  const Dim directions = node.GetString("direction", "forward") == "bidirectional" ? 2 : 1;
  const int64_t* stated = node.Get<int64_t>("hidden_size");
  const Dim hidden = stated != nullptr ? *stated : site.dim(2, 2);
  const Dim gates = hidden * (node.op == "LSTM" ? 4 : (node.op == "GRU" ? 3 : 1));
  const Shape state =
      batch_first ? Shape{batch, directions, hidden} : Shape{directions, batch, hidden};
  RETURN_IF_ERROR(site.CheckShape(1, {directions, gates, site.dim(0, 2)}));
  RETURN_IF_ERROR(site.CheckShape(2, {directions, gates, hidden}));
  RETURN_IF_ERROR(site.CheckShape(3, {directions, gates * 2}));
  RETURN_IF_ERROR(site.CheckShape(4, {batch}));
  RETURN_IF_ERROR(site.CheckShape(7, {directions, hidden * 3}));
  const DType dtype = std::max(site.dtype(0), site.dtype(1));
  for (int i = 1; i < 3; ++i) {
    RETURN_IF_ERROR(site.CheckShape(4 + i, state));
    RETURN_IF_ERROR(site.Set(i, dtype, state));
  }
  return site.Set(0, dtype,
                  batch_first ? Shape{batch, steps, directions, hidden}
                              : Shape{steps, directions, batch, hidden});
}

absl::Status Attention(Site& site) {
  std::optional<Shape> shapes[4];
  if (site.shape(0) != nullptr && site.shape(1) != nullptr && site.shape(2) != nullptr) {
    ASSIGN_OR_RETURN(const AttentionSizes<Dim> s, ReadSymbolicAttention(site));
    const Dim keys = s.past_length + s.kv_length;
    shapes[0] = s.packed ? Shape{s.batch, s.query_length, s.query_heads * s.value_size}
                         : Shape{s.batch, s.query_heads, s.query_length, s.value_size};
    shapes[1] = Shape{s.batch, s.kv_heads, keys, s.head_size};
    shapes[2] = Shape{s.batch, s.kv_heads, keys, s.value_size};
    shapes[3] = Shape{s.batch, s.query_heads, s.query_length, keys};
  }
  for (int slot = 0; slot < 4; ++slot) {
    RETURN_IF_ERROR(site.Set(slot, site.dtype(slot == 2 ? 2 : 0), std::move(shapes[slot])));
  }
  return absl::OkStatus();
}

absl::Status FlexAttention(Site& site) {
  for (int slot = 0; slot < 3; ++slot) RETURN_IF_ERROR(site.CheckRank(slot, 4));
  return site.Set(Shape{site.dim(0, 0), site.dim(0, 1), site.dim(0, 2), site.dim(2, 3)});
}

absl::Status RotaryEmbedding(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(0, 3, 4));
  RETURN_IF_ERROR(site.CheckRank(1, site.has(3) ? 2 : 3));
  RETURN_IF_ERROR(site.CheckRank(3, 2));
  if (site.shape(1) != nullptr) RETURN_IF_ERROR(site.CheckShape(2, *site.shape(1)));
  return InferSame(site);
}

absl::Status LinearAttention(Site& site) {
  for (int slot = 0; slot < 3; ++slot) RETURN_IF_ERROR(site.CheckRank(slot, 3));
  const int64_t query_heads = site.node().GetInt("q_num_heads", 0);
  const int64_t kv_heads = site.node().GetInt("kv_num_heads", 0);
  if (query_heads < 1 || kv_heads < 1) return Invalid("the numbers of heads must be positive");
  const Dim value_size = FloorDiv(site.dim(2, 2), kv_heads);
  const Shape state = {site.dim(0, 0), kv_heads, FloorDiv(site.dim(1, 2), kv_heads), value_size};
  RETURN_IF_ERROR(site.CheckShape(3, state));
  RETURN_IF_ERROR(site.Set(1, site.dtype(site.has(3) ? 3 : 0), state));
  return site.Set(Shape{site.dim(0, 0), site.dim(0, 1), value_size * query_heads});
}

absl::Status CausalConvWithState(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(0, 3));
  RETURN_IF_ERROR(site.CheckRank(1, 3));
  const Shape state = {site.dim(0, 0), site.dim(0, 1), site.dim(1, 2) - 1};
  RETURN_IF_ERROR(site.CheckShape(3, state));
  RETURN_IF_ERROR(site.Set(1, site.dtype(0), state));
  return InferSame(site);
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

constexpr Slots kStates = SlotsOf(0, 1, 2, 3, 5, 6, 7);
constexpr Rule kNetworkRules[] = {
    {"Attention", Attention, 3, SlotsOf(0, 1, 4), SlotsOf(6)},
    {"AveragePool", Pool},
    {"BatchNormalization", PerChannelNormalization, 5, SlotsOf(3, 4)},
    {"CausalConvWithState", CausalConvWithState, 2, kEverySlot},
    {"Conv", Conv, 2, kEverySlot},
    {"ConvInteger", ConvInteger, 2, SlotsOf(0, 2)},
    {"ConvTranspose", Conv, 2, kEverySlot},
    {"DeformConv", DeformConv, 3, kEverySlot},
    {"Det", Det},
    {"Einsum", InferEinsum, -1, kEverySlot},
    {"GRU", Recurrent, 3, kStates, SlotsOf(4)},
    {"Gemm", Gemm, 2, kEverySlot},
    {"GlobalAveragePool", Pool},
    {"GlobalLpPool", Pool},
    {"GlobalMaxPool", Pool},
    {"GroupNormalization", PerChannelNormalization, 3, kEverySlot},
    {"InstanceNormalization", PerChannelNormalization, 3, kEverySlot},
    {"LRN", Lrn},
    {"LSTM", Recurrent, 3, kStates, SlotsOf(4)},
    {"LayerNormalization", LayerNormalization, 2, kEverySlot},
    {"LinearAttention", LinearAttention, 3, SlotsOf(0, 1, 2)},
    {"LpNormalization", LpNormalization},
    {"LpPool", Pool},
    {"MatMul", MatMul, 2, kEverySlot},
    {"MatMulInteger", MatMulInteger, 2, SlotsOf(0, 2)},
    {"MaxPool", Pool},
    {"MaxUnpool", MaxUnpool, 2, 0, SlotsOf(1, 2)},
    {"MeanVarianceNormalization", InferSame},
    {"NegativeLogLikelihoodLoss", Loss, 2, SlotsOf(0, 2), SlotsOf(1)},
    {"QLinearConv", QLinearConv, 8, SlotsOf(0, 2), SlotsOf(8)},
    {"QLinearMatMul", QLinearMatMul, 8, SlotsOf(0, 2)},
    {"RMSNormalization", LayerNormalization, 2},
    {"RNN", Recurrent, 3, kStates, SlotsOf(4)},
    {"RotaryEmbedding", RotaryEmbedding, 3, SlotsOf(0, 1, 2), SlotsOf(3)},
    {"SoftmaxCrossEntropyLoss", Loss, 2, SlotsOf(0, 2), SlotsOf(1)},
};
constexpr Rule kPreviewRules[] = {{"FlexAttention", FlexAttention, 3, kEverySlot}};

}  // namespace

absl::Span<const Rule> NetworkRules() { return kNetworkRules; }
absl::Span<const Rule> PreviewRules() { return kPreviewRules; }

}  // namespace onnxopt
