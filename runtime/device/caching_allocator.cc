#include "runtime/device/caching_allocator.h"

#include <algorithm>

#include "ir/support/text.h"
#include "onnxopt/status.h"
#include "passes/planning/footprint.h"

namespace onnxopt {
namespace {

constexpr int64_t kLargestRequest = int64_t{1} << 56;

}  // namespace

// The parts of a split block share it. It is destroyed with the mutex held.
struct CachingAllocator::Fence {
  Fence(CachingAllocator& owner, EventHandle recorded) : allocator(owner), event(recorded) {}
  ~Fence() { allocator.spare_events_.push_back(event); }

  CachingAllocator& allocator;
  EventHandle event;
};

void* CachingAllocator::Lease::data() const { return block_->data; }

void CachingAllocator::Lease::UseOn(StreamHandle stream) {
  if (stream != nullptr && std::ranges::find(streams_, stream) == streams_.end()) {
    streams_.push_back(stream);
  }
}

CachingAllocator::CachingAllocator(std::shared_ptr<Device> device, Space space,
                                   std::optional<int64_t> cap, int gpu)
    : device_(std::move(device)), space_(space), cap_(cap), gpu_(gpu) {}

CachingAllocator::~CachingAllocator() {
  device_->Activate().IgnoreError();
  AwaitReleasedBlocks();
  ReleaseIdleSegments();
  if (relay_ != nullptr) device_->DestroyStream(relay_);
  for (EventHandle event : spare_events_) device_->DestroyEvent(event);
}

void CachingAllocator::Insert(FreeList& list, Block* block) {
  block->list = &list;
  block->position = list.emplace(block->bytes, block);
}

void CachingAllocator::Remove(Block* block) {
  std::exchange(block->list, nullptr)->erase(block->position);
}

CachingAllocator::Block* CachingAllocator::Take(FreeList& list, int64_t bytes) {
  const auto found = list.lower_bound(bytes);
  if (found == list.end()) return nullptr;
  Block* block = found->second;
  Remove(block);
  if (block->bytes > bytes) {
    auto* rest = new Block{.data = block->data + bytes,
                           .bytes = block->bytes - bytes,
                           .before = block,
                           .after = block->after,
                           .fences = block->fences};
    if (rest->after != nullptr) rest->after->before = rest;
    block->after = rest;
    block->bytes = bytes;
    Insert(list, rest);
  }
  block->fences.clear();
  return block;
}

void CachingAllocator::MakeReady(Block* block) {
  block->fences.clear();
  const auto absorb_next = [](Block* first) {
    const Block* second = first->after;
    first->bytes += second->bytes;
    first->after = second->after;
    if (first->after != nullptr) first->after->before = first;
    delete second;
  };
  if (block->after != nullptr && block->after->list == &ready_) {
    Remove(block->after);
    absorb_next(block);
  }
  if (block->before != nullptr && block->before->list == &ready_) {
    block = block->before;
    Remove(block);
    absorb_next(block);
  }
  Insert(ready_, block);
}

absl::Status CachingAllocator::Collect(bool wait) {
  for (auto& [stream, list] : fenced_) {
    for (auto entry = list.begin(); entry != list.end();) {
      Block* block = (entry++)->second;
      bool passed = true;
      for (const std::shared_ptr<Fence>& fence : block->fences) {
        if (wait) RETURN_IF_ERROR(device_->HostWait(fence->event));
        passed = passed && (wait || device_->IsDone(fence->event));
      }
      if (!passed) continue;
      Remove(block);
      MakeReady(block);
    }
  }
  return absl::OkStatus();
}

void CachingAllocator::ReleaseIdleSegments() {
  for (auto entry = ready_.begin(); entry != ready_.end();) {
    Block* block = (entry++)->second;
    if (block->before != nullptr || block->after != nullptr) continue;
    Remove(block);
    device_->Free(space_, block->data);
    stats_.reserved_bytes -= block->bytes;
    delete block;
  }
}

absl::StatusOr<void*> CachingAllocator::Reserve(int64_t bytes) {
  if (cap_ && bytes > *cap_ - stats_.reserved_bytes) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "out of memory: ", FormatBytes(bytes), " more are needed, with ",
        FormatBytes(stats_.reserved_bytes), " in use of a limit of ", FormatBytes(*cap_)));
  }
  ASSIGN_OR_RETURN(void* data, space_ == Space::kGpu ? device_->AllocateOn(gpu_, bytes)
                                                     : device_->Allocate(space_, bytes));
  stats_.reserved_bytes += bytes;
  ++stats_.device_allocations;
  return data;
}

absl::StatusOr<void*> CachingAllocator::ReserveOrMakeRoom(int64_t bytes) {
  absl::StatusOr<void*> data = Reserve(bytes);
  if (!absl::IsResourceExhausted(data.status())) return data;
  ++stats_.retries;
  RETURN_IF_ERROR(Collect(/*wait=*/true));
  ReleaseIdleSegments();
  return Reserve(bytes);
}

