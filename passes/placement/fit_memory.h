#ifndef ONNXOPT_PASSES_PLACEMENT_FIT_MEMORY_H_
#define ONNXOPT_PASSES_PLACEMENT_FIT_MEMORY_H_

#include "absl/status/statusor.h"
#include "passes/placement/placer.h"

namespace onnxopt {

// A placement whose GPU weights and arena take at most Options::gpu_memory once the rest of the
// default pipeline has run. Fails with the shortfall when there is none. Leaves any plan in
// `model`.
absl::StatusOr<Placer::Solution> FitGpuMemory(const Placer& placer, Model& model,
                                              PassContext& context);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_PLACEMENT_FIT_MEMORY_H_
