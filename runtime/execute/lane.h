// All that one run in flight owns. A session keeps idle lanes and uses them again.
#ifndef ONNXOPT_RUNTIME_EXECUTE_LANE_H_
#define ONNXOPT_RUNTIME_EXECUTE_LANE_H_

#include <array>
#include <list>
#include <memory>
#include <utility>
#include <vector>

#include "runtime/device/caching_allocator.h"
#include "runtime/device/streams.h"
#include "runtime/execute/item_list.h"
#include "runtime/execute/schedule.h"

namespace onnxopt {

using Allocators = std::array<std::shared_ptr<CachingAllocator>, 3>;  // By Space.

// A value in a run.
struct Slot {
  Datum datum;
  CachingAllocator::Lease* lease = nullptr;  // Set when this run may release the tensor's memory.
  const Value* value = nullptr;              // These two serve audits: see AuditedRange.
  uint64_t version = 0;
  ItemList items = {};  // Those of a sequence, which Lane::Set moves here from `datum`.

  // The value as a kernel or a caller sees it. Takes time in proportion to a sequence's length.
  Datum Whole() const {
    Datum whole = datum;
    items.AppendTo(whole.items);
    return whole;
  }
};

using SavedSlots = std::vector<std::pair<const Value*, Slot>>;

struct StepState {
  std::vector<std::pair<DType, Dims>> operands;  // What `kernel` was made for, if they can change.
  std::unique_ptr<KernelState> kernel;
};

// A segment as a captured graph.
struct Replay {
  std::shared_ptr<void> graph;  // Null when capture failed.
  SavedSlots results;           // What it writes that later steps need.
  std::vector<int> events;      // Those of its steps that later steps wait for.
};

// The replays for one set of addresses of the caller's memory.
struct Recording {
  std::vector<const void*> addresses;
  std::vector<Replay> replays;  // By segment, from the second run on.
  bool has_run = false;
};

// What a lane remembers of one schedule.
struct Instance {
  std::shared_ptr<const Schedule> schedule;  // Null where nothing is known before the run.
  std::vector<StepState> steps;
  std::optional<SavedSlots> kept;   // Results of Lifetime::kBinding, after a run that succeeded.
  std::list<Recording> recordings;  // The most recently used first.
};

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
  void Set(const Value& value, Slot contents);
  // Empties every slot that was set.
  void Clear();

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
  std::vector<Slot> slots_;
  std::vector<int> used_slots_;
  std::vector<bool> is_used_;
};

}  // namespace onnxopt

#endif  // ONNXOPT_RUNTIME_EXECUTE_LANE_H_
