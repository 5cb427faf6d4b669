// Replacing nodes with their results, within limits on growth, memory and work.
#ifndef ONNXOPT_PASSES_SIMPLIFY_FOLD_CONSTANTS_H_
#define ONNXOPT_PASSES_SIMPLIFY_FOLD_CONSTANTS_H_

#include "passes/simplify/rewrites.h"

namespace onnxopt {

// Serves one sweep over a model. Its folds share a budget of work, which is linear in the weights.
class ConstantFolder {
 public:
  ConstantFolder(Rewriter& r, WeightBudget& budget);

  // Replaces one node with constants, if it can be computed within the limits.
  bool Fold(Node& node);

 private:
  Rewriter& r_;
  WeightBudget& budget_;
  double steps_left_;
};

// Whether another runtime could compute other results from these constant operands.
bool ResultsAreDisputed(const Operands& in, absl::Span<const Tensor> results);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_SIMPLIFY_FOLD_CONSTANTS_H_
