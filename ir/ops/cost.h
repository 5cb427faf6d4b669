// What a node has to do, in units that no device decides.
#ifndef ONNXOPT_IR_OPS_COST_H_
#define ONNXOPT_IR_OPS_COST_H_

#include <cstdint>

#include "absl/types/span.h"
#include "onnxopt/graph.h"
#include "onnxopt/shapes.h"

namespace onnxopt {

class Operands;

// What stands in for sizes that are not known.
struct SizeGuesses {
  int64_t first_axis = 1;    // A dynamic first axis of a model's input: most often the batch.
  int64_t other_axis = 128;  // Any other dynamic input axis.
  int64_t unknown = 64;      // A size that depends on data.
  int64_t unranked = 4096;   // The elements of a tensor of unknown rank.
};

struct Work {
  double flops = 0;  // A multiply-add counts as two, a transcendental function as several.
  double bytes = 0;  // Read and written, each once.
  // The flops are those of matrix products or convolutions, which run near a device's peak.
  bool dense = false;
  int steps = 1;  // Stages that cannot overlap: the time steps of a recurrent operator.
};

// Nothing for views, Shape, Size, and the If, Loop or Scan itself. A call of a local function has
// the flops of its body; a fused one moves only the bytes of its own inputs and outputs.
Work EstimateWork(const Node& node, const Shapes& shapes, const SizeGuesses& guesses = {});

// The most that computing a node on the host may take. It errs high, where Work aims at the mean.
struct Demand {
  double steps = 0;  // A step is about one scalar operation.
  double scratch_bytes = 0;
};
// `in` and `results` must have constant sizes; strings' lengths count where `in` has the constants.
// The steps are infinite where the elements, and not the sizes, decide them.
Demand BoundDemand(const Operands& in, absl::Span<const Fact> results);

double EstimateSize(const Dim& dim, const SizeGuesses& guesses = {});
double EstimateElements(const Fact& fact, const SizeGuesses& guesses = {});
double EstimateBytes(const Fact& fact, const SizeGuesses& guesses = {});

}  // namespace onnxopt

#endif  // ONNXOPT_IR_OPS_COST_H_
