#include "runtime/session/engine.h"

#include <algorithm>

#include "ir/ops/state.h"
#include "onnxopt/status.h"
#include "passes/manager/given_sizes.h"
#include "passes/verify/state.h"
#include "runtime/cpu/cpu_kernels.h"
#include "runtime/session/open_device.h"
#include "runtime/session/prepare.h"

namespace onnxopt {

absl::Status Engine::Load(std::unique_ptr<Model> model, const SessionOptions& options) {
  options_ = options;
  model_ = std::move(model);
  if (options_.accelerator != nullptr) {
    device_ = options_.accelerator->device_;
  } else {
    ASSIGN_OR_RETURN(device_, OpenDevice(options_, notes_));
  }
  RETURN_IF_ERROR(device_->Activate());
  const DeviceInfo& info = device_->info();
  SetCpuThreads(options_.threads);
  // Preparing may take the plan, or the names of axes, away.
  InputShapes limits = model_->plan.limits;
  given_shapes_ = model_->plan.input_shapes;
  if (limits.empty()) {
    ASSIGN_OR_RETURN(limits, InputLimits(*model_, options_.lowering));
  }
  if (given_shapes_.empty())
    given_shapes_ = BoundInputShapes(*model_, options_.lowering).value_or(InputShapes());
  RETURN_IF_ERROR(PrepareModel(*model_, info, options_, notes_));
  if (info.vendor.empty()) {
    std::erase_if(options_.kernels, [](const auto& kernel) { return kernel.side == Side::kGpu; });
  }
  for (const Space space : {Space::kHost, Space::kPinned, Space::kGpu}) {
    allocators_[static_cast<int>(space)] = std::make_shared<CachingAllocator>(
        device_, space, space == Space::kGpu ? options_.gpu_memory_limit : std::nullopt);
  }
  ASSIGN_OR_RETURN(const Shapes shapes, InferShapes(*model_));
  ASSIGN_OR_RETURN(bindings_,
                   Bindings::Create(*model_, RunsPlans(info), std::move(limits), options_));
  ASSIGN_OR_RETURN(program_, Program::Build(*model_, shapes, RunsPlans(info) ? device_ : nullptr,
                                            options_.kernels));
  return FindState(shapes);
}

absl::Status Engine::FindState(const Shapes& shapes) {
  if (model_->plan.state.empty()) return absl::OkStatus();
  RETURN_IF_ERROR(CheckState(*model_));
  const Graph& graph = model_->graph();
  for (const StatePair& pair : model_->plan.state) {
    const auto input = std::ranges::find(graph.inputs(), pair.input, &Value::name);
    const auto output = std::ranges::find(graph.outputs(), pair.output, &Value::name);
    const Space space = program_->SideOf(**input) == Side::kGpu ? Space::kGpu
                        : program_->planned()                   ? Space::kPinned
                                                                : Space::kHost;
    Carried& carried =
        state_.emplace_back(Carried{pair, *input, static_cast<int>(input - graph.inputs().begin()),
                                    static_cast<int>(output - graph.outputs().begin()), space});
    carried.result = TypeOf(shapes[**output]);
    for (const Use read : (*input)->uses()) {
      if (!IsPlanOp(*read.node, kReadStateOp)) continue;
      for (const Use use : read.node->output()->uses()) {
        for (const Value* result : use.node->outputs()) {
          if (result != nullptr && rows::CacheOf(*result) == read.node->output() &&
              program_->BytesOf(*result))
            carried.grown.push_back(result);
        }
      }
    }
  }
  std::ranges::sort(state_, {}, &Carried::output_slot);
  return absl::OkStatus();
}

void Engine::CountArenas(const Lane& lane, int sign) {
  const std::lock_guard lock(mutex_);
  stats_.gpu_arena_bytes += sign * lane.arena_bytes(Space::kGpu);
  stats_.pinned_arena_bytes += sign * lane.arena_bytes(Space::kPinned);
  stats_.host_arena_bytes += sign * lane.arena_bytes(Space::kHost);
}

absl::StatusOr<std::pair<Lane*, Instance*>> Engine::TakeLane(const InputShapes& shapes) {
  ASSIGN_OR_RETURN(const auto schedule, bindings_->ScheduleFor(*program_, shapes));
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
  // A binding for just these shapes may still fit.
  if (absl::IsResourceExhausted(instance.status()) && bindings_->GiveUpOwnRanges())
    return TakeLane(shapes);
  return instance.status();
}

void Engine::ReturnLane(Lane* lane) {
  const std::lock_guard lock(mutex_);
  idle_lanes_.push_back(lane);
}

void Engine::CountRun(int replayed_segments, int captures) {
  const std::lock_guard lock(mutex_);
  ++stats_.runs;
  stats_.captures += captures;
  stats_.replays += replayed_segments > 0 ? 1 : 0;
  stats_.replayed_segments += replayed_segments;
}

SessionStats Engine::stats() const {
  const int64_t reserved = allocator(Space::kGpu).stats().reserved_bytes;
  const std::lock_guard lock(mutex_);
  SessionStats stats = stats_;
  stats.bindings = bindings_->count();
  stats.gpu_weight_bytes = program_->weights().gpu_bytes() + device_->held_bytes();
  stats.gpu_dynamic_bytes = std::max<int64_t>(reserved - stats.gpu_arena_bytes, 0);
  return stats;
}

}  // namespace onnxopt
