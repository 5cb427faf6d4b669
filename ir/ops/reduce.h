// Operators that work along axes: reductions, Softmax, TopK, cumulative sums.
#ifndef ONNXOPT_IR_OPS_REDUCE_H_
#define ONNXOPT_IR_OPS_REDUCE_H_

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "onnxopt/axes.h"
#include "onnxopt/operands.h"

namespace onnxopt {

struct Reduction {
  // Ascending. With none, each element is reduced alone: ReduceSumSquare still squares it.
  Axes axes;
  bool keep_dims = true;
};
// Reduce*, ArgMax and ArgMin. Needs the input's rank and the axes.
absl::StatusOr<Reduction> ReadReduction(const Operands& in);

// Softmax, LogSoftmax and Hardmax work over the axes [first, last): before opset 13, that is every
// axis from the given one on.
struct AxisRange {
  int first = 0;
  int last = 0;
};
absl::StatusOr<AxisRange> ReadSoftmaxAxes(const Node& node, int rank);
absl::StatusOr<AxisSplit> ReadSoftmax(const Node& node, absl::Span<const int64_t> dims);

struct TopK {
  int axis = 0;
  int64_t k = 0;
  bool largest = true;
  bool sorted = true;
};
absl::StatusOr<TopK> ReadTopK(const Operands& in);
absl::StatusOr<Dim> ReadTopKCount(const Operands& in);

// CumSum and CumProd.
struct Cumulation {
  int axis = 0;
  bool exclusive = false;
  bool reverse = false;
};
absl::StatusOr<Cumulation> ReadCumulation(const Operands& in);

}  // namespace onnxopt

#endif  // ONNXOPT_IR_OPS_REDUCE_H_
