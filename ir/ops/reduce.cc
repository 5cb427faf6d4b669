#include "ir/ops/reduce.h"

#include <algorithm>

#include "onnxopt/status.h"

namespace onnxopt {
namespace {

absl::StatusOr<int> RankOf(const Operands& in) {
  if (!in[0].shape) return Invalid("the rank of input 0 is not known");
  return static_cast<int>(in[0].shape->size());
}

}  // namespace

absl::StatusOr<Reduction> ReadReduction(const Operands& in) {
  ASSIGN_OR_RETURN(const int rank, RankOf(in));
  const Node& node = in.node();
  Reduction reduction;
  reduction.keep_dims = node.GetInt("keepdims", 1) != 0;
  if (node.op.starts_with("Arg")) {
    ASSIGN_OR_RETURN(reduction.axes.emplace_back(), ReadAxis(node, rank, 0));
    return reduction;
  }
  const IntList list = in.Ints(1, "axes");
  const std::optional<Dims> given = list.given ? list.constants() : Dims();
  if (!given) return Invalid("the axes are not known");
  Axes& axes = reduction.axes;
  if (given->empty() && node.GetInt("noop_with_empty_axes", 0) == 0) {
    for (int axis = 0; axis < rank; ++axis) axes.push_back(axis);
  }
  for (const int64_t axis : *given) {
    ASSIGN_OR_RETURN(axes.emplace_back(), NormalizeAxis(axis, rank));
  }
  std::sort(axes.begin(), axes.end());
  axes.erase(std::unique(axes.begin(), axes.end()), axes.end());
  return reduction;
}

absl::StatusOr<AxisRange> ReadSoftmaxAxes(const Node& node, int rank) {
  const bool flattens = node.opset() < 13;
  ASSIGN_OR_RETURN(const int axis, ReadAxis(node, rank, flattens ? std::min(1, rank - 1) : -1));
  // The old default of 1 leaves a vector as rows of one element.
  if (flattens && rank == 1 && node.FindAttribute("axis") == nullptr) return AxisRange{1, 1};
  return AxisRange{axis, flattens ? rank : axis + 1};
}

absl::StatusOr<AxisSplit> ReadSoftmax(const Node& node, absl::Span<const int64_t> dims) {
  ASSIGN_OR_RETURN(const AxisRange range, ReadSoftmaxAxes(node, static_cast<int>(dims.size())));
  return SplitAround(dims, range.first, range.last);
}

absl::StatusOr<Dim> ReadTopKCount(const Operands& in) {
  const int64_t* attribute = in.node().Get<int64_t>("k");
  ASSIGN_OR_RETURN(const Dim k, attribute != nullptr ? Dim(*attribute) : in.Scalar(1));
  if (in[0].shape) {
    ASSIGN_OR_RETURN(const int axis, ReadAxis(in.node(), std::ssize(*in[0].shape), -1));
    if (Below(k, 0) || Below((*in[0].shape)[axis], k)) {
      return Invalid("cannot take ", k.ToString(), " elements from axis ", axis, " of ",
                     in[0].ToString());
    }
  }
  return k;
}

absl::StatusOr<TopK> ReadTopK(const Operands& in) {
  ASSIGN_OR_RETURN(const int rank, RankOf(in));
  ASSIGN_OR_RETURN(const int axis, ReadAxis(in.node(), rank, -1));
  ASSIGN_OR_RETURN(const Dim k, ReadTopKCount(in));
  if (!k.is_constant()) return Invalid("k is not known");
  return TopK{axis, k.lower_bound(), in.node().GetInt("largest", 1) != 0,
              in.node().GetInt("sorted", 1) != 0};
}

absl::StatusOr<Cumulation> ReadCumulation(const Operands& in) {
  ASSIGN_OR_RETURN(const int rank, RankOf(in));
  ASSIGN_OR_RETURN(const int64_t given, in.Int(1));
  ASSIGN_OR_RETURN(const int axis, NormalizeAxis(given, rank));
  return Cumulation{axis, in.node().GetInt("exclusive", 0) != 0,
                    in.node().GetInt("reverse", 0) != 0};
}

}  // namespace onnxopt
