#include "onnxopt/cost.h"

#include <algorithm>
#include <limits>

#include "ir/ops/state.h"
#include "onnxopt/op.h"

namespace onnxopt {
namespace {

// What a string, or an element of unknown type, counts for.
constexpr double kStringBytes = 32;
constexpr double kUnknownBytes = 4;
constexpr int kMaxEstimatedCalls = 8;  // In depth.

const Cost& CostOf(const Node& node) {
  static const Cost* const kOneStepAnElement = new Cost;
  const OpDef* def = FindOp(node);
  return def != nullptr ? def->cost : *kOneStepAnElement;
}

Work Estimate(const Node& node, const Shapes& shapes, int depth) {
  if (HasTrait(node, kView | kNoWork)) return {};
  const Operands in(node, shapes);
  double bytes = 0;
  double results = 0;
  for (const Value* output : node.outputs()) {
    if (output == nullptr) continue;
    if (results == 0) results = EstimateElements(shapes[*output]);
    bytes += EstimateBytes(shapes[*output]);
  }
  double largest = results;
  for (int slot = 0; slot < in.size(); ++slot) {
    if (!in.has(slot) || IsShapeOnlySlot(node, slot)) continue;
    bytes += slot == 0 && HasTrait(node, kGathers) ? bytes : EstimateBytes(in[slot]);
    largest = std::max(largest, EstimateElements(in[slot]));
  }

  const Function* function = node.graph().model().FindFunction(node);
  if (function != nullptr && !IsStateOp(node) && depth < kMaxEstimatedCalls) {
    if (const absl::StatusOr<Shapes> inner = InferCall(node, shapes); inner.ok()) {
      const bool is_fused = node.domain == kPlanDomain;
      Work work = {.bytes = is_fused ? bytes : 0};
      ForEachNode(function->body, [&](const Node& step) {
        const Work part = Estimate(step, *inner, depth + 1);
        work.flops += part.flops;
        work.dense = work.dense || part.dense;
        work.steps = std::max(work.steps, part.steps);
        if (!is_fused) work.bytes += part.bytes;
      });
      return work;
    }
  }
  const Cost& cost = CostOf(node);
  Work work = cost.work ? cost.work(in, results) : Work{largest * cost.flops};
  work.bytes += bytes;
  return work;
}

// What a node takes beyond a pass over its operands.
Demand FurtherDemand(const Operands& in, const Cost& cost, const Fact& result) {
  const Node& node = in.node();
  if (node.graph().model().FindFunction(node) != nullptr) {
    return {std::numeric_limits<double>::infinity()};  // A body may hold a loop.
  }
  if (cost.demand) return cost.demand(in, result);
  if (cost.work) {
    const double products = cost.work(in, Extent(result)).flops / 2;
    return {products / (in[0].dtype == DType::kFloat32 ? 8 : 1)};  // Floats come in vectors.
  }
  // Each operand of a Sum is broadcast to the result.
  return {HasTrait(node, kElementwise) ? std::max(Extent(in[0]), Extent(result)) * in.size() : 0};
}

}  // namespace

Work EstimateWork(const Node& node, const Shapes& shapes) { return Estimate(node, shapes, 0); }

Demand BoundDemand(const Operands& in, absl::Span<const Fact> results) {
  const Cost& cost = CostOf(in.node());
  const auto largest =
      std::ranges::max_element(results, {}, [](const Fact& fact) { return Extent(fact); });
  // A recurrent operator's work does not follow from its result, which may be omitted.
  Demand demand = FurtherDemand(in, cost, results[0].shape ? results[0] : *largest);
  for (int slot = 0; slot < in.size(); ++slot) demand.steps += Extent(in[slot]);
  for (const Fact& result : results) demand.steps += Extent(result);
  demand.steps += std::max(Extent(in[0]), Extent(*largest)) * cost.flops + demand.scratch_bytes / 8;
  return demand;
}

double EstimateSize(const Dim& dim) {
  const auto within = [](const Dim& bounded, int64_t guess) {
    return std::max(std::min(guess, bounded.upper_bound()), bounded.lower_bound());
  };
  const std::optional<int64_t> size = dim.Evaluate([&](const Dim& leaf) {
    const std::optional<InputAxis> symbol = leaf.input_axis();
    if (!symbol) return within(leaf, kGuessedSize);
    return symbol->axis == 0 ? kGuessedFirstAxis : kGuessedOtherAxis;
  });
  // Guesses need not agree with each other, and may leave a dynamic axis empty.
  if (!dim.is_constant() && size.value_or(0) < 1) {
    return static_cast<double>(within(dim, size ? 1 : kGuessedOtherAxis));
  }
  return static_cast<double>(size.value_or(0));
}

double EstimateAxis(const Fact& fact, int axis) {
  if (axis < 0) axis += fact.rank();
  return axis >= 0 && axis < fact.rank() ? EstimateSize((*fact.shape)[axis]) : kGuessedSize;
}

double EstimateProduct(absl::Span<const Dim> dims) {
  double product = 1;
  for (const Dim& dim : dims) product *= EstimateSize(dim);
  return product;
}

double EstimateElements(const Fact& fact) {
  double elements = fact.shape ? EstimateProduct(*fact.shape) : kGuessedElements;
  if (fact.length) elements *= EstimateSize(*fact.length);
  return std::min(elements, 1e18);
}

double EstimateBytes(const Fact& fact) {
  double width = BitWidth(fact.dtype) / 8.0;
  if (width == 0) width = fact.dtype == DType::kString ? kStringBytes : kUnknownBytes;
  return EstimateElements(fact) * width;
}

double Extent(const Fact& fact, size_t first_axis) {
  double extent = 1;
  for (size_t axis = first_axis; fact.shape && axis < fact.shape->size(); ++axis) {
    extent *= std::max(1.0, EstimateSize((*fact.shape)[axis]));
  }
  return extent;
}

}  // namespace onnxopt
