#include "runtime/execute/lane.h"

#include <algorithm>
#include <atomic>

#include "onnxopt/status.h"

namespace onnxopt {

absl::StatusOr<std::unique_ptr<Lane>> Lane::Create(const Program& program,
                                                   std::shared_ptr<Device> device,
                                                   Allocators allocators) {
  auto lane = std::make_unique<Lane>();
  lane->program_ = &program;
  lane->allocators_ = std::move(allocators);
  lane->slots_.resize(program.model().value_id_limit());
  lane->is_used_.resize(lane->slots_.size());
  if (!program.planned()) return lane;
  lane->device_ = std::move(device);
  ASSIGN_OR_RETURN(lane->streams_,
                   Streams::Create(lane->device_, program.num_streams(), program.num_events()));
  ASSIGN_OR_RETURN(
      lane->fault_flag_,
      lane->allocators_[static_cast<int>(Space::kPinned)]->AllocateWhole(sizeof(int32_t)));
  *lane->fault_flag() = 0;
  return lane;
}

Lane::~Lane() {
  if (streams_ == nullptr) return;
  // The allocators outlive the streams, and hold events that were recorded on them.
  device_->Activate().IgnoreError();
  streams_->Drain().IgnoreError();
  retired_.clear();
  instances_.clear();
  for (const std::shared_ptr<CachingAllocator>& allocator : allocators_) {
    allocator->AwaitReleasedBlocks();
  }
}

absl::Status Lane::OpenCaptureStreams() {
  ASSIGN_OR_RETURN(capture_streams_,
                   Streams::Create(device_, streams_->size(), program_->num_events(),
                                   Streams::Purpose::kCapture));
  return absl::OkStatus();
}

absl::StatusOr<Instance*> Lane::Prepare(const std::shared_ptr<const Schedule>& schedule,
                                        int limit) {
  retired_.clear();
  for (size_t space = 0; program_->planned() && space < arenas_.size(); ++space) {
    const int64_t needed = schedule->binding->memory[space].arena_bytes;
    if (needed <= arena_bytes_[space]) continue;
    for (Instance& instance : instances_) instance.recordings.clear();
    // An arena that has had to grow once will again, as a decoder's does with each token.
    int64_t bytes = std::exchange(arena_bytes_[space], 0) > 0 ? needed + needed / 4 : needed;
    arenas_[space] = nullptr;
    absl::StatusOr<std::shared_ptr<void>> memory = allocators_[space]->AllocateWhole(bytes);
    if (!memory.ok() && bytes > needed) memory = allocators_[space]->AllocateWhole(bytes = needed);
    RETURN_IF_ERROR(Within("the arena for these input shapes", memory.status()));
    arenas_[space] = *std::move(memory);
    arena_bytes_[space] = bytes;
  }
  const auto found = std::ranges::find_if(
      instances_, [&](const Instance& instance) { return instance.Serves(schedule.get()); });
  if (found != instances_.end()) {
    instances_.splice(instances_.begin(), instances_, found);
    found->TurnTo(schedule);
  } else {
    while (std::ssize(instances_) >= std::max(limit, 1)) instances_.pop_back();
    instances_.push_front({schedule, std::vector<StepState>(program_->num_steps())});
  }
  return &instances_.front();
}

bool Lane::InArena(const Tensor& tensor) const {
  const auto* data = tensor.data<std::byte>();
  const std::byte* start = arena(tensor.space());
  return std::less_equal()(start, data) && std::less()(data, start + arena_bytes(tensor.space()));
}

absl::StatusOr<Slot> Lane::Allocate(DType dtype, absl::Span<const int64_t> dims, Space space,
                                    int stream) const {
  const std::shared_ptr<CachingAllocator>& allocator = allocators_[static_cast<int>(space)];
  const std::optional<int64_t> bytes = ByteSize(dtype, dims);
  if (allocator == nullptr || dtype == DType::kString || !bytes) {
    ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(dtype, dims));
    return Slot{std::move(tensor)};
  }
  ASSIGN_OR_RETURN(
      auto lease,
      allocator->Allocate(*bytes, stream == kHostStream ? nullptr : streams_->handle(stream)));
  return Slot{Tensor(dtype, dims, lease->data(), space, lease), lease.get()};
}

absl::Status Lane::TakeFailure() {
  absl::Status status;
  for (int stream = 0; stream < streams_->size(); ++stream) {
    status.Update(streams_->device().TakeFailure(streams_->handle(stream)));
  }
  const std::atomic_ref flag(*fault_flag());
  if (flag.load() == 0) return status;
  const int code = flag.exchange(0);  // See Fault in hip/kernels/prelude.hip.
  std::string place = "on the GPU";
  ForEachNode(program_->model().graph(), [&](const Node& node) {
    if (node.id() == std::abs(code) - 1) place = node.Describe();
  });
  status.Update(code < 0 ? Invalid(place, ": integer division by zero")
                         : absl::OutOfRangeError(place + ": an index is out of range"));
  return status;
}

void Lane::Set(const Value& value, Slot contents) {
  if (contents.datum.kind == TypeKind::kSequence && !contents.datum.items.empty()) {
    contents.items = ItemList(std::exchange(contents.datum.items, {}));
  }
  slots_[value.id()] = std::move(contents);
  if (is_used_[value.id()]) return;
  is_used_[value.id()] = true;
  used_slots_.push_back(value.id());
}

void Lane::Clear() {
  for (const int id : used_slots_) {
    slots_[id] = {};
    is_used_[id] = false;
  }
  used_slots_.clear();
}

}  // namespace onnxopt
