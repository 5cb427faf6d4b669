// Which passes run by default.
#ifndef ONNXOPT_PASSES_MANAGER_LOWER_H_
#define ONNXOPT_PASSES_MANAGER_LOWER_H_

#include "onnxopt/pass.h"

namespace onnxopt {

// The pipeline that Lower runs on `model`.
absl::StatusOr<Pipeline> LoweringPipeline(const Model& model, PassContext& context);

// What prepares a plain model to run on the CPU with no plan: of the passes before placement, the
// user's and those that serve no target.
absl::StatusOr<Pipeline> HostPipeline(const PassContext& context);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_MANAGER_LOWER_H_
