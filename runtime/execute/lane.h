// All that one run in flight owns. A session keeps idle lanes and uses them again.
#ifndef ONNXOPT_RUNTIME_EXECUTE_LANE_H_
#define ONNXOPT_RUNTIME_EXECUTE_LANE_H_

#include <array>
#include <list>
#include <memory>
#include <utility>
#include <vector>

#include "runtime/device/streams.h"
#include "runtime/execute/arenas.h"
#include "runtime/execute/instance.h"

namespace onnxopt {

using Allocators = std::vector<std::shared_ptr<CachingAllocator>>;  // By arena: see ArenaOf.

class Lane {
 public:
  // With no allocators, host memory comes from the heap.
  static absl::StatusOr<std::unique_ptr<Lane>> Create(const Program& program,
                                                      std::shared_ptr<Device> device,
                                                      Allocators allocators,
                                                      std::shared_ptr<GpuArenas> gpu_arenas);
  ~Lane();

  // Grows the arenas to fit `schedule`, and keeps at most `limit` instances. The lane must be idle,
  // and have its turn.
  absl::StatusOr<Instance*> Prepare(const std::shared_ptr<const Schedule>& schedule, int limit);

  const Arena& arena(Space space, int gpu) const {
    return space == Space::kGpu ? (*gpu_arenas_)[gpu] : host_arenas_[ArenaOf(space)];
  }
  // Null for a value with no offset.
  std::byte* AddressOf(const Place& place) const {
    return place.offset ? arena(place.space, place.gpu).data() + *place.offset : nullptr;
  }
  int64_t arena_bytes(Space space) const;  // Of all GPUs together.
  const std::shared_ptr<GpuArenas>& gpu_arenas() const { return gpu_arenas_; }
  bool InArena(const Tensor& tensor) const;
  // From the caching allocator, for first use on `stream`.
  absl::StatusOr<Slot> Allocate(DType dtype, absl::Span<const int64_t> dims, Space space,
                                int stream, int gpu = 0) const;

  const Program& program() const { return *program_; }
  int32_t* fault_flag() const { return static_cast<int32_t*>(fault_flag_.get()); }
  // The first failure of the GPU work that has finished, which is then forgotten.
  absl::Status TakeFailure();

  // Where work is issued: between the next two calls, to streams that only one capture uses.
  Streams& streams() const { return is_capturing() ? *capture_streams_ : *streams_; }
  absl::Status OpenCaptureStreams(int origin);
  void CloseCaptureStreams() { capture_streams_ = nullptr; }
  bool is_capturing() const { return capture_streams_ != nullptr; }
  StreamHandle handle(int stream) const {
    return stream == kHostStream ? nullptr : streams().handle(stream);
  }
  // Work on the GPU's `stream` uses the slot's memory.
  void UseOn(const Slot& slot, int stream) const {
    if (slot.lease != nullptr) slot.lease->UseOn(streams_->handle(stream));
  }

  Slot& slot(const Value& value) { return slots_[value.id()]; }
  const Slot& slot(const Value& value) const { return slots_[value.id()]; }
  void Set(const Value& value, Slot contents);
  // Empties every slot that was set.
  void Clear();
  // Holds what queued work may still use, until the lane is next prepared.
  void Retire(std::shared_ptr<void> object) { retired_.push_back(std::move(object)); }

  std::optional<SavedSlots> kept;  // Results of Lifetime::kSession, after a run that succeeded.

 private:
  absl::Status GrowArenas(const Binding& binding);

  const Program* program_ = nullptr;
  Allocators allocators_;
  std::array<Arena, 2> host_arenas_;
  std::shared_ptr<GpuArenas> gpu_arenas_;
  uint64_t gpu_moves_ = 0;  // Of those, when the recordings were made.
  std::shared_ptr<void> fault_flag_;
  std::shared_ptr<Device> device_;
  std::unique_ptr<Streams> streams_;  // Null for an unplanned program.
  std::unique_ptr<Streams> capture_streams_;
  std::list<Instance> instances_;  // The most recently used first.
  std::vector<std::shared_ptr<void>> retired_;
  std::vector<Slot> slots_;
  std::vector<int> used_slots_;
  std::vector<bool> is_used_;
};

}  // namespace onnxopt

#endif  // ONNXOPT_RUNTIME_EXECUTE_LANE_H_
