#ifndef ONNXOPT_PASSES_PLACEMENT_FIT_MEMORY_H_
#define ONNXOPT_PASSES_PLACEMENT_FIT_MEMORY_H_

#include "absl/status/statusor.h"
#include "passes/placement/placer.h"

namespace onnxopt {

// A placement whose GpuFootprint is at most Options::gpu_memory on each GPU, once the rest of the
// pipeline has run. Fails with the shortfall when there is none, and when a size has no bound.
// Leaves any plan in `model`.
absl::StatusOr<Placer::Solution> FitGpuMemory(const Placer& placer, const TargetSet& targets,
                                              Model& model, PassContext& context);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_PLACEMENT_FIT_MEMORY_H_
