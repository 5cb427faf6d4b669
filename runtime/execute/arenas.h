#ifndef ONNXOPT_RUNTIME_EXECUTE_ARENAS_H_
#define ONNXOPT_RUNTIME_EXECUTE_ARENAS_H_

#include <memory>
#include <mutex>
#include <vector>

#include "runtime/device/caching_allocator.h"

namespace onnxopt {

class Arena {
 public:
  std::byte* data() const { return static_cast<std::byte*>(memory_.get()); }
  int64_t bytes() const { return bytes_; }
  bool Holds(const void* address) const;
  // Its contents are lost. Unless `exactly`, one that grows again gets some room to spare.
  absl::Status Grow(int64_t needed, CachingAllocator& allocator, bool exactly);

 private:
  std::shared_ptr<void> memory_;
  int64_t bytes_ = 0;
};

// An arena on each GPU. Under a memory limit several runs in flight may share them, and take turns:
// the host issues one run at a time, and each GPU begins its part of a run when it has finished its
// part of the one before. So runs still overlap across GPUs.
class GpuArenas {
 public:
  static absl::StatusOr<std::shared_ptr<GpuArenas>> Create(std::shared_ptr<Device> device, int gpus,
                                                           bool takes_turns);
  GpuArenas(std::shared_ptr<Device> device, int gpus) : device_(std::move(device)), arenas_(gpus) {}
  GpuArenas(const GpuArenas&) = delete;
  GpuArenas& operator=(const GpuArenas&) = delete;
  ~GpuArenas();

  const Arena& operator[](int gpu) const { return arenas_[gpu]; }
  bool takes_turns() const { return !last_uses_.empty(); }
  // All that follows needs it.
  std::unique_lock<std::mutex> TakeTurn() {
    return takes_turns() ? std::unique_lock(mutex_) : std::unique_lock<std::mutex>();
  }

  // Waits for earlier runs if it must.
  absl::Status Grow(int gpu, int64_t needed, CachingAllocator& allocator);
  uint64_t moves() const { return moves_; }  // How often one has changed its address.

  // Makes `stream` follow the earlier runs' use of that GPU's arena, or be the end of this run's.
  absl::Status Begin(int gpu, StreamHandle stream) const;
  absl::Status End(int gpu, StreamHandle stream) const;

 private:
  const std::shared_ptr<Device> device_;
  std::vector<Arena> arenas_;
  std::vector<EventHandle> last_uses_;
  std::mutex mutex_;
  uint64_t moves_ = 0;
};

}  // namespace onnxopt

#endif  // ONNXOPT_RUNTIME_EXECUTE_ARENAS_H_
