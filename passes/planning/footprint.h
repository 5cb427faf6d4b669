// All the GPU memory that a run of a plan needs: what --gpu-memory limits.
#ifndef ONNXOPT_PASSES_PLANNING_FOOTPRINT_H_
#define ONNXOPT_PASSES_PLANNING_FOOTPRINT_H_

#include <cstdint>

#include "absl/status/statusor.h"
#include "onnxopt/graph.h"
#include "passes/planning/binding.h"

namespace onnxopt {

struct GpuFootprint {
  // `binding` is the recorded one. With `repacks`, kernels hold weights as this project's do.
  // Fails, naming the node and the way out, when a buffer has no bound.
  static absl::StatusOr<GpuFootprint> Of(const Model& model, const Binding& binding, bool repacks);

  int64_t planned_bytes = 0;  // The weights and the arena.
  // At most: buffers that are sized at run time, inputs that the caller keeps on the GPU, and
  // further copies of shared weights.
  int64_t other_bytes = 0;

  int64_t total() const { return planned_bytes + other_bytes; }
};

// What the runtime's allocator takes for a buffer outside the arena. There are eight classes to
// each power of two, so that a slowly growing tensor keeps fitting its last block.
int64_t AllocatedBytes(int64_t bytes);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_PLANNING_FOOTPRINT_H_
