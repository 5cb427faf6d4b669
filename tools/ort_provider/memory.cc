#include "tools/ort_provider/memory.h"

#include <algorithm>
#include <bit>

#include "absl/base/no_destructor.h"
#include "onnxopt/session.h"
#include "tools/ort_provider/devices.h"
#include "tools/ort_provider/run.h"
#include "tools/ort_provider/values.h"

namespace onnxopt::ort {
namespace {

// A graph is replayed only at addresses that it has seen. With few sizes of blocks, inputs of many
// shapes lie at the same ones.
int64_t RoundedSize(int64_t bytes) {
  constexpr uint64_t kLeast = 16 << 10;
  constexpr int64_t kMostRounded = 16 << 20;
  return bytes > kMostRounded ? bytes : std::bit_ceil(std::max<uint64_t>(bytes, kLeast));
}

struct Allocation {
  std::shared_ptr<Memory> memory;
  Tensor bytes;
  uint64_t run = 0;  // Run::id() of the one that asked for it.
};

// ONNX Runtime's copies name no session, so the address must tell.
struct Allocations {
  std::mutex mutex;
  std::map<const std::byte*, Allocation> by_start;
};

Allocations& AllAllocations() {
  static absl::NoDestructor<Allocations> all;
  return *all;
}

std::optional<Allocation> AllocationAt(const std::byte* address) {
  Allocations& all = AllAllocations();
  const std::lock_guard lock(all.mutex);
  auto entry = all.by_start.upper_bound(address);
  if (entry == all.by_start.begin()) return std::nullopt;
  --entry;
  if (address >= entry->first + entry->second.bytes.size()) return std::nullopt;
  return entry->second;
}

}  // namespace

absl::StatusOr<std::shared_ptr<Memory>> Memory::OfProcess(int gpu) {
  static std::mutex mutex;
  static absl::NoDestructor<std::map<int, std::shared_ptr<Memory>>> all;
  const std::lock_guard lock(mutex);
  std::shared_ptr<Memory>& memory = (*all)[gpu];
  if (memory != nullptr) return memory;
  SessionOptions options;
  options.device = gpu == kNoGpu ? "sim" : absl::StrCat("gpu:", gpu);
  ASSIGN_OR_RETURN(std::shared_ptr<Accelerator> accelerator, Accelerator::Open(options));
  return memory = std::make_shared<Memory>(std::move(accelerator), gpu, std::nullopt);
}

absl::StatusOr<std::shared_ptr<Channel>> Memory::TakeChannel() {
  const std::lock_guard lock(mutex_);
  if (idle_.empty()) {
    ASSIGN_OR_RETURN(std::shared_ptr<Channel> created, accelerator_->CreateChannel(stream_));
    idle_.push_back(channels_.emplace_back(std::move(created)));
  }
  const std::shared_ptr<Channel> channel = std::move(idle_.back());
  idle_.pop_back();
  return std::shared_ptr<Channel>(channel.get(), [self = shared_from_this(), channel](Channel*) {
    const std::lock_guard returning(self->mutex_);
    if (std::ranges::count(self->channels_, channel) > 0) self->idle_.push_back(channel);
  });
}

absl::Status Memory::FollowAllChannels(Channel& channel) {
  const std::lock_guard lock(mutex_);
  for (const std::shared_ptr<Channel>& other : channels_)
    RETURN_IF_ERROR(channel.Follow(other->stream()));
  return absl::OkStatus();
}

absl::Status Memory::FollowCaller(Channel& channel) {
  const std::lock_guard lock(mutex_);
  return gpu_ == kNoGpu ? absl::OkStatus() : channel.Follow(stream_.value_or(nullptr));
}

bool Memory::IsOnCallersStream() {
  const std::lock_guard lock(mutex_);
  return gpu_ == kNoGpu || stream_.has_value();
}

void Memory::ForgetStream() {
  const std::lock_guard lock(mutex_);
  stream_.reset();
  idle_.clear();
  channels_.clear();
}

absl::StatusOr<void*> Memory::Allocate(int64_t bytes, void* stream) {
  const Run* run = Run::Current(*this);
  Channel* pool = run != nullptr && stream == nullptr ? &run->channel() : nullptr;
  if (pool == nullptr) {
    const std::lock_guard lock(mutex_);
    std::unique_ptr<Channel>& kept = pools_[stream];
    if (kept == nullptr) {
      ASSIGN_OR_RETURN(kept, accelerator_->CreateChannel(stream));
    }
    pool = kept.get();
  }
  ASSIGN_OR_RETURN(Tensor block, pool->Allocate(run != nullptr ? RoundedSize(bytes) : bytes));
  Allocations& all = AllAllocations();
  const std::lock_guard lock(all.mutex);
  all.by_start[block.data<std::byte>()] = {shared_from_this(), block,
                                           run != nullptr ? run->id() : 0};
  return block.mutable_data();
}

void Memory::Free(void* data) {
  Allocations& all = AllAllocations();
  std::unique_lock lock(all.mutex);
  const auto entry = all.by_start.extract(static_cast<const std::byte*>(data));
  lock.unlock();  // The last block may take a whole device with it.
}

absl::StatusOr<Located> Locate(const OrtValue* value, Memory* near) {
  Tensor view = ViewOf(value);
  if (view.dtype() == DType::kString) return Invalid("strings live on the host");
  if (view.size() == 0) return Located{view};
  if (!view.has_data()) {
    return absl::ResourceExhaustedError(
        absl::StrCat("there is no memory for ", FormatTensorType(view.dtype(), view.dims())));
  }
  const OrtMemoryDevice* label = Ort::GetEpApi().Value_GetMemoryDevice(value);
  if (IsHostMemory(label)) return Located{view};

  Located located{.is_callers = true};
  Space space = Space::kGpu;
  if (const std::optional<Allocation> block = AllocationAt(view.data<std::byte>())) {
    const Run* run = Run::Current(*block->memory);
    located.memory = block->memory;
    located.is_callers = run == nullptr || run->id() != block->run;
    space = block->bytes.space();
  } else {
    const int gpu = GpuOf(label);
    ASSIGN_OR_RETURN(located.memory, near != nullptr && near->gpu() == gpu
                                         ? near->shared_from_this()
                                         : Memory::OfProcess(gpu));
    space = located.memory->accelerator()->SpaceOf(view.data());
    if (space == Space::kHost && gpu != kNoGpu) {
      return Invalid("a ", FormatTensorType(view.dtype(), view.dims()),
                     " is bound as GPU memory, but its address is the host's");
    }
  }
  if (space != Space::kGpu) return Located{view};
  located.tensor = Tensor(view.dtype(), view.dims(), view.mutable_data(), space);
  return located;
}

}  // namespace onnxopt::ort
