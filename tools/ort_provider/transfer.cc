#include "tools/ort_provider/transfer.h"

#include <algorithm>
#include <cstring>

#include "tools/ort_provider/devices.h"
#include "tools/ort_provider/run.h"

namespace onnxopt::ort {
namespace {

// Copies that are queued together and waited for together.
class Copies {
 public:
  ~Copies() { Wait().IgnoreError(); }

  // `after` is the stream of another provider, if that has one.
  absl::Status Add(const Located& from, Located to, void* after = nullptr) {
    if (from.tensor.byte_size() != to.tensor.byte_size()) {
      return Invalid("cannot copy ", FormatTensorType(from.tensor.dtype(), from.tensor.dims()),
                     " into ", FormatTensorType(to.tensor.dtype(), to.tensor.dims()));
    }
    if (from.tensor.size() == 0) return absl::OkStatus();
    if (from.memory == nullptr && to.memory == nullptr) {
      std::memmove(to.tensor.mutable_data(), from.tensor.data(), from.tensor.byte_size());
      return absl::OkStatus();
    }
    if (from.memory != nullptr && to.memory != nullptr && !to.memory->Reaches(*from.memory)) {
      ASSIGN_OR_RETURN(const Tensor host, OnHost(from));
      return CopyNow({host}, to);
    }
    // A run's own values must move on its stream, behind the work that writes them.
    const bool by_source = to.memory == nullptr || (from.memory != nullptr && !from.is_callers);
    Memory& memory = by_source ? *from.memory : *to.memory;
    ASSIGN_OR_RETURN(const std::shared_ptr<Channel> channel, ChannelFor(memory));
    if (from.is_callers || to.is_callers) RETURN_IF_ERROR(memory.FollowCaller(*channel));
    if (after != nullptr) RETURN_IF_ERROR(channel->Follow(after));
    const Run* run = Run::Current(memory);
    // The one partition is all that reads such an upload, and it runs behind it.
    const bool may_lag = run != nullptr && run->is_alone() && !by_source && !to.is_callers;
    if (!may_lag && std::ranges::count(busy_, channel) == 0) busy_.push_back(channel);
    return channel->Copy(from.tensor, to.tensor);
  }

  absl::Status Wait() {
    absl::Status status;
    for (const std::shared_ptr<Channel>& channel : busy_) status.Update(channel->Wait());
    busy_.clear();
    return status;
  }

 private:
  std::vector<std::shared_ptr<Channel>> busy_;
};

OrtStatus* CopyValues(OrtDataTransferImpl* /*self*/, const OrtValue** sources, OrtValue** targets,
                      OrtSyncStream** streams, size_t count) noexcept {
  return Answer([&]() -> absl::Status {
    Copies copies;
    for (size_t index = 0; index < count; ++index) {
      ASSIGN_OR_RETURN(const Located to, Locate(targets[index], Run::CurrentMemory()));
      ASSIGN_OR_RETURN(const Located from,
                       Locate(sources[index], to.memory ? to.memory.get() : Run::CurrentMemory()));
      OrtSyncStream* stream = streams != nullptr ? streams[index] : nullptr;
      RETURN_IF_ERROR(copies.Add(
          from, to, stream != nullptr ? Ort::GetApi().SyncStream_GetHandle(stream) : nullptr));
    }
    return copies.Wait();
  });
}

bool Serves(const OrtDataTransferImpl* /*self*/, const OrtMemoryDevice* from,
            const OrtMemoryDevice* to) noexcept {
  return IsOurMemory(from) ? IsOurMemory(to) || IsHostMemory(to)
                           : IsOurMemory(to) && IsHostMemory(from);
}

}  // namespace

absl::Status CopyNow(const Located& from, const Located& to) {
  Copies copies;
  RETURN_IF_ERROR(copies.Add(from, to));
  RETURN_IF_ERROR(copies.Wait());
  const Run* run = to.memory != nullptr ? Run::Current(*to.memory) : nullptr;
  return run != nullptr ? run->channel().Wait() : absl::OkStatus();
}

absl::StatusOr<Tensor> OnHost(const Located& located) {
  if (located.memory == nullptr) return located.tensor;
  ASSIGN_OR_RETURN(Tensor host, Tensor::Allocate(located.tensor.dtype(), located.tensor.dims()));
  RETURN_IF_ERROR(CopyNow(located, {host}));
  return host;
}

OrtDataTransferImpl* DataTransfer() {
  static OrtDataTransferImpl transfer = {.ort_version_supported = ORT_API_VERSION,
                                         .Release = [](OrtDataTransferImpl* /*self*/) noexcept {},
                                         .CanCopy = Serves,
                                         .CopyTensors = CopyValues};
  return &transfer;
}

}  // namespace onnxopt::ort