absl::StatusOr<CachingAllocator::Block*> CachingAllocator::Grow(int64_t bytes) {
  int64_t segment = std::max(bytes, kGpuBlockBytes);
  // Segments that are idle now are all too small. Keeping them would let a growing tensor pile up
  // one of every class, but freeing is slow, so they go only once they outweigh what is in use.
  if (stats_.reserved_bytes > 4 * (stats_.leased_bytes + segment) &&
      stats_.reserved_bytes > 2 * stats_.peak_leased_bytes) {
    ReleaseIdleSegments();
  }
  absl::StatusOr<void*> data = Reserve(segment);
  if (absl::IsResourceExhausted(data.status())) {
    RETURN_IF_ERROR(Collect(/*wait=*/true));
    if (Block* block = Take(ready_, bytes)) return block;
    segment = bytes;
    data = ReserveOrMakeRoom(segment);
  }
  RETURN_IF_ERROR(data.status());
  Insert(ready_, new Block{.data = static_cast<std::byte*>(*data), .bytes = segment});
  return Take(ready_, bytes);
}

absl::StatusOr<std::shared_ptr<CachingAllocator::Lease>> CachingAllocator::Allocate(
    int64_t bytes, StreamHandle stream) {
  if (bytes > kLargestRequest) {
    return absl::ResourceExhaustedError("out of memory: " + FormatBytes(bytes) + " are needed");
  }
  bytes = AllocatedBytes(bytes);
  Block* block = nullptr;
  {
    const std::lock_guard lock(mutex_);
    if (stream != nullptr) block = Take(fenced_[stream], bytes);
    if (block == nullptr) block = Take(ready_, bytes);
    if (block == nullptr) {
      RETURN_IF_ERROR(Collect(/*wait=*/false));
      block = Take(ready_, bytes);
    }
    if (block == nullptr) {
      ASSIGN_OR_RETURN(block, Grow(bytes));
    }
    ++stats_.allocations;
    stats_.leased_bytes += bytes;
    stats_.peak_leased_bytes = std::max(stats_.peak_leased_bytes, stats_.leased_bytes);
  }
  auto lease = std::make_shared<Lease>(shared_from_this(), block);
  lease->UseOn(stream);
  return lease;
}

absl::StatusOr<std::shared_ptr<void>> CachingAllocator::AllocateWhole(int64_t bytes) {
  const std::lock_guard lock(mutex_);
  ASSIGN_OR_RETURN(void* data, ReserveOrMakeRoom(bytes));
  stats_.leased_bytes += bytes;
  return std::shared_ptr<void>(data, [self = shared_from_this(), bytes](void* freed) {
    const std::lock_guard relock(self->mutex_);
    self->device_->Activate().IgnoreError();
    self->device_->Free(self->space_, freed);
    self->stats_.reserved_bytes -= bytes;
    self->stats_.leased_bytes -= bytes;
  });
}

absl::Status CachingAllocator::AddFence(Block& block, StreamHandle stream, bool lent) {
  if (spare_events_.empty()) {
    ASSIGN_OR_RETURN(EventHandle event, device_->CreateEvent(/*timed=*/false));
    spare_events_.push_back(event);
  }
  EventHandle event = spare_events_.back();
  RETURN_IF_ERROR(device_->Record(event, stream));
  if (lent) {
    if (relay_ == nullptr) {
      ASSIGN_OR_RETURN(relay_, device_->CreateStreamOn(gpu_));
    }
    RETURN_IF_ERROR(device_->StreamWait(relay_, event));
    RETURN_IF_ERROR(device_->Record(event, relay_));
  }
  spare_events_.pop_back();
  block.fences.push_back(std::make_shared<Fence>(*this, event));
  return absl::OkStatus();
}

void CachingAllocator::Release(Block* block, absl::Span<const StreamHandle> streams, bool lent) {
  const std::lock_guard lock(mutex_);
  stats_.leased_bytes -= block->bytes;
  if (lent) device_->Select(gpu_).IgnoreError();
  for (StreamHandle stream : streams) {
    // If the device fails here, nothing can tell when the block is free, so it is never used again.
    if (!AddFence(*block, stream, lent).ok()) return;
  }
  if (streams.empty()) {
    MakeReady(block);
  } else {
    Insert(fenced_[streams.size() == 1 && !lent ? streams[0] : nullptr], block);
  }
}

void CachingAllocator::AwaitReleasedBlocks() {
  const std::lock_guard lock(mutex_);
  if (Collect(/*wait=*/true).ok()) return;
  // A wait fails only once the device has, and then no work runs any more.
  for (auto& [stream, list] : fenced_) {
    while (!list.empty()) {
      Block* block = list.begin()->second;
      Remove(block);
      MakeReady(block);
    }
  }
}

CachingAllocator::Stats CachingAllocator::stats() const {
  const std::lock_guard lock(mutex_);
  return stats_;
}

}  // namespace onnxopt
