// Fewer launches for dynamically quantised products that have been cured. With few rows, launches
// take nearly all of their time.
#ifndef ONNXOPT_PASSES_CURES_LAUNCHES_H_
#define ONNXOPT_PASSES_CURES_LAUNCHES_H_

#include "onnxopt/pass.h"
#include "onnxopt/target.h"

namespace onnxopt {

// The model must have been simplified since. No result changes, but for the sign of a zero.
absl::Status SaveLaunches(Model& model, const TargetSet& targets, PassContext& context);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_CURES_LAUNCHES_H_
