#include "runtime/execute/lane.h"

#include <algorithm>
#include <atomic>

#include "onnxopt/status.h"

namespace onnxopt {

absl::StatusOr<std::unique_ptr<Lane>> Lane::Create(const Program& program,
                                                   std::shared_ptr<Device> device,
                                                   Allocators allocators,
                                                   std::shared_ptr<GpuArenas> gpu_arenas) {
  auto lane = std::make_unique<Lane>();
  lane->program_ = &program;
  lane->allocators_ = std::move(allocators);
  lane->allocators_.resize(CountArenas(program.model()));
  lane->gpu_arenas_ = std::move(gpu_arenas);
  lane->slots_.resize(program.model().value_id_limit());
  lane->is_used_.resize(lane->slots_.size());
  if (!program.planned()) return lane;
  lane->device_ = std::move(device);
  ASSIGN_OR_RETURN(lane->streams_,
                   Streams::Create(lane->device_, program.stream_gpus(), program.num_events()));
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

absl::Status Lane::OpenCaptureStreams(int origin) {
  ASSIGN_OR_RETURN(capture_streams_, Streams::Create(device_, program_->stream_gpus(),
                                                     program_->num_events(), origin));
  return absl::OkStatus();
}

absl::Status Lane::GrowArenas(const Binding& binding) {
  bool moved = false;
  absl::Status status;
  for (int index = 0; index < std::ssize(binding.memory) && status.ok(); ++index) {
    const int64_t needed = binding.memory[index].arena_bytes;
    if (SpaceOfArena(index) == Space::kGpu) {
      status = gpu_arenas_->Grow(GpuOfArena(index), needed, *allocators_[index]);
    } else if (needed > host_arenas_[index].bytes()) {
      moved = true;
      status = host_arenas_[index].Grow(needed, *allocators_[index], /*exactly=*/false);
    }
  }
  if (std::exchange(gpu_moves_, gpu_arenas_->moves()) != gpu_arenas_->moves() || moved) {
    for (Instance& instance : instances_) instance.recordings.clear();
  }
  return status;
}

absl::StatusOr<Instance*> Lane::Prepare(const std::shared_ptr<const Schedule>& schedule,
                                        int limit) {
  retired_.clear();
  if (program_->planned()) RETURN_IF_ERROR(GrowArenas(*schedule->binding));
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

int64_t Lane::arena_bytes(Space space) const {
  int64_t bytes = 0;
  for (int gpu = 0; gpu < (space == Space::kGpu ? program_->model().plan.gpus : 1); ++gpu)
    bytes += arena(space, gpu).bytes();
  return bytes;
}

bool Lane::InArena(const Tensor& tensor) const {
  for (int gpu = 0; gpu < program_->model().plan.gpus; ++gpu) {
    if (arena(tensor.space(), gpu).Holds(tensor.data())) return true;
  }
  return false;
}

absl::StatusOr<Slot> Lane::Allocate(DType dtype, absl::Span<const int64_t> dims, Space space,
                                    int stream, int gpu) const {
  const std::shared_ptr<CachingAllocator>& allocator = allocators_[ArenaOf(space, gpu)];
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
