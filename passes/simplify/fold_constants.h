// Replacing nodes with their results, within limits on growth, memory and work.
#ifndef ONNXOPT_PASSES_SIMPLIFY_FOLD_CONSTANTS_H_
#define ONNXOPT_PASSES_SIMPLIFY_FOLD_CONSTANTS_H_

#include "passes/simplify/rewriter.h"

namespace onnxopt {

// Serves one sweep over a model. Its folds share a budget of work, which is linear in the weights.
class ConstantFolder {
 public:
  explicit ConstantFolder(Rewriter& rewriter);

  // Replaces one node with constants, if it can be computed within the limits.
  bool Fold(Node& node);

 private:
  Rewriter& rewriter_;
  double steps_left_;
};

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_SIMPLIFY_FOLD_CONSTANTS_H_
