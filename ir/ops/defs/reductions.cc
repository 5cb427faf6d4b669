// Operators that reduce, scan, rank or normalise along axes.
#include <algorithm>
#include <limits>

#include "ir/ops/defs/family.h"
#include "ir/ops/defs/tracking.h"
#include "ir/ops/reduce.h"

namespace onnxopt {
namespace {

absl::Status Reduce(Site& site) {
  const bool positions = site.node().op.starts_with("Arg");
  const DType dtype = positions ? DType::kInt64 : site.dtype(0);
  const Shape* input = site.shape(0);
  const bool keep = site.node().GetInt("keepdims", 1) != 0;
  if (input == nullptr) {
    const bool all = !positions && !keep && !site.Ints(1, "axes").given &&
                     site.node().GetInt("noop_with_empty_axes", 0) == 0;
    return site.Set(0, dtype, all ? std::optional(Shape()) : std::nullopt);
  }
  Shape shape;
  if (site.has(1) && !site.Ints(1).constants()) {
    for (const Dim& size : *input) shape.push_back(size == 1 ? size : Dim::Unknown());
    return site.Set(0, dtype, keep ? std::optional(shape) : std::nullopt);
  }
  ASSIGN_OR_RETURN(const Reduction reduction, ReadReduction(site));
  if (positions && std::ranges::count(*input, Dim(0)) == 1 && site[0].dims() &&
      (*input)[reduction.axes[0]] == 0) {
    return Invalid("axis ", reduction.axes[0], " of ", site[0].ToString(), " is empty");
  }
  for (int axis = 0; axis < std::ssize(*input); ++axis) {
    if (!std::binary_search(reduction.axes.begin(), reduction.axes.end(), axis)) {
      shape.push_back((*input)[axis]);
    } else if (keep) {
      shape.emplace_back(1);
    }
  }
  return site.Set(0, dtype, std::move(shape));
}

Finding DisputeReduction(const Operands& in) {
  if (!in[0].shape || std::ranges::count(*in[0].shape, Dim(0)) == 0) return std::nullopt;
  return Dispute{Dispute::Over::kRank, "the reduction of an empty tensor"};
}

Value* ExpandReduceL2(Expansion& b) {
  Value* x = b.input(0);
  Value* squares = b.Op("Mul", x, x);
  const IntList axes = b.in().Ints(1, "axes");
  if (axes.given && !axes.constants()) return nullptr;
  const Dims listed = axes.constants().value_or(Dims());
  if (listed.empty() && b.node().GetInt("noop_with_empty_axes", 0) != 0)
    return b.Op("Sqrt", squares);
  Value* sum =
      listed.empty() ? b.Op("ReduceSum", squares) : b.AlongAxes("ReduceSum", squares, listed);
  sum->producer()->SetAttribute({"keepdims", b.node().GetInt("keepdims", 1)});
  return b.Op("Sqrt", sum);
}

// The last extreme is the first one of the reversed axis.
Value* ExpandLastExtreme(Expansion& b) {
  Value* x = b.input(0);
  const int64_t given = b.node().GetInt("axis", 0);
  const int64_t axis = given < 0 ? given + b.rank() : given;
  if (b.node().GetInt("select_last_index", 0) == 0 || b.SizeOf(axis) < 1) return nullptr;
  const auto slice = [&](Value* value, int64_t start, int64_t end, int64_t step) {
    return b.Add("Slice", {value, b.Ints({start}), b.Ints({end}), b.Ints({axis}), b.Ints({step})});
  };
  const auto last_of = [&](Value* value) {
    Node& first = b.AddLike(b.node(), {slice(value, -1, -b.SizeOf(axis) - 1, -1)});
    first.RemoveAttribute("select_last_index");
    const auto last = static_cast<double>(b.SizeOf(axis) - 1);
    return b.Op("Sub", b.Scalar(DType::kInt64, last), first.output());
  };
  if (!IsFloat(b.dtype())) return last_of(x);

  // ONNX Runtime passes over a NaN, unless it stands first, where nothing displaces it.
  const double sign = b.node().op == "ArgMax" ? 1 : -1;
  Value* worst = b.Number(-sign * std::numeric_limits<double>::infinity());
  Value* numbers = b.Where(b.Op("Equal", x, x), x, worst);
  Value* extreme = b.AlongAxes(sign > 0 ? "ReduceMax" : "ReduceMin", numbers, {axis});
  Value* index = last_of(b.Where(b.Op("Equal", x, extreme), b.Number(sign), b.Number(0)));
  Value* head = slice(x, 0, 1, 1);
  if (b.node().GetInt("keepdims", 1) == 0) head = b.AlongAxes("Squeeze", head, {axis});
  return b.Op("Mul", index, b.Cast(b.Op("Equal", head, head), DType::kInt64));
}

absl::Status Softmax(Site& site) {
  if (const Shape* input = site.shape(0)) {
    RETURN_IF_ERROR(ReadSoftmaxAxes(site.node(), static_cast<int>(input->size())).status());
  }
  return site.Set(site[0].shape);
}

// Up to opset 12 these work over all axes from `axis` on, and later over that one alone.
absl::Status AdaptSoftmax(Expansion& b, Node& copy, DType /*dtype*/) {
  if (!b.Crosses(13)) return absl::OkStatus();
  const int64_t axis = copy.GetInt("axis", 1);
  const int64_t rank = std::max<int64_t>(b.rank(), 0);
  bool alone = axis == -1 || (-rank <= axis && axis < rank);
  for (int64_t later = (axis < 0 ? axis + rank : axis) + 1; alone && later < rank; ++later) {
    alone = b.SizeOf(later) == 1;
  }
  if (!alone) return Unsupported("it works over several axes, which opset 13 cannot say");
  copy.SetAttribute({"axis", axis});
  return absl::OkStatus();
}

absl::Status Cumulate(Site& site) {
  ASSIGN_OR_RETURN(const Dim axis, site.Scalar(1));
  if (axis.is_constant() && site.shape(0) != nullptr)
    RETURN_IF_ERROR(ReadCumulation(site).status());
  return site.Set(site[0].shape);
}

absl::Status InferTopK(Site& site) {
  ASSIGN_OR_RETURN(const Dim k, ReadTopKCount(site));
  std::optional<Shape> shape = site[0].shape;
  if (shape) {
    ASSIGN_OR_RETURN(const int axis, ReadAxis(site.node(), std::ssize(*shape), -1));
    (*shape)[axis] = k;
  }
  RETURN_IF_ERROR(site.Set(1, DType::kInt64, shape));
  return site.Set(std::move(shape));
}

}  // namespace

void AddReductionOps(OpRegistry& ops) {
  // clang-format off
  const auto reduction = [&](OpDef def, int axes_are_input_from = 18) {
    def.inputs = WithSizes(1, k1);
    def.infer = Reduce;
    def.layout = LayoutRule::kReadsAny;
    def.dispute = DisputeReduction;
    def.moved = {{"axes", axes_are_input_from, 1}};
    ops.Add(std::move(def));
  };
  constexpr uint32_t kExtreme = kSelectsUnlessEmpty | kMisordersInt64;
  reduction({.name = "ReduceL1", .expand = ExpandByOnnx});
  reduction({.name = "ReduceL2", .expand = ExpandReduceL2, .expands = Expands::kWideFloats});
  reduction({.name = "ReduceLogSum", .expand = ExpandByOnnx, .expands = Expands::kWideFloats});
  reduction({.name = "ReduceLogSumExp"});
  reduction({.name = "ReduceMax", .traits = kExtreme, .follow = Reducing(tracking::kMax)});
  reduction({.name = "ReduceMean"});
  reduction({.name = "ReduceMin", .traits = kExtreme, .follow = Reducing(tracking::kMin)});
  reduction({.name = "ReduceProd", .follow = Reducing(tracking::kMul)});
  reduction({.name = "ReduceSum", .follow = Reducing(tracking::kAdd)}, 13);
  reduction({.name = "ReduceSumSquare", .expand = ExpandByOnnx});
  AddEach(ops, "ArgMax ArgMin", {.infer = Reduce, .traits = kSelects, .expand = ExpandLastExtreme,
                                 .expands = Expands::kNumbers, .layout = LayoutRule::kReadsAny,
                                 .dispute = DisputeReduction});

  AddEach(ops, "Softmax LogSoftmax", {.infer = Softmax, .cost = {8}, .expand = ExpandByOnnx,
                                      .expands = Expands::kWideFloats, .layout = LayoutRule::kAny,
                                      .adapt = AdaptSoftmax});
  ops.Add({.name = "Hardmax", .infer = Softmax, .adapt = AdaptSoftmax});
  ops.Add({.name = "CumProd", .since = 26, .inputs = WithSizes(2, k1), .infer = Cumulate});
  ops.Add({.name = "CumSum", .since = 11, .inputs = WithSizes(2, k1), .infer = Cumulate,
           .traits = kWraps});
  ops.Add({.name = "TopK", .inputs = WithSizes(1, k1), .infer = InferTopK, .traits = kSelects,
           .cost = {32}, .moved = {{"k", 10, 1}}});
  // clang-format on
}

}  // namespace onnxopt
