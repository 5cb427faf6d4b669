#include "runtime/session/engine.h"

#include <algorithm>

#include "onnxopt/status.h"
#include "runtime/cpu/cpu_kernels.h"
#include "runtime/session/open_device.h"
#include "runtime/session/prepare.h"

namespace onnxopt {

absl::Status Engine::Load(std::unique_ptr<Model> model, const SessionOptions& options) {
  options_ = options;
  model_ = std::move(model);
  ASSIGN_OR_RETURN(device_, OpenDevice(options_, notes_));
  RETURN_IF_ERROR(device_->Activate());
  const DeviceInfo& info = device_->info();
  SetCpuThreads(options_.threads);
  RETURN_IF_ERROR(PrepareModel(*model_, info, options_, notes_));
  if (info.vendor.empty()) {
    std::erase_if(options_.kernels, [](const auto& kernel) { return kernel.side == Side::kGpu; });
  }
  for (const Space space : {Space::kHost, Space::kPinned, Space::kGpu}) {
    allocators_[static_cast<int>(space)] = std::make_shared<CachingAllocator>(
        device_, space, space == Space::kGpu ? options_.gpu_memory_limit : std::nullopt);
  }
  ASSIGN_OR_RETURN(const Shapes shapes, InferShapes(*model_));
  if (RunsPlans(info)) {
    ASSIGN_OR_RETURN(binder_, Binder::Create(*model_));
    if (options_.verify_plan) {
      ASSIGN_OR_RETURN(verifier_, PlanVerifier::Create(*model_));
    }
  }
  ASSIGN_OR_RETURN(program_, Program::Build(*model_, shapes, RunsPlans(info) ? device_ : nullptr,
                                            options_.kernels));
  return absl::OkStatus();
}

bool Engine::IsRecorded(const InputShapes& shapes) const {
  return std::ranges::all_of(model_->graph().inputs(), [&](const Value* input) {
    const auto given = shapes.find(input->name);
    if (given == shapes.end()) return true;
    const auto recorded = model_->plan.input_shapes.find(input->name);
    if (recorded != model_->plan.input_shapes.end()) return recorded->second == given->second;
    return input->type.shape && std::ranges::all_of(*input->type.shape, &Axis::is_static);
  });
}

absl::StatusOr<Binding> Engine::Bind(const InputShapes& shapes) const {
  absl::StatusOr<Shapes> inferred = InferShapes(*model_, shapes);
  RETURN_IF_ERROR(Within("the inputs' shapes do not fit the model", inferred.status()));
  auto facts = std::make_shared<const Shapes>(*std::move(inferred));
  if (binder_ == nullptr) return Binding{.shapes = std::move(facts)};
  ASSIGN_OR_RETURN(Binding binding, IsRecorded(shapes)
                                        ? binder_->Recorded(std::move(facts))
                                        : binder_->Bind(std::move(facts), Binder::Effort::kQuick));
  if (verifier_ != nullptr) RETURN_IF_ERROR(verifier_->Check(binding));
  return binding;
}

absl::StatusOr<std::shared_ptr<const Schedule>> Engine::ScheduleFor(const InputShapes& shapes) {
  const auto find = [&]() -> std::shared_ptr<const Schedule> {
    const auto found =
        std::ranges::find_if(schedules_, [&](const auto& entry) { return entry.first == shapes; });
    if (found == schedules_.end()) return nullptr;
    schedules_.splice(schedules_.begin(), schedules_, found);
    return found->second;
  };
  {
    const std::lock_guard lock(mutex_);
    if (auto cached = find()) return cached;
  }
  // Other threads go on while this one binds.
  ASSIGN_OR_RETURN(const Binding binding, Bind(shapes));
  auto schedule = std::make_shared<const Schedule>(MakeSchedule(*program_, binding));
  const std::lock_guard lock(mutex_);
  if (auto cached = find()) return cached;
  schedules_.emplace_front(shapes, schedule);
  while (std::ssize(schedules_) > std::max(options_.max_bindings, 1)) schedules_.pop_back();
  return schedule;
}

void Engine::CountArenas(const Lane& lane, int sign) {
  const std::lock_guard lock(mutex_);
  stats_.gpu_arena_bytes += sign * lane.arena_bytes(Space::kGpu);
  stats_.pinned_arena_bytes += sign * lane.arena_bytes(Space::kPinned);
  stats_.host_arena_bytes += sign * lane.arena_bytes(Space::kHost);
}

absl::StatusOr<std::pair<Lane*, Instance*>> Engine::TakeLane(
    const std::shared_ptr<const Schedule>& schedule) {
  Lane* lane = nullptr;
  {
    const std::lock_guard lock(mutex_);
    if (idle_lanes_.empty()) {
      ASSIGN_OR_RETURN(auto created, Lane::Create(*program_, device_, allocators_));
      idle_lanes_.push_back(lanes_.emplace_back(std::move(created)).get());
    }
    lane = idle_lanes_.back();
    idle_lanes_.pop_back();
  }
  CountArenas(*lane, -1);
  const absl::StatusOr<Instance*> instance = lane->Prepare(schedule, options_.max_bindings);
  CountArenas(*lane, 1);
  if (instance.ok()) return std::pair(lane, *instance);
  ReturnLane(lane);
  return instance.status();
}

void Engine::ReturnLane(Lane* lane) {
  const std::lock_guard lock(mutex_);
  idle_lanes_.push_back(lane);
}

void Engine::CountRun(int replayed_segments) {
  const std::lock_guard lock(mutex_);
  ++stats_.runs;
  stats_.replays += replayed_segments > 0 ? 1 : 0;
  stats_.replayed_segments += replayed_segments;
}

SessionStats Engine::stats() const {
  const int64_t reserved = allocator(Space::kGpu).stats().reserved_bytes;
  const std::lock_guard lock(mutex_);
  SessionStats stats = stats_;
  stats.bindings = std::ssize(schedules_);
  stats.gpu_weight_bytes = program_->weights().gpu_bytes() + device_->held_bytes();
  stats.gpu_dynamic_bytes = std::max<int64_t>(reserved - stats.gpu_arena_bytes, 0);
  return stats;
}

}  // namespace onnxopt
