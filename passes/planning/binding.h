// Sizes and offsets for one set of input shapes, or for all in a range.
#ifndef ONNXOPT_PASSES_PLANNING_BINDING_H_
#define ONNXOPT_PASSES_PLANNING_BINDING_H_

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "ir/support/parts.h"
#include "onnxopt/graph.h"
#include "onnxopt/shapes.h"

namespace onnxopt {

inline constexpr int64_t kArenaAlignment = 256;
inline constexpr int kMaxStreams = 64;

// What a buffer takes beside others in one allocation.
inline int64_t AlignedBytes(int64_t bytes) {
  return PartsOf(bytes, kArenaAlignment) * kArenaAlignment;
}

// The number of an arena: the host's, the pinned one, and then each GPU's.
constexpr int ArenaOf(Space space, int gpu = 0) {
  return static_cast<int>(space) + (space == Space::kGpu ? gpu : 0);
}
constexpr Space SpaceOfArena(int arena) { return std::min(static_cast<Space>(arena), Space::kGpu); }
constexpr int GpuOfArena(int arena) { return std::max(arena - ArenaOf(Space::kGpu), 0); }
inline int CountArenas(const Model& model) { return ArenaOf(Space::kGpu, model.plan.gpus); }

// The GPU that each stream serves, for all that have a node or a workspace. An idle one has the
// first.
std::vector<int> GpusOfStreams(const Model& model);

// Where one value's bytes are. An alias has the space and offset of what it aliases, so a view of
// a weight or of the caller's memory has no offset.
struct Buffer {
  Space space = Space::kHost;     // Pinned for a host value that a copy reads or writes.
  std::optional<int64_t> bytes;   // Empty where the size is unknown.
  std::optional<int64_t> offset;  // In the arena of `space`; empty where it has no planned place.
  int gpu = 0;

  int arena() const { return ArenaOf(space, gpu); }
};

struct MemoryUse {
  int64_t arena_bytes = 0;
  int64_t lower_bound_bytes = 0;
  int64_t unshared_bytes = 0;   // If every value with an offset had bytes of its own.
  int64_t weight_bytes = 0;     // Those that are streamed are in the arena instead.
  int64_t workspace_bytes = 0;  // A part of the first three.
};

struct Binding {
  std::shared_ptr<const Shapes> shapes;
  bool is_range = false;  // Those are InferRange's, and each buffer has room for its most bytes.
  // By Value::id(). An input of the main graph is the caller's and has no offset, unless it is
  // uploaded: then its buffer is the pinned staging, which the runtime fills before the first node.
  std::vector<Buffer> buffers;
  std::vector<int64_t> workspace_offsets;  // For each stream, in its GPU's arena.
  std::vector<MemoryUse> memory;           // By arena.

  // What the facts say that the value needs.
  std::optional<int64_t> NeededBytes(const Value& value) const;
  const Buffer& operator[](const Value& value) const { return buffers[value.id()]; }
  const MemoryUse& operator[](Space space) const { return memory[static_cast<int>(space)]; }
};

// Holds what is the same for every binding of a plan. Its methods may be called from many threads.
class Binder {
 public:
  enum class Effort : uint8_t { kQuick, kThorough };

  // `model` must be at Stage::kPlanned, and outlive the binder unchanged.
  static absl::StatusOr<std::unique_ptr<Binder>> Create(const Model& model);
  virtual ~Binder() = default;

  // Packs the arenas for these shapes.
  virtual absl::StatusOr<Binding> Bind(std::shared_ptr<const Shapes> shapes, Effort effort,
                                       bool is_range = false) const = 0;
  // The offsets that stand in the model, as they are. `shapes` is from ShapesOfPlan.
  virtual absl::StatusOr<Binding> Recorded(std::shared_ptr<const Shapes> shapes) const = 0;
};

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_PLANNING_BINDING_H_
