// All the GPU memory that a run of a plan needs: what --gpu-memory limits.
#ifndef ONNXOPT_PASSES_PLANNING_FOOTPRINT_H_
#define ONNXOPT_PASSES_PLANNING_FOOTPRINT_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "onnxopt/analyses.h"
#include "onnxopt/graph.h"
#include "passes/planning/binding.h"

namespace onnxopt {

struct GpuFootprint {
  // For each GPU. `binding` is the recorded one. With `is_own`, this project's runtime will run the
  // plan. Fails, naming the node and the way out, when a buffer has no bound.
  static absl::StatusOr<std::vector<GpuFootprint>> Of(const Model& model, const Binding& binding,
                                                      bool is_own);
  // The same at the offsets that stand in the model.
  static absl::StatusOr<std::vector<GpuFootprint>> Of(const Model& model, Analyses& analyses,
                                                      bool is_own);

  int64_t weight_bytes = 0;  // Those that are resident.
  int64_t arena_bytes = 0;
  // At most: buffers that are sized at run time, inputs, outputs and state that are on the GPU,
  // kernels' own copies of weights, and what the driver takes for them all.
  int64_t other_bytes = 0;
  int64_t driver_bytes = 0;  // The last of those.

  int64_t total() const { return weight_bytes + arena_bytes + other_bytes; }
  // About what it must shed to fit. The driver's share shrinks with the rest.
  int64_t ExcessOver(int64_t limit) const;
};

// The --gpu-memory that a plan was made for.
std::optional<int64_t> MemoryLimitOf(const ModelPlan& plan);

// The most that one conversation holds of a pair of the state, in one buffer. Empty if unbounded.
std::optional<int64_t> MostStateBytes(const Model& model, const StatePair& pair,
                                      const Shapes& shapes);

// What the runtime's allocator takes for a buffer outside the arena. There are eight classes to
// each power of two, so that a slowly growing tensor keeps fitting its last block.
int64_t AllocatedBytes(int64_t bytes);
// A GPU's driver hands out memory in such blocks, and so does that allocator.
inline constexpr int64_t kGpuBlockBytes = int64_t{2} << 20;

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_PLANNING_FOOTPRINT_H_
