// Convolutions and pools.
#include <algorithm>

#include "ir/ops/contrib/blocks.h"
#include "ir/ops/defs/family.h"
#include "ir/ops/window.h"

namespace onnxopt {
namespace {

constexpr double kTapBytes = 64;  // An element of an unfolded window, and where it comes from.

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

Value* ExpandQLinearConv(Expansion& b) {
  const int rank = b.in()[3].rank();
  if (rank < 3) return nullptr;
  // ONNX Runtime has one zero point for all filters, which only its QLinearConv lets them repeat.
  Value* zero = b.input(5);
  if (const std::optional<Dims> dims = b.in()[5].dims(); !dims || ElementCount(*dims) != 1) {
    const std::optional<std::vector<double>> zeros = b.in().Reals(5);
    if (!zeros || zeros->empty()) return nullptr;
    if (std::ranges::min(*zeros) == std::ranges::max(*zeros)) {
      zero = b.Scalar(b.in().dtype(5), zeros->front());
    }
  }
  Dims along(rank - 1, 1);
  along[0] = -1;
  Value* sums = b.Add("ConvInteger", {b.input(0), b.input(3), b.input(2), zero},
                      blocks::AttributesBut(b.node(), {}));
  if (b.in().has(8)) sums = b.Op("Add", sums, blocks::Reshape(b, b.input(8), along));
  Value* factor = b.Op("Div", b.Op("Mul", b.input(1), b.input(4)), b.input(6));
  return blocks::Requantize(b, sums, blocks::Reshape(b, factor, along), b.input(7));
}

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

absl::Status CausalConvWithState(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(0, 3));
  RETURN_IF_ERROR(site.CheckRank(1, 3));
  const Shape state = {site.dim(0, 0), site.dim(0, 1), site.dim(1, 2) - 1};
  RETURN_IF_ERROR(site.CheckShape(3, state));
  RETURN_IF_ERROR(site.Set(1, site.dtype(0), state));
  return site.Set(site[0].shape);
}

int FilterSlot(const Node& node) { return node.Is("QLinearConv") ? 3 : 1; }

Work ConvolutionWork(const Operands& in, double results) {
  const Fact& filters = in[FilterSlot(in.node())];
  const double points = in.node().Is("ConvTranspose") ? EstimateElements(in[0]) : results;
  const double each = EstimateElements(filters) / std::max(1.0, EstimateAxis(filters, 0));
  return {.flops = 2 * (points * each), .dense = true};
}

Demand ConvolutionDemand(const Operands& in, const Fact& result) {
  const double grid = Extent(in.node().Is("ConvTranspose") ? in[0] : result, 2);
  const Fact& filters = in[FilterSlot(in.node())];
  // Each image and group is unfolded anew, at no more cost than its products.
  const double samples = in.node().Is("DeformConv") ? 32 : 1;
  return {ConvolutionWork(in, Extent(result)).flops / 2 * samples,
          grid * (Extent(filters, 2) * kTapBytes + Extent(filters, 1) * kSumBytes)};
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

Work PoolWork(const Operands& in, double results) {
  return {results * EstimateProduct(ToShape(in.node().GetInts("kernel_shape")))};
}

Demand PoolDemand(const Operands& in, const Fact& result) {
  return {PoolWork(in, Extent(result)).flops, PoolWork(in, Extent(result, 2)).flops * kTapBytes};
}

Value* ExpandGlobalPool(Expansion& b) {
  Value* x = b.input(0);
  if (b.rank() < 3) return nullptr;
  const auto reduce = [&](const char* op, Value* value) {
    return b.AlongAxes(op, value, AxesBetween(2, b.rank()));
  };
  if (b.node().op == "GlobalAveragePool") return reduce("ReduceMean", x);
  // A runtime's ReduceMax may pass over a NaN, and its ReduceSum cannot.
  Value* nan_or_zero = reduce("ReduceSum", b.Where(b.Op("Equal", x, x), b.Number(0), x));
  return b.Op("Sub", reduce("ReduceMax", x), nan_or_zero);
}

// Whether a stride may step over pixels that no window covers.
bool StrideMayExceedWindow(const Operands& in, int filter_slot) {
  const Node& node = in.node();
  const std::optional<Shape>& filter = in[filter_slot].shape;
  for (size_t axis = 0; axis < node.GetInts("strides").size(); ++axis) {
    const bool known = filter && axis + 2 < filter->size();
    const Dim size =
        Along(node, "kernel_shape", axis, known ? (*filter)[axis + 2].lower_bound() : 1);
    const Dim span = (size - 1) * Along(node, "dilations", axis, 1) + 1;
    if (Below(span + Along(node, "output_padding", axis, 0), Along(node, "strides", axis, 1))) {
      return true;
    }
  }
  return false;
}

// With ceil_mode, a pool's last window may start in the padding. From opset 22 on it is left out.
bool LastWindowMayLieInPadding(const Node& pool) {
  if (pool.GetInt("ceil_mode", 0) == 0) return false;
  const absl::Span<const int64_t> kernel = pool.GetInts("kernel_shape");
  for (size_t axis = 0; axis < kernel.size(); ++axis) {
    const Dim span = (Dim(kernel[axis]) - 1) * Along(pool, "dilations", axis, 1) + 1;
    const Dim room = span - Along(pool, "pads", kernel.size() + axis, 0);
    if (Below(room, Along(pool, "strides", axis, 1))) return true;
  }
  return false;
}

Finding DisputeWindow(const Operands& in) {
  const Node& node = in.node();
  const std::string_view padding = node.GetString("auto_pad", "NOTSET");
  const bool same = padding.starts_with("SAME");
  const bool ceil = node.GetInt("ceil_mode", 0) != 0;
  const bool pools = node.op.ends_with("Pool");
  const auto any = [&](std::string_view name, auto test) {
    return std::ranges::any_of(node.GetInts(name), test);
  };
  if (any("pads", [](int64_t pad) { return pad < 0; })) return OverSizes("negative pads");
  if (same && pools && any("dilations", [](int64_t step) { return step > 1; })) {
    return OverSizes("SAME padding of a dilated pool");
  }
  if (same && StrideMayExceedWindow(in, FilterSlot(node))) {
    constexpr std::string_view kSubject = "SAME padding with a stride over the kernel";
    return node.op == "ConvTranspose" || ceil ? OverSizes(kSubject) : OverElements(true, kSubject);
  }
  if (!pools) return std::nullopt;
  if (ceil && (padding == "VALID" || (in.opset() < 22 && LastWindowMayLieInPadding(node)))) {
    return OverSizes("the last window under ceil_mode");
  }
  return OverElements(ceil && in.opset() < 19 && node.GetInt("count_include_pad", 0) != 0,
                      "how the last window counts under ceil_mode");
}

Finding DisputeUnpool(const Operands& in) {
  return OverElements(in.has(2), "indices beside an output_shape");
}

}  // namespace

void AddWindowOps(OpRegistry& ops) {
  // clang-format off
  const Cost convolution = {1, ConvolutionWork, ConvolutionDemand};
  ops.Add({.name = "Conv", .inputs = {2, kEverySlot}, .infer = Conv, .cost = convolution,
           .layout = LayoutRule::kAny, .dispute = DisputeWindow});
  ops.Add({.name = "ConvTranspose", .inputs = {2, kEverySlot}, .infer = Conv, .cost = convolution,
           .layout = LayoutRule::kAny, .dispute = DisputeWindow});
  ops.Add({.name = "ConvInteger", .since = 10, .inputs = {2, k0 | k2}, .infer = ConvInteger,
           .cost = convolution, .dispute = DisputeWindow});
  ops.Add({.name = "QLinearConv", .since = 10, .inputs = {8, k0 | k2, SlotsOf(8)},
           .infer = QLinearConv, .traits = kComposite | kHostKernel, .cost = convolution,
           .expand = ExpandQLinearConv, .expands = Expands::kAll, .dispute = DisputeWindow});
  ops.Add({.name = "DeformConv", .since = 19, .inputs = {3, kEverySlot}, .infer = DeformConv,
           .cost = convolution});
  ops.Add({.name = "CausalConvWithState", .since = 27, .inputs = {2, kEverySlot},
           .infer = CausalConvWithState, .cost = {.demand = LineByLineDemand}});

  const Cost pool = {1, PoolWork, PoolDemand};
  AddEach(ops, "AveragePool MaxPool",
          {.infer = Pool, .cost = pool, .layout = LayoutRule::kSame, .dispute = DisputeWindow});
  ops.Add({.name = "LpPool", .infer = Pool, .cost = pool, .dispute = DisputeWindow});
  AddEach(ops, "GlobalAveragePool GlobalMaxPool",
          {.infer = Pool, .expand = ExpandGlobalPool, .expands = Expands::kFloats,
           .layout = LayoutRule::kReadsAny});
  ops.Add({.name = "GlobalLpPool", .infer = Pool});
  ops.Add({.name = "MaxUnpool", .since = 9, .inputs = {.required = 2, .integers = k1 | k2, .host = k2},
           .infer = MaxUnpool, .dispute = DisputeUnpool});
  // clang-format on
}

}  // namespace onnxopt
