// All that one run in flight owns. A session keeps idle lanes and uses them again.
#ifndef ONNXOPT_RUNTIME_EXECUTE_LANE_H_
#define ONNXOPT_RUNTIME_EXECUTE_LANE_H_

#include <array>
#include <list>
#include <memory>
#include <utility>
#include <vector>

#include "runtime/device/streams.h"
#include "runtime/execute/instance.h"

namespace onnxopt {

using Allocators = std::array<std::shared_ptr<CachingAllocator>, 3>;  // By Space.

class Lane {
 public:
  // With no allocators, host memory comes from the heap.
  static absl::StatusOr<std::unique_ptr<Lane>> Create(const Program& program,
                                                      std::shared_ptr<Device> device,
                                                      Allocators allocators);
  ~Lane();

  // Grows the arenas to fit `schedule`, and keeps at most `limit` instances. The lane must be idle.
  absl::StatusOr<Instance*> Prepare(const std::shared_ptr<const Schedule>& schedule, int limit);

  std::byte* arena(Space space) const {
    return static_cast<std::byte*>(arenas_[static_cast<int>(space)].get());
  }
  int64_t arena_bytes(Space space) const { return arena_bytes_[static_cast<int>(space)]; }
  bool InArena(const Tensor& tensor) const;
  // From the caching allocator, for first use on `stream`.
  absl::StatusOr<Slot> Allocate(DType dtype, absl::Span<const int64_t> dims, Space space,
                                int stream) const;

  int32_t* fault_flag() const { return static_cast<int32_t*>(fault_flag_.get()); }
  // The first failure of the GPU work that has finished, which is then forgotten.
  absl::Status TakeFailure();

  // Where work is issued: between the next two calls, to streams that only one capture uses.
  Streams& streams() const { return is_capturing() ? *capture_streams_ : *streams_; }
  absl::Status OpenCaptureStreams();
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
  const Program* program_ = nullptr;
  Allocators allocators_;
  std::array<std::shared_ptr<void>, 3> arenas_;
  std::array<int64_t, 3> arena_bytes_ = {};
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
