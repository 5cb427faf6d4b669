#include "runtime/session/engine.h"

#include <algorithm>

#include "ir/core/plan_metadata.h"
#include "ir/ops/state.h"
#include "onnxopt/status.h"
#include "passes/manager/given_sizes.h"
#include "passes/planning/footprint.h"
#include "passes/planning/held_weights.h"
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
  RETURN_IF_ERROR(CheckGpuNumbers(*model_));
  ASSIGN_OR_RETURN(device_, WithGpus(device_, model_->plan.gpus, options_));
  RETURN_IF_ERROR(device_->Activate());
  for (int arena = 0; arena < CountArenas(*model_); ++arena) {
    const Space space = SpaceOfArena(arena);
    allocators_.push_back(std::make_shared<CachingAllocator>(
        device_, space, space == Space::kGpu ? options_.gpu_memory_limit : std::nullopt,
        GpuOfArena(arena)));
  }
  ASSIGN_OR_RETURN(const Shapes shapes, InferShapes(*model_));
  ASSIGN_OR_RETURN(bindings_,
                   Bindings::Create(*model_, RunsPlans(info), std::move(limits), options_));
  const std::optional<int64_t> limit = MemoryLimitOf(model_->plan);
  std::shared_ptr<const Shapes> planned;
  if (limit && RunsPlans(info)) {
    ASSIGN_OR_RETURN(planned, HeedMemoryLimit(*limit));
  }
  ASSIGN_OR_RETURN(program_, Program::Build(*model_, shapes, RunsPlans(info) ? device_ : nullptr,
                                            options_.kernels, options_.pinned_weight_bytes));
  RETURN_IF_ERROR(FindState(shapes));
  for (Carried& carried : state_) {
    if (planned != nullptr) carried.planned_bytes = MostStateBytes(*model_, carried.pair, *planned);
  }
  return device_->Activate();
}

absl::StatusOr<std::shared_ptr<const Shapes>> Engine::HeedMemoryLimit(int64_t limit) {
  // cuBLASLt and cuDNN load up to so much code and memory of their own, which no plan can count.
  constexpr int64_t kLibraryBytes = int64_t{1} << 30;
  Analyses analyses(options_.lowering);
  // Where that cannot be told again, the plan is taken to fill the limit.
  const std::vector<GpuFootprint> needs =
      GpuFootprint::Of(*model_, analyses, /*is_own=*/true)
          .value_or(std::vector(model_->plan.gpus, GpuFootprint{.other_bytes = limit}));
  int64_t arenas = INT32_MAX;
  for (int gpu = 0; gpu < model_->plan.gpus; ++gpu) {
    const GpuFootprint& need = needs[gpu];
    int64_t spare = std::max<int64_t>(limit - need.total(), 0);
    device_->Economize(gpu, BytesHeldByKernels(*model_, gpu), spare >= kLibraryBytes);
    if (spare >= kLibraryBytes) spare -= kLibraryBytes;
    arenas = std::min(arenas, spare / std::max<int64_t>(need.arena_bytes + need.other_bytes, 1));
  }
  most_arenas_ = 1 + arenas;
  return ShapesOfPlan(*model_, model_->plan, analyses);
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
    carried.gpu = (*input)->plan.gpu;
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

void Engine::CountArenaBytes(const Lane& lane, int sign) {
  const std::lock_guard lock(mutex_);
  stats_.gpu_arena_bytes += sign * lane.arena_bytes(Space::kGpu);
  stats_.pinned_arena_bytes += sign * lane.arena_bytes(Space::kPinned);
  stats_.host_arena_bytes += sign * lane.arena_bytes(Space::kHost);
}

absl::Status Engine::AddLane() {
  std::shared_ptr<GpuArenas> arenas;
  if (most_arenas_ && lanes_.size() >= *most_arenas_) {
    arenas = lanes_[lanes_.size() % *most_arenas_]->gpu_arenas();
  } else {
    ASSIGN_OR_RETURN(arenas,
                     GpuArenas::Create(device_, model_->plan.gpus, most_arenas_.has_value()));
  }
  ASSIGN_OR_RETURN(auto created, Lane::Create(*program_, device_, allocators_, std::move(arenas)));
  idle_lanes_.push_back(lanes_.emplace_back(std::move(created)).get());
  return absl::OkStatus();
}

absl::StatusOr<Engine::TakenLane> Engine::TakeLane(const InputShapes& shapes) {
  ASSIGN_OR_RETURN(const auto schedule, bindings_->ScheduleFor(*program_, shapes));
  Lane* lane = nullptr;
  {
    const std::lock_guard lock(mutex_);
    if (idle_lanes_.empty()) RETURN_IF_ERROR(AddLane());
    lane = idle_lanes_.back();
    idle_lanes_.pop_back();
  }
  std::unique_lock<std::mutex> turn = lane->gpu_arenas()->TakeTurn();
  CountArenaBytes(*lane, -1);
  const absl::StatusOr<Instance*> instance = lane->Prepare(schedule, options_.max_bindings);
  CountArenaBytes(*lane, 1);
  if (instance.ok()) return TakenLane{lane, *instance, std::move(turn)};
  turn = {};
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
  int64_t reserved = 0;
  for (int gpu = 0; gpu < model_->plan.gpus; ++gpu)
    reserved += allocator(Space::kGpu, gpu).stats().reserved_bytes;
  const std::lock_guard lock(mutex_);
  SessionStats stats = stats_;
  stats.bindings = bindings_->count();
  stats.gpu_weight_bytes = program_->weights().gpu_bytes() + device_->held_bytes();
  stats.streamed_weight_bytes = program_->streamed().bytes();
  stats.pinned_weight_bytes = program_->streamed().pinned_bytes();
  stats.gpu_dynamic_bytes = std::max<int64_t>(reserved - stats.gpu_arena_bytes, 0);
  return stats;
}

}  // namespace onnxopt
