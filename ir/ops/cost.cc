#include "ir/ops/cost.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "ir/onnx/constants.h"
#include "ir/ops/matmul.h"
#include "ir/ops/traits.h"

namespace onnxopt {
namespace {

// What a string, or an element of unknown type, counts for.
constexpr double kStringBytes = 32;
constexpr double kUnknownBytes = 4;
constexpr int kMaxCallDepth = 8;

// How an operator's work follows from its sizes.
enum class Pattern : uint8_t {
  kMap,      // Per element of its largest operand.
  kSelect,   // Reads only as much of its first input as it writes.
  kProduct,  // Per output element, one multiply-add along the last axis of the first input.
  kGemm,
  kConvolution,
  kTransposedConvolution,
  kPool,
  kEinsum,
  kAttention,
  kRecurrent,
};

struct Rate {
  Pattern pattern = Pattern::kMap;
  double flops = 1;  // For each element.
};

Rate RateOf(const Node& node) {
  static const auto* const kRates = [] {
    auto* rates = new absl::flat_hash_map<std::string_view, Rate>;
    const auto add = [&](Rate rate, std::initializer_list<std::string_view> ops) {
      for (const std::string_view op : ops) rates->emplace(op, rate);
    };
    add({Pattern::kMap, 0}, {"Concat", "ConstantOfShape", "DepthToSpace", "Expand", "Pad",
                             "SpaceToDepth", "Split", "Tile", "Transpose"});
    add({Pattern::kMap, 8}, {"Cos",
                             "Elu",
                             "Erf",
                             "Exp",
                             "Gelu",
                             "GroupNormalization",
                             "InstanceNormalization",
                             "LayerNormalization",
                             "Log",
                             "LogSoftmax",
                             "Mish",
                             "Pow",
                             "RMSNormalization",
                             "Resize",
                             "Selu",
                             "Sigmoid",
                             "Sin",
                             "Softmax",
                             "Softplus",
                             "Swish",
                             "Tan",
                             "Tanh",
                             "Upsample"});
    add({Pattern::kMap, 32},
        {"DFT", "GridSample", "LRN", "NonMaxSuppression", "RoiAlign", "STFT", "TopK", "Unique"});
    add({Pattern::kSelect, 0}, {"Gather", "GatherElements", "GatherND", "SequenceAt", "Slice"});
    add({Pattern::kProduct}, {"MatMul", "MatMulInteger", "QLinearMatMul"});
    add({Pattern::kGemm}, {"Gemm"});
    add({Pattern::kConvolution}, {"Conv", "ConvInteger", "DeformConv", "QLinearConv"});
    add({Pattern::kTransposedConvolution}, {"ConvTranspose"});
    add({Pattern::kPool}, {"AveragePool", "LpPool", "MaxPool"});
    add({Pattern::kEinsum}, {"Einsum"});
    add({Pattern::kAttention}, {"Attention"});
    add({Pattern::kRecurrent}, {"GRU", "LSTM", "RNN"});
    return rates;
  }();
  const auto found = node.domain.empty() ? kRates->find(node.op) : kRates->end();
  return found != kRates->end() ? found->second : Rate{};
}

double EstimateProduct(absl::Span<const Dim> dims, const SizeGuesses& guesses) {
  double product = 1;
  for (const Dim& dim : dims) product *= EstimateSize(dim, guesses);
  return product;
}

// A negative axis counts from the end.
double AxisSize(const Fact& fact, int axis, const SizeGuesses& guesses) {
  const int rank = fact.shape ? static_cast<int>(fact.shape->size()) : 0;
  if (axis < 0) axis += rank;
  if (axis < 0 || axis >= rank) return static_cast<double>(guesses.unknown);
  return EstimateSize((*fact.shape)[axis], guesses);
}

double EinsumIterations(const Operands& in, const SizeGuesses& guesses) {
  std::vector<int> ranks;
  for (int slot = 0; slot < in.size(); ++slot) {
    ranks.push_back(in[slot].shape ? static_cast<int>(in[slot].shape->size()) : 0);
  }
  const absl::StatusOr<Einsum> einsum = ReadEinsum(in.node(), ranks);
  const absl::StatusOr<Shape> sizes = einsum.ok() ? EinsumLabelSizes(*einsum, in) : einsum.status();
  return sizes.ok() ? EstimateProduct(*sizes, guesses) : EstimateElements(in[0], guesses);
}

// `results` is the number of elements of the first output.
double MultiplyAdds(Pattern pattern, const Operands& in, double results,
                    const SizeGuesses& guesses) {
  const auto per_filter = [&](const Fact& weights) {
    return EstimateElements(weights, guesses) / std::max(1.0, AxisSize(weights, 0, guesses));
  };
  switch (pattern) {
    case Pattern::kProduct:
      return results * AxisSize(in[0], -1, guesses);
    case Pattern::kGemm:
      return results * AxisSize(in[0], in.node().GetInt("transA", 0) != 0 ? 0 : 1, guesses);
    case Pattern::kConvolution:
      return results * per_filter(in[in.node().op == "QLinearConv" ? 3 : 1]);
    case Pattern::kTransposedConvolution:
      return EstimateElements(in[0], guesses) * per_filter(in[1]);
    case Pattern::kEinsum:
      return EinsumIterations(in, guesses);
    case Pattern::kAttention:
      return (EstimateElements(in[0], guesses) + results) *
             (AxisSize(in[1], -2, guesses) + (in.has(4) ? AxisSize(in[4], -2, guesses) : 0));
    default:
      return AxisSize(in[0], 0, guesses) * AxisSize(in[0], 1, guesses) *
             (EstimateElements(in[1], guesses) + EstimateElements(in[2], guesses));
  }
}

Work Estimate(const Node& node, const Shapes& shapes, const SizeGuesses& guesses, int depth) {
  Work work;
  if (IsView(node) || IsControlFlow(node) || IsHostWait(node) || node.Is("Shape") ||
      node.Is("Size") || node.Is("Constant")) {
    return work;
  }
  const Operands in(node, shapes);
  const Rate rate = RateOf(node);
  double results = 0;
  for (const Value* output : node.outputs()) {
    if (output == nullptr) continue;
    if (results == 0) results = EstimateElements(shapes[*output], guesses);
    work.bytes += EstimateBytes(shapes[*output], guesses);
  }
  double largest = results;
  for (int slot = 0; slot < in.size(); ++slot) {
    if (!in.has(slot) || IsShapeOnlySlot(node, slot)) continue;
    const bool selected = slot == 0 && rate.pattern == Pattern::kSelect;
    work.bytes += selected ? work.bytes : EstimateBytes(in[slot], guesses);
    largest = std::max(largest, EstimateElements(in[slot], guesses));
  }

  const Function* function = node.graph().model().FindFunction(node);
  if (function != nullptr && depth < kMaxCallDepth) {
    if (const absl::StatusOr<Shapes> inner = InferCall(node, shapes); inner.ok()) {
      if (node.domain != kPlanDomain) work.bytes = 0;
      ForEachNode(function->body, [&](const Node& step) {
        const Work part = Estimate(step, *inner, guesses, depth + 1);
        work.flops += part.flops;
        work.dense = work.dense || part.dense;
        work.steps = std::max(work.steps, part.steps);
        if (node.domain != kPlanDomain) work.bytes += part.bytes;
      });
      return work;
    }
  }
  if (rate.pattern == Pattern::kMap || rate.pattern == Pattern::kSelect) {
    work.flops = largest * rate.flops;
  } else if (rate.pattern == Pattern::kPool) {
    work.flops = results * EstimateProduct(ToShape(node.GetInts("kernel_shape")), guesses);
  } else {
    work.flops = 2 * MultiplyAdds(rate.pattern, in, results, guesses);
    work.dense = true;
  }
  if (rate.pattern == Pattern::kRecurrent) {
    const double steps = AxisSize(in[0], node.GetInt("layout", 0) != 0 ? 1 : 0, guesses);
    work.steps = static_cast<int>(std::clamp(steps, 1.0, 1e9));
  }
  return work;
}

// The elements of a tensor with each empty axis taken as 1, since a kernel may walk the others.
double Extent(const Fact& fact, size_t first_axis = 0) {
  double extent = 1;
  for (size_t axis = first_axis; fact.shape && axis < fact.shape->size(); ++axis) {
    extent *= std::max(1.0, EstimateSize((*fact.shape)[axis]));
  }
  return extent;
}

double LongestAxis(const Fact& fact) {
  double longest = 1;
  for (const Dim& size : fact.shape.value_or(Shape())) {
    longest = std::max(longest, EstimateSize(size));
  }
  return longest;
}

// What the operators of Pattern::kMap take beyond a pass over their operands.
Demand MapDemand(const Operands& in, const Fact& result) {
  const Node& node = in.node();
  const double largest = std::max(Extent(in[0]), Extent(result));
  const auto attribute = [&](std::string_view name) {
    return std::max(1.0, static_cast<double>(node.GetInt(name, 1)));
  };
  const size_t rank = result.shape ? result.shape->size() : 0;
  // A region's coordinates decide how many samples it takes, and a body may hold a loop.
  if (node.Is("RoiAlign") || node.graph().model().FindFunction(node) != nullptr) {
    return {std::numeric_limits<double>::infinity()};
  }
  if (node.Is("MaxRoiPool")) return {Extent(result) * Extent(in[0], 2)};
  if (node.Is("GridSample")) return {Extent(result) * std::pow(4.0, rank)};
  if (node.Is("LRN")) return {largest * attribute("size")};
  if (node.Is("TfIdfVectorizer")) {
    return {largest * attribute("max_gram_length") * attribute("max_skip_count") * 32};
  }
  if (node.Is("DFT") || node.Is("STFT") || node.Is("Det") || node.Is("LinearAttention") ||
      node.Is("CausalConvWithState")) {
    const double length = std::max({LongestAxis(in[0]), LongestAxis(in[1]), LongestAxis(result)});
    return {largest * length * 4, largest * 32};
  }
  if ((node.Is("Resize") || node.Is("Upsample")) && in[0].shape && in[0].shape->size() == rank) {
    double widest = 1;  // Axes are resized one by one, and those that grow may come first.
    for (size_t axis = 0; axis < rank; ++axis) {
      widest *=
          std::max({1.0, EstimateSize((*in[0].shape)[axis]), EstimateSize((*result.shape)[axis])});
    }
    return {widest * 4 * static_cast<double>(rank), widest * 16};
  }
  if (node.Is("RegexFullMatch") && in[0].constant) {
    constexpr double kMostRepeats = 1000;  // That RE2 unrolls.
    const std::string_view pattern = node.GetString("pattern", "");
    const bool repeats = pattern.find('{') != std::string_view::npos;
    const double states = static_cast<double>(pattern.size()) * (repeats ? kMostRepeats : 1);
    return {states * static_cast<double>(HeldBytes(*in[0].constant))};
  }
  // Each operand of a Sum is broadcast to the result.
  return {MayWorkInPlace(node, 0) ? largest * in.size() : 0};
}

Demand PatternDemand(Pattern pattern, const Operands& in, const Fact& result) {
  constexpr double kTapBytes = 64;  // An element of an unfolded window, and where it comes from.
  constexpr double kSumBytes = 8;
  const Node& node = in.node();
  if (pattern == Pattern::kMap || pattern == Pattern::kSelect) return MapDemand(in, result);
  if (pattern == Pattern::kPool) {
    const double kernel = EstimateProduct(ToShape(node.GetInts("kernel_shape")), {});
    return {Extent(result) * kernel, Extent(result, 2) * kernel * kTapBytes};
  }
  const double products = MultiplyAdds(pattern, in, Extent(result), {});
  const double vectorised = products / (in[0].dtype == DType::kFloat32 ? 8 : 1);
  switch (pattern) {
    case Pattern::kConvolution:
    case Pattern::kTransposedConvolution: {
      const Fact& grid = pattern == Pattern::kConvolution ? result : in[0];
      const Fact& filters = in[node.Is("QLinearConv") ? 3 : 1];
      const double taps = Extent(grid, 2) * Extent(filters, 2);
      const double columns = Extent(grid, 2) * Extent(filters, 1);
      // Each image and group is unfolded anew, at no more cost than its products.
      const double samples = node.Is("DeformConv") ? 32 : 1;
      return {products * samples, taps * kTapBytes + columns * kSumBytes};
    }
    case Pattern::kEinsum:  // With more than two operands there are partial products.
      return {products * in.size(), in.size() > 2 ? products * kSumBytes : 0};
    case Pattern::kAttention: {
      const double keys = AxisSize(in[1], -2, {}) + (in.has(4) ? AxisSize(in[4], -2, {}) : 0);
      const double scores = std::max(Extent(in[0]), Extent(result)) * keys;
      return {scores * 8, scores * kSumBytes};
    }
    case Pattern::kRecurrent: {
      const double gates = AxisSize(in[0], 0, {}) * AxisSize(in[0], 1, {}) * AxisSize(in[1], 1, {});
      return {products + gates * 32, gates * kSumBytes};
    }
    default:
      return {vectorised};
  }
}

}  // namespace

Demand BoundDemand(const Operands& in, absl::Span<const Fact> results) {
  const Rate rate = RateOf(in.node());
  const auto largest =
      std::ranges::max_element(results, {}, [](const Fact& fact) { return Extent(fact); });
  // A recurrent operator's work does not follow from its result, which may be omitted.
  Demand demand = PatternDemand(rate.pattern, in, results[0].shape ? results[0] : *largest);
  for (int slot = 0; slot < in.size(); ++slot) demand.steps += Extent(in[slot]);
  for (const Fact& result : results) demand.steps += Extent(result);
  demand.steps += std::max(Extent(in[0]), Extent(*largest)) * rate.flops + demand.scratch_bytes / 8;
  return demand;
}

Work EstimateWork(const Node& node, const Shapes& shapes, const SizeGuesses& guesses) {
  return Estimate(node, shapes, guesses, 0);
}

double EstimateSize(const Dim& dim, const SizeGuesses& guesses) {
  const auto within = [](const Dim& bounded, int64_t guess) {
    return std::max(std::min(guess, bounded.upper_bound()), bounded.lower_bound());
  };
  const std::optional<int64_t> size = dim.Evaluate([&](const Dim& leaf) {
    const std::optional<InputAxis> symbol = leaf.input_axis();
    if (!symbol) return within(leaf, guesses.unknown);
    return symbol->axis == 0 ? guesses.first_axis : guesses.other_axis;
  });
  // Guesses need not agree with each other, and may leave a dynamic axis empty.
  if (!dim.is_constant() && size.value_or(0) < 1) {
    return static_cast<double>(within(dim, size ? 1 : guesses.other_axis));
  }
  return static_cast<double>(size.value_or(0));
}

double EstimateElements(const Fact& fact, const SizeGuesses& guesses) {
  double elements =
      fact.shape ? EstimateProduct(*fact.shape, guesses) : static_cast<double>(guesses.unranked);
  if (fact.length) elements *= EstimateSize(*fact.length, guesses);
  return std::min(elements, 1e18);
}

double EstimateBytes(const Fact& fact, const SizeGuesses& guesses) {
  double width = BitWidth(fact.dtype) / 8.0;
  if (width == 0) width = fact.dtype == DType::kString ? kStringBytes : kUnknownBytes;
  return EstimateElements(fact, guesses) * width;
}

}  // namespace onnxopt
