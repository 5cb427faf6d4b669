#include "runtime/execute/arenas.h"

#include <functional>
#include <utility>

#include "onnxopt/status.h"

namespace onnxopt {

bool Arena::Holds(const void* address) const {
  const auto* byte = static_cast<const std::byte*>(address);
  return std::less_equal()(data(), byte) && std::less()(byte, data() + bytes_);
}

absl::Status Arena::Grow(int64_t needed, CachingAllocator& allocator, bool exactly) {
  // An arena that has had to grow once will again, as a decoder's does with each token.
  int64_t bytes = std::exchange(bytes_, 0) > 0 && !exactly ? needed + needed / 4 : needed;
  memory_ = nullptr;
  absl::StatusOr<std::shared_ptr<void>> memory = allocator.AllocateWhole(bytes);
  if (!memory.ok() && bytes > needed) memory = allocator.AllocateWhole(bytes = needed);
  RETURN_IF_ERROR(Within("the arena for these input shapes", memory.status()));
  memory_ = *std::move(memory);
  bytes_ = bytes;
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<GpuArenas>> GpuArenas::Create(std::shared_ptr<Device> device,
                                                             int gpus, bool takes_turns) {
  auto arenas = std::make_shared<GpuArenas>(std::move(device), gpus);
  for (int gpu = 0; takes_turns && gpu < gpus; ++gpu) {
    ASSIGN_OR_RETURN(EventHandle event, arenas->device_->CreateEvent(/*timed=*/false));
    arenas->last_uses_.push_back(event);
  }
  return arenas;
}

GpuArenas::~GpuArenas() {
  for (EventHandle event : last_uses_) device_->DestroyEvent(event);
}

absl::Status GpuArenas::Grow(int gpu, int64_t needed, CachingAllocator& allocator) {
  if (needed <= arenas_[gpu].bytes()) return absl::OkStatus();
  if (takes_turns()) RETURN_IF_ERROR(device_->HostWait(last_uses_[gpu]));
  ++moves_;
  return arenas_[gpu].Grow(needed, allocator, /*exactly=*/takes_turns());
}

absl::Status GpuArenas::Begin(int gpu, StreamHandle stream) const {
  return takes_turns() ? device_->StreamWait(stream, last_uses_[gpu]) : absl::OkStatus();
}

absl::Status GpuArenas::End(int gpu, StreamHandle stream) const {
  return takes_turns() ? device_->Record(last_uses_[gpu], stream) : absl::OkStatus();
}

}  // namespace onnxopt
