// Matrix products, and the layers that are made of them: attention and recurrent ones.
#include <algorithm>
#include <limits>

#include "ir/ops/contrib/blocks.h"
#include "ir/ops/defs/family.h"
#include "ir/ops/matmul.h"

namespace onnxopt {
namespace {

Work Dense(double multiply_adds) { return {.flops = 2 * multiply_adds, .dense = true}; }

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

Value* ExpandQLinearMatMul(Expansion& b) {
  const auto is_one = [&](int slot) {
    return b.in().shape(slot) && Product(*b.in().shape(slot)) == 1;
  };
  if (BitWidth(b.dtype()) != 8 || !IsInteger(b.dtype()) || !IsInteger(b.in().dtype(3)) ||
      !IsInteger(b.in().dtype(7)) || !is_one(1) || !is_one(2) || !is_one(6) || !is_one(7)) {
    return nullptr;
  }
  const auto scale = [&](int slot) {
    Value* wide = b.Cast(b.input(slot), DType::kFloat32);
    return is_one(slot) ? blocks::Reshape(b, wide, {}) : wide;
  };
  Value* sums = b.Add("MatMulInteger", {b.input(0), b.input(3), b.input(2), b.input(5)});
  Value* factor = b.Add("Div", {b.Add("Mul", {scale(1), scale(4)}), scale(6)});
  return blocks::Requantize(b, sums, factor, b.input(7));
}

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

Work ProductWork(const Operands& in, double results) {
  return Dense(results * EstimateAxis(in[0], in.node().GetInt("transA", 0) != 0 ? 0 : -1));
}

Value* ExpandGemm(Expansion& b) {
  Value* x = b.input(0);
  Value* a = b.node().GetInt("transA", 0) != 0 ? b.Op("Transpose", x) : x;
  Value* second = b.node().GetInt("transB", 0) != 0 ? b.Op("Transpose", b.input(1)) : b.input(1);
  Value* product = b.Scale(b.Op("MatMul", a, second), b.node().GetFloat("alpha", 1));
  const float beta = b.node().GetFloat("beta", 1);
  return b.in().has(2) && beta != 0 ? b.Op("Add", product, b.Scale(b.input(2), beta)) : product;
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

Work EinsumWork(const Operands& in, double /*results*/) {
  std::vector<int> ranks;
  for (int slot = 0; slot < in.size(); ++slot) ranks.push_back(std::max(in[slot].rank(), 0));
  const absl::StatusOr<Einsum> einsum = ReadEinsum(in.node(), ranks);
  const absl::StatusOr<Shape> sizes = einsum.ok() ? EinsumLabelSizes(*einsum, in) : einsum.status();
  return Dense(sizes.ok() ? EstimateProduct(*sizes) : EstimateElements(in[0]));
}

// With more than two operands there are partial products.
Demand EinsumDemand(const Operands& in, const Fact& /*result*/) {
  const double products = EinsumWork(in, 0).flops / 2;
  return {products * in.size(), in.size() > 2 ? products * kSumBytes : 0};
}

absl::Status Det(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(0, 2, INT_MAX));
  const Shape* input = site.shape(0);
  if (input == nullptr) return site.Set(std::nullopt);
  if (Differ(input->back(), input->end()[-2])) return Invalid(site[0].ToString(), " is not square");
  return site.Set(Shape(input->begin(), input->end() - 2));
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

Work RecurrentWork(const Operands& in, double /*results*/) {
  Work work = Dense(EstimateAxis(in[0], 0) * EstimateAxis(in[0], 1) *
                    (EstimateElements(in[1]) + EstimateElements(in[2])));
  const double steps = EstimateAxis(in[0], in.node().GetInt("layout", 0) != 0 ? 1 : 0);
  work.steps = static_cast<int>(std::clamp(steps, 1.0, 1e9));
  return work;
}

Demand RecurrentDemand(const Operands& in, const Fact& /*result*/) {
  const double gates = EstimateAxis(in[0], 0) * EstimateAxis(in[0], 1) * EstimateAxis(in[1], 1);
  return {RecurrentWork(in, 0).flops / 2 + gates * 32, gates * kSumBytes};
}

Finding DisputeRecurrent(const Operands& in) {
  const auto* names = in.node().Get<std::vector<std::string>>("activations");
  const auto is_plain = [](const std::string& name) {
    return name == "Sigmoid" || name == "Tanh" || name == "Relu";
  };
  return OverElements(names != nullptr && !std::ranges::all_of(*names, is_plain),
                      "the parameters of activations");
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

double CountKeys(const Operands& in) {
  return EstimateAxis(in[1], -2) + (in.has(4) ? EstimateAxis(in[4], -2) : 0);
}

Work AttentionWork(const Operands& in, double results) {
  return Dense((EstimateElements(in[0]) + results) * CountKeys(in));
}

Demand AttentionDemand(const Operands& in, const Fact& result) {
  const double scores = std::max(Extent(in[0]), Extent(result)) * CountKeys(in);
  return {scores * 8, scores * kSumBytes};
}

// ONNX Runtime's kernel for float hides a key with the lowest number, so a row that a boolean mask
// hides whole gives no NaN.
Tensor WithFiniteMask(const Tensor& constant) {
  using Limits = std::numeric_limits<float>;
  if (constant.dtype() != DType::kFloat32 || constant.size() != 1 ||
      LoadDouble(constant.dtype(), constant.data(), 0) != -Limits::infinity()) {
    return constant;
  }
  return Tensor::Of<float>(DType::kFloat32, constant.dims(), {Limits::lowest()});
}

Value* ExpandAttention(Expansion& b) {
  return ExpandByOnnxWith(b, b.dtype() == DType::kFloat32 ? WithFiniteMask : nullptr);
}

Finding DisputeAttention(const Operands& in) {
  const Node& node = in.node();
  const bool hides[] = {node.GetInt("is_causal", 0) != 0, in.has(3), in.has(6)};
  if (std::ranges::count(hides, true) > 1) {
    return OverElements(true, "a query from which two masks together hide every key");
  }
  return OverElements(node.GetFloat("softcap", 0) != 0 || node.output(3) != nullptr,
                      "the order of the cap and the mask, and the scores that are handed out");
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
  return site.Set(site[0].shape);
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

}  // namespace

void AddProductOps(OpRegistry& ops) {
  // clang-format off
  const Cost product = {.work = ProductWork};
  ops.Add({.name = "MatMul", .inputs = {2, kEverySlot}, .infer = MatMul, .traits = kWraps,
           .cost = product});
  ops.Add({.name = "MatMulInteger", .since = 10, .inputs = {2, k0 | k2}, .infer = MatMulInteger,
           .cost = product});
  ops.Add({.name = "QLinearMatMul", .since = 10, .inputs = {8, k0 | k2}, .infer = QLinearMatMul,
           .traits = kTypeBound | kComposite | kHostKernel, .cost = product,
           .expand = ExpandQLinearMatMul, .expands = Expands::kAll});
  ops.Add({.name = "Gemm", .inputs = {2, kEverySlot}, .infer = Gemm, .cost = product,
           .expand = ExpandGemm, .expands = Expands::kWideFloats});
  ops.Add({.name = "Einsum", .since = 12, .inputs = {-1, kEverySlot}, .infer = InferEinsum,
           .cost = {1, EinsumWork, EinsumDemand}, .expand = ExpandEinsum, .expands = Expands::kFloats});
  ops.Add({.name = "Det", .since = 11, .infer = Det, .cost = {.demand = LineByLineDemand}});

  AddEach(ops, "GRU LSTM RNN",
          {.inputs = {3, SlotsOf(0, 1, 2, 3, 5, 6, 7), k4}, .infer = Recurrent,
           .cost = {1, RecurrentWork, RecurrentDemand}, .dispute = DisputeRecurrent});
  ops.Add({.name = "Attention", .since = 23, .inputs = {3, k0 | k1 | k4, SlotsOf(6)},
           .infer = Attention, .cost = {1, AttentionWork, AttentionDemand}, .expand = ExpandAttention,
           .expands = Expands::kWideFloats, .dispute = DisputeAttention});
  ops.Add({.name = "ai.onnx.preview:FlexAttention", .inputs = {3, kEverySlot}, .infer = FlexAttention});
  ops.Add({.name = "LinearAttention", .since = 27, .inputs = {3, k0 | k1 | k2},
           .infer = LinearAttention, .cost = {.demand = LineByLineDemand}});
  ops.Add({.name = "RotaryEmbedding", .since = 23, .inputs = {3, k0 | k1 | k2, k3},
           .infer = RotaryEmbedding, .expand = ExpandByOnnx, .expands = Expands::kWideFloats});
  // clang-format on
}

}  // namespace onnxopt
