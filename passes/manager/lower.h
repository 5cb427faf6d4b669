#ifndef ONNXOPT_PASSES_MANAGER_LOWER_H_
#define ONNXOPT_PASSES_MANAGER_LOWER_H_

#include "onnxopt/pass.h"

namespace onnxopt {

bool IsLoweredWith(const Model& model, const Options& options);

// The pipeline that Lower runs on `model`.
absl::StatusOr<Pipeline> LoweringPipeline(const Model& model, const Options& options,
                                          const PassRegistry& registry);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_MANAGER_LOWER_H_
