// Memory for sizes that are known only at run time.
#ifndef ONNXOPT_RUNTIME_DEVICE_CACHING_ALLOCATOR_H_
#define ONNXOPT_RUNTIME_DEVICE_CACHING_ALLOCATOR_H_

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "runtime/device/device.h"

namespace onnxopt {

// Takes segments from the device and hands out blocks of them, best fit first, splitting what is
// too large and merging free neighbours. A block that is given back while streams still use it
// serves the same stream at once, since a stream runs in order, and anyone else after an event.
class CachingAllocator : public std::enable_shared_from_this<CachingAllocator> {
  struct Block;

 public:
  // Gives its block back when destroyed. It keeps the allocator alive.
  class Lease {
   public:
    Lease(std::shared_ptr<CachingAllocator> allocator, Block* block)
        : allocator_(std::move(allocator)), block_(block) {}
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease() { allocator_->Release(block_, streams_, lent_); }

    void* data() const;
    // Work on `stream` uses the block.
    void UseOn(StreamHandle stream);
    // Likewise for a caller's stream, which may be destroyed or captured once the lease has ended.
    void LendTo(StreamHandle stream) {
      UseOn(stream);
      lent_ = true;
    }
    // The holder will keep the lease until all work that uses it has finished.
    void Settle() { streams_.clear(); }

   private:
    std::shared_ptr<CachingAllocator> allocator_;
    Block* block_;
    absl::InlinedVector<StreamHandle, 2> streams_;
    bool lent_ = false;
  };

  struct Stats {
    int64_t leased_bytes = 0;
    int64_t peak_leased_bytes = 0;
    int64_t reserved_bytes = 0;  // Held from the device.
    int64_t allocations = 0;
    int64_t device_allocations = 0;
    int64_t retries = 0;  // Times that memory ran out and cached segments were released.
  };

  // Create it with std::make_shared. `cap` limits the reserved bytes.
  CachingAllocator(std::shared_ptr<Device> device, Space space,
                   std::optional<int64_t> cap = std::nullopt, int gpu = 0);
  ~CachingAllocator();

  // A block that work on `stream` writes first; with no stream, anyone may at once.
  absl::StatusOr<std::shared_ptr<Lease>> Allocate(int64_t bytes, StreamHandle stream);
  // Exactly `bytes` from the device, under the same cap, and given back to it when released.
  absl::StatusOr<std::shared_ptr<void>> AllocateWhole(int64_t bytes);

  // Lets go of every event. Call it before destroying a stream on which blocks were used.
  void AwaitReleasedBlocks();

  Stats stats() const;

 private:
  using FreeList = std::multimap<int64_t, Block*>;
  struct Fence;

  struct Block {
    std::byte* data = nullptr;
    int64_t bytes = 0;
    Block* before = nullptr;  // Its neighbours in its segment.
    Block* after = nullptr;
    FreeList* list = nullptr;  // Null while it is leased.
    FreeList::iterator position;
    std::vector<std::shared_ptr<Fence>> fences;  // What must pass before anyone may have it.
  };

  void Release(Block* block, absl::Span<const StreamHandle> streams, bool lent);
  // The rest need the mutex held.
  absl::Status AddFence(Block& block, StreamHandle stream, bool lent);
  static void Insert(FreeList& list, Block* block);
  static void Remove(Block* block);
  static Block* Take(FreeList& list, int64_t bytes);
  void MakeReady(Block* block);
  absl::Status Collect(bool wait);
  void ReleaseIdleSegments();
  absl::StatusOr<void*> Reserve(int64_t bytes);
  absl::StatusOr<void*> ReserveOrMakeRoom(int64_t bytes);
  absl::StatusOr<Block*> Grow(int64_t bytes);

  const std::shared_ptr<Device> device_;
  const Space space_;
  const std::optional<int64_t> cap_;
  const int gpu_;

  mutable std::mutex mutex_;
  FreeList ready_;
  std::map<StreamHandle, FreeList> fenced_;  // By their one stream; under null, those of several.
  std::vector<EventHandle> spare_events_;
  StreamHandle relay_ =
      nullptr;  // Waits for callers' streams, and bears the events in their place.
  Stats stats_;
};

}  // namespace onnxopt

#endif  // ONNXOPT_RUNTIME_DEVICE_CACHING_ALLOCATOR_H_
