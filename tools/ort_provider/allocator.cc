#include "tools/ort_provider/allocator.h"

#include "tools/ort_provider/devices.h"

namespace onnxopt::ort {

Allocator::Allocator(int gpu, std::shared_ptr<Memory> memory)
    : OrtAllocator{}, gpu_(gpu), memory_(std::move(memory)) {
  version = ORT_API_VERSION;
  Alloc = Reserve = [](OrtAllocator* self, size_t bytes) { return Allocate(self, bytes, nullptr); };
  AllocOnStream = Allocate;
  Free = [](OrtAllocator* /*self*/, void* data) { Memory::Free(data); };
  Info = [](const OrtAllocator* self) {
    return MemoryInfoOf(static_cast<const Allocator*>(self)->gpu_);
  };
}

void* Allocator::Allocate(OrtAllocator* self, size_t bytes, OrtSyncStream* stream) {
  const auto& allocator = *static_cast<Allocator*>(self);
  void* data = nullptr;
  if (bytes == 0) return data;
  Caught([&]() -> absl::Status {
    ASSIGN_OR_RETURN(const std::shared_ptr<Memory> memory,
                     allocator.memory_ ? allocator.memory_ : Memory::OfProcess(allocator.gpu_));
    void* handle = stream != nullptr ? Ort::GetApi().SyncStream_GetHandle(stream) : nullptr;
    ASSIGN_OR_RETURN(data, memory->Allocate(static_cast<int64_t>(bytes), handle));
    return absl::OkStatus();
  }).IgnoreError();
  return data;
}

}  // namespace onnxopt::ort
