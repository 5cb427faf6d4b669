#include "tools/ort_provider/run.h"

#include <atomic>

namespace onnxopt::ort {
namespace {

// A run that another provider's node starts inside ours takes its place. The rest of ours then
// waits at every step, as on any other thread.
thread_local std::unique_ptr<Run> current_run;

}  // namespace

absl::Status Run::Begin(const std::shared_ptr<Memory>& memory, bool is_alone) {
  static std::atomic<uint64_t> count = 0;
  current_run = nullptr;
  auto run = std::make_unique<Run>();
  run->id_ = ++count;
  run->is_alone_ = is_alone;
  run->memory_ = memory.get();
  ASSIGN_OR_RETURN(run->channel_, memory->TakeChannel());
  current_run = std::move(run);
  return absl::OkStatus();
}

absl::Status Run::End(const Memory& memory) {
  if (Current(memory) == nullptr) return absl::OkStatus();
  const std::unique_ptr<Run> run = std::move(current_run);
  if (run->pending_ != nullptr) RETURN_IF_ERROR(run->pending_->Wait().status());
  return run->channel_->Wait();
}

Run* Run::Current(const Memory& memory) {
  return current_run != nullptr && current_run->memory_ == &memory ? current_run.get() : nullptr;
}

Memory* Run::CurrentMemory() { return current_run != nullptr ? current_run->memory_ : nullptr; }

Run::~Run() {
  pending_ = nullptr;
  if (channel_ != nullptr) channel_->Wait().IgnoreError();
}

absl::StatusOr<std::shared_ptr<Channel>> ChannelFor(Memory& memory) {
  const Run* run = Run::Current(memory);
  return run != nullptr ? run->channel_ : memory.TakeChannel();
}

}  // namespace onnxopt::ort
