// What a node has to do, in units that no device decides.
#ifndef ONNXOPT_COST_H_
#define ONNXOPT_COST_H_

#include <cstdint>

#include "absl/types/span.h"
#include "onnxopt/graph.h"
#include "onnxopt/shapes.h"

namespace onnxopt {

class Operands;

// What stands in for sizes that are not known.
inline constexpr int64_t kGuessedFirstAxis = 1;    // Of a model's input: most often the batch.
inline constexpr int64_t kGuessedOtherAxis = 128;  // Any other dynamic input axis.
inline constexpr int64_t kGuessedSize = 64;        // A size that depends on data.
inline constexpr int64_t kGuessedElements = 4096;  // Of a tensor of unknown rank.

struct Work {
  double flops = 0;  // A multiply-add counts as two, a transcendental function as several.
  double bytes = 0;  // Read and written, each once.
  // The flops are those of matrix products or convolutions, which run near a device's peak.
  bool dense = false;
  int steps = 1;  // Stages that cannot overlap: the time steps of a recurrent operator.
};

// Nothing for views, Shape, Size, and the If, Loop or Scan itself. A call of a local function has
// the flops of its body; a fused one moves only the bytes of its own inputs and outputs.
Work EstimateWork(const Node& node, const Shapes& shapes);

// The most that computing a node on the host may take. It errs high, where Work aims at the mean.
struct Demand {
  double steps = 0;  // A step is about one scalar operation.
  double scratch_bytes = 0;
};
// `in` and `results` must have constant sizes; strings' lengths count where `in` has the constants.
// The steps are infinite where the elements, and not the sizes, decide them.
Demand BoundDemand(const Operands& in, absl::Span<const Fact> results);

double EstimateSize(const Dim& dim);
double EstimateAxis(const Fact& fact, int axis);  // A negative axis counts from the end.
double EstimateProduct(absl::Span<const Dim> dims);
double EstimateElements(const Fact& fact);
double EstimateBytes(const Fact& fact);
// The elements from `first_axis` on with each empty axis taken as 1, since a kernel may walk the
// others.
double Extent(const Fact& fact, size_t first_axis = 0);

}  // namespace onnxopt

#endif  // ONNXOPT_COST_H_
