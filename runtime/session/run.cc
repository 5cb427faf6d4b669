#include "runtime/session/run.h"

#include <algorithm>
#include <cstring>

#include "absl/container/flat_hash_set.h"
#include "ir/support/guarded.h"
#include "ir/support/text.h"
#include "onnxopt/op.h"
#include "onnxopt/status.h"
#include "runtime/cpu/cpu_kernels.h"
#include "runtime/execute/executor.h"
#include "runtime/execute/observer.h"
#include "runtime/session/inputs.h"

namespace onnxopt {
namespace {

// A caller that takes turns over a few buffers gets a replay for each.
constexpr size_t kMostRecordings = 8;

absl::Status CloneAll(Datum& datum) {
  if (datum.tensor.dtype() != DType::kUndefined) {
    ASSIGN_OR_RETURN(datum.tensor, datum.tensor.Clone());
  }
  for (Datum& item : datum.items) RETURN_IF_ERROR(CloneAll(item));
  return absl::OkStatus();
}

class Run final : public PendingRun {
 public:
  Run(std::shared_ptr<Engine> engine, Cells* state)
      : engine_(std::move(engine)),
        state_(state),
        program_(engine_->program()),
        device_(*engine_->device()),
        graph_(program_.model().graph()) {}

  ~Run() override {
    if (lane_ != nullptr) Wait().status().IgnoreError();
  }

  absl::Status Start(const Inputs& inputs, const Session::Outputs& outputs,
                     std::optional<StreamHandle> stream, const RunOptions& options,
                     const OutputMemory& memory) {
    RETURN_IF_ERROR(device_.Activate());
    SetCpuThreads(engine_->options().threads);
    ASSIGN_OR_RETURN(inputs_, CheckInputs(program_, device_, inputs, engine_->state()));
    RETURN_IF_ERROR(CheckOutputs(outputs));
    if (state_ != nullptr) RETURN_IF_ERROR(state_->AddShapes(inputs_));
    ASSIGN_OR_RETURN(Engine::TakenLane taken, engine_->TakeLane(inputs_.shapes));
    lane_ = taken.lane;
    instance_ = taken.instance;
    executor_.emplace(program_, *lane_, *instance_);
    if (options.trace != nullptr || options.observe) observer_.emplace(options, *lane_);
    if (!program_.planned()) stream.reset();
    const absl::Status status = Guarded([&] { return Issue(stream, memory); });
    // If it fails yet, the state is put back from the arena. Such a run is waited for at once.
    if (status.ok() && state_ != nullptr) turn_ = std::move(taken.turn);
    return status.ok() ? status : Finish(status);
  }

  absl::StatusOr<std::vector<Datum>> Wait() override {
    if (lane_ == nullptr) return absl::FailedPreconditionError("the run has been waited for");
    absl::Status status = device_.Activate();
    if (program_.planned()) {
      status.Update(lane_->streams().Wait(kHostStream, program_.last_event()));
      status.Update(lane_->TakeFailure());
    }
    for (auto& [from, to] : late_copies_) {
      if (status.ok()) status = CopyWhole(from, to, kHostStream);
    }
    if (status.ok() && observer_) status = observer_->Finish();
    RETURN_IF_ERROR(Finish(status));
    return std::move(results_);
  }

 private:
  Side SideOfOutput(int slot) const {
    return program_.AccessOf(graph_.return_node(), slot) == Access::kGpu ? Side::kGpu : Side::kHost;
  }

  absl::Status CheckOutputs(const Session::Outputs& outputs) {
    destinations_.resize(graph_.outputs().size());
    for (const auto& [name, tensor] : outputs) {
      const auto found = std::ranges::find(graph_.outputs(), name, &Value::name);
      if (found == graph_.outputs().end()) {
        std::vector<std::string> names;
        for (const Value* output : graph_.outputs()) names.push_back(output->name);
        return Invalid("the model has no output '", Printable(name), "'", Suggest(name, names));
      }
      if (std::ranges::count(program_.model().plan.state, name, &StatePair::output) > 0) {
        return Invalid("the state holds output '", Printable(name), "'; get it after the run");
      }
      RETURN_IF_ERROR(SetDestination(static_cast<int>(found - graph_.outputs().begin()), tensor));
    }
    return absl::OkStatus();
  }

  absl::Status SetDestination(int slot, const Tensor& tensor) {
    const Value& output = *graph_.outputs()[slot];
    ASSIGN_OR_RETURN(const Tensor checked, CheckSide(tensor, SideOfOutput(slot), output, device_));
    RETURN_IF_ERROR(CheckGpu(checked, graph_.return_node().plan.GpuOf(slot), output, device_));
    destinations_[slot] = checked;
    for (size_t index = 0; index < inputs_.data.size(); ++index) {
      if (!Overlap(tensor, inputs_.data[index].tensor)) continue;
      return Invalid("output '", Printable(output.name), "' shares memory with input '",
                     Printable(graph_.inputs()[index]->name), "', and inputs are never written");
    }
    return absl::OkStatus();
  }

  absl::Status Issue(std::optional<StreamHandle> stream, const OutputMemory& memory) {
    if (stream) RETURN_IF_ERROR(lane_->streams().OrderHandles(*stream, lane_->handle(0)));
    bool replay = device_.info().can_capture && engine_->options().graph_capture && !observer_ &&
                  !program_.waits_for_uploads();
    std::vector<const void*> addresses;
    if (state_ != nullptr) RETURN_IF_ERROR(state_->MakeRoom(*instance_->schedule));
    for (const Cell& cell : cells())
      executor_->SetState(*cell.of->input, cell.View(cell.before), cell.storage.size());
    executor_->Wipe();
    RETURN_IF_ERROR(SetInputs(addresses, replay));
    RedirectDownloads(addresses);
    Recording* recording = replay ? &RecordingFor(std::move(addresses)) : nullptr;
    RETURN_IF_ERROR(executor_->Issue(recording, observer_ ? &*observer_ : nullptr));
    auto cell = cells().begin();
    for (int slot = 0; slot < std::ssize(destinations_); ++slot) {
      const bool is_state = cell != cells().end() && cell->of->output_slot == slot;
      RETURN_IF_ERROR(is_state ? Carry(*cell++) : Deliver(slot, memory));
    }
    if (!program_.planned()) return absl::OkStatus();
    for (int gpu = 0; reads_arenas_late_ && gpu < std::ssize(program_.gpus()); ++gpu)
      RETURN_IF_ERROR(lane_->gpu_arenas()->End(gpu, lane_->handle(0)));
    RETURN_IF_ERROR(lane_->streams().Record(program_.last_event(), 0));
    if (stream) RETURN_IF_ERROR(lane_->streams().OrderHandles(lane_->handle(0), *stream));
    if (recording != nullptr) WorkAhead(*recording);
    return absl::OkStatus();
  }

  absl::Span<Cell> cells() const {
    return state_ != nullptr ? absl::MakeSpan(state_->all()) : absl::Span<Cell>();
  }

  // While the GPU is busy, the host prepares the graphs of the next run.
  void WorkAhead(Recording& recording) {
    // Sizes that never come twice would never be captured otherwise.
    if (recording.replays.empty() && recording.runs_to_capture < 0)
      Rehearse(recording, /*is_next=*/false);
    if (state_ == nullptr || recording.replays.empty() || !device_.info().amends_in_flight) return;
    const std::optional<InputShapes> shapes = state_->Foresee(inputs_.shapes);
    if (!shapes) return;
    const auto next =
        engine_->bindings().ScheduleOn(program_, *shapes, instance_->schedule->binding);
    const auto has_room = [&](const Cell& cell) {
      return std::ranges::all_of(cell.of->grown, [&](const Value* grown) {
        return next->sizes->Of(*grown).bytes <= (cell.moves ? cell.spare : cell.storage).size();
      });
    };
    if (next == nullptr || !instance_->Serves(next.get()) ||
        !std::ranges::all_of(cells(), has_room))
      return;
    if (std::optional<SavedSlots> kept = instance_->TurnTo(next))
      lane_->Retire(std::make_shared<SavedSlots>(*std::move(kept)));
    if (!Rehearse(recording, /*is_next=*/true)) return;
    for (const Replay& replay : recording.replays) {
      if (replay.graph != nullptr)
        device_.Preload(replay.graph.get(), lane_->handle(program_.gpus()[replay.gpu].home));
    }
  }

  // The caller's memory is taken to stay where it is, or else this recording will not be used.
  bool Rehearse(Recording& recording, bool is_next) {
    lane_->Clear();
    Executor executor(program_, *lane_, *instance_);
    for (const Cell& cell : cells()) {
      const bool moved = is_next && cell.moves;
      executor.SetState(*cell.of->input, cell.View(is_next ? cell.after : cell.before, moved),
                        (moved ? cell.spare : cell.storage).size());
    }
    for (size_t index = 0; index < inputs_.data.size(); ++index) {
      const Value& input = *graph_.inputs()[index];
      Tensor given = inputs_.data[index].tensor;
      if (!inputs_.data[index].is_tensor()) continue;
      const Place place = instance_->schedule->PlaceOf(input);
      if (place.offset && given.space() == Space::kHost) {
        executor.LocateInput(input);
      } else {
        executor.SetInput(input,
                          Tensor(place.dtype, place.dims, given.mutable_data(), given.space()));
      }
    }
    for (const auto& [output, destination] : redirects_) {
      const Place place = instance_->schedule->PlaceOf(*output);
      executor.Redirect(*output, Tensor(place.dtype, place.dims, destination, Space::kPinned));
    }
    const bool is_ready = executor.Rehearse(recording);
    captures_ += executor.captures();
    return is_ready;
  }

  absl::Status Carry(Cell& cell) {
    const Slot from = executor_->Read(graph_.return_node(), cell.of->output_slot);
    ASSIGN_OR_RETURN(const std::optional<Tensor> destination, state_->Accept(cell, from.datum));
    if (!destination) return absl::OkStatus();
    Slot to{*destination};
    const bool on_host =
        from.datum.tensor.space() == Space::kHost && destination->space() != Space::kGpu;
    return CopyWhole(from, to, on_host ? kHostStream : 0);
  }

  // Adds the addresses that GPU work will use.
  absl::Status SetInputs(std::vector<const void*>& addresses, bool& replay) {
    for (size_t index = 0; index < inputs_.data.size(); ++index) {
      const Value& input = *graph_.inputs()[index];
      const Datum& datum = inputs_.data[index];
      const bool staged = instance_->schedule->PlaceOf(input).offset.has_value();
      if (datum.kind == TypeKind::kUnknown) continue;  // It has a default, or is state.
      if (input.is_weight()) {
        replay = false;
        RETURN_IF_ERROR(executor_->Override(input, datum.tensor));
      } else if (staged && datum.tensor.space() == Space::kHost) {
        addresses.push_back(nullptr);
        RETURN_IF_ERROR(executor_->StageInput(input, datum.tensor));
      } else {
        if (staged || datum.tensor.space() == Space::kGpu) addresses.push_back(datum.tensor.data());
        executor_->SetInput(input, datum);
      }
    }
    return absl::OkStatus();
  }

  void RedirectDownloads(std::vector<const void*>& addresses) {
    for (size_t slot = 0; slot < destinations_.size(); ++slot) {
      const Value& output = *graph_.outputs()[slot];
      const Place place = instance_->schedule->PlaceOf(output);
      const std::optional<Tensor>& destination = destinations_[slot];
      const bool direct = destination && destination->space() == Space::kPinned &&
                          output.producer() != nullptr && IsDownload(*output.producer()) &&
                          place.dtype == destination->dtype() && place.dims == destination->dims();
      if (direct) executor_->Redirect(output, *destination);
      if (direct) redirects_.emplace_back(&output, const_cast<void*>(destination->data()));
      addresses.push_back(direct ? destination->data() : nullptr);
    }
  }

  Recording& RecordingFor(std::vector<const void*> addresses) {
    std::list<Recording>& recordings = instance_->recordings;
    const auto found = std::ranges::find(recordings, addresses, &Recording::addresses);
    if (found != recordings.end()) {
      recordings.splice(recordings.begin(), recordings, found);
    } else {
      if (recordings.size() == kMostRecordings) recordings.pop_back();
      recordings.push_front({std::move(addresses)});
    }
    return recordings.front();
  }

  absl::Status CopyWhole(const Slot& from, Slot& to, int stream) {
    reads_arenas_late_ |= from.datum.tensor.space() == Space::kGpu;
    return executor_->CopyBytes(from, 0, to, 0, from.datum.tensor.byte_size(), stream,
                                graph_.return_node());
  }

  // Hands an output to the caller in memory that no later run touches.
  absl::Status Deliver(int slot, const OutputMemory& memory) {
    Slot from = executor_->Read(graph_.return_node(), slot);
    const Tensor tensor = from.datum.tensor;
    if (memory && from.datum.is_tensor() && tensor.dtype() != DType::kString) {
      ASSIGN_OR_RETURN(const std::optional<Tensor> given,
                       memory(slot, tensor.dtype(), tensor.dims()));
      if (given) RETURN_IF_ERROR(SetDestination(slot, *given));
    }
    const std::optional<Tensor>& destination = destinations_[slot];
    if (destination && (!from.datum.is_tensor() || destination->dtype() != tensor.dtype() ||
                        destination->dims() != tensor.dims())) {
      return Invalid("output '", Printable(graph_.outputs()[slot]->name), "' is ",
                     FormatTensorType(tensor.dtype(), tensor.dims()), ", but its memory is ",
                     FormatTensorType(destination->dtype(), destination->dims()));
    }
    if (!from.datum.is_tensor() || tensor.dtype() == DType::kString) {
      from.datum = from.Whole();
      RETURN_IF_ERROR(CloneAll(from.datum));
      if (destination) {
        from.datum = *destination;
        std::copy_n(tensor.data<std::string>(), tensor.size(),
                    from.datum.tensor.mutable_data<std::string>());
      }
      results_.push_back(std::move(from.datum));
      return absl::OkStatus();
    }
    if (!destination && from.lease != nullptr && tensor.space() == Space::kHost &&
        !executor_->Keeps(from.lease) && given_away_.insert(from.lease).second) {
      results_.emplace_back(tensor);
      return absl::OkStatus();
    }

    const bool on_gpu = SideOfOutput(slot) == Side::kGpu;
    Slot to{destination.value_or(Tensor())};
    if (!destination && on_gpu) {
      ASSIGN_OR_RETURN(to, lane_->Allocate(tensor.dtype(), tensor.dims(), Space::kGpu, 0,
                                           graph_.return_node().plan.GpuOf(slot)));
      result_leases_.push_back(to.lease);
    } else if (!destination) {
      ASSIGN_OR_RETURN(to.datum, Tensor::Allocate(tensor.dtype(), tensor.dims()));
    }
    results_.push_back(to.datum);
    if (to.datum.tensor.data() == tensor.data()) return absl::OkStatus();
    if (to.datum.tensor.space() != Space::kHost) return CopyWhole(from, to, 0);
    if (tensor.space() == Space::kHost) return CopyWhole(from, to, kHostStream);
    late_copies_.emplace_back(std::move(from), std::move(to));
    return absl::OkStatus();
  }

  // Leaves the lane idle and gives it back. A failure on the GPU may be the cause of `status`, so
  // it comes first.
  absl::Status Finish(absl::Status status) {
    if (status.ok()) {
      executor_->KeepResults();
    } else if (program_.planned()) {
      lane_->streams().Drain().IgnoreError();
      if (absl::Status cause = lane_->TakeFailure(); !cause.ok()) status = std::move(cause);
    }
    if (state_ != nullptr && status.ok()) state_->Commit(std::move(inputs_.shapes));
    if (state_ != nullptr && !status.ok() && !state_->Undo(executor_->journals()).ok()) {
      status = absl::DataLossError(
          absl::StrCat(status.message(), "; the state could not be put back, so reset it"));
    }
    for (CachingAllocator::Lease* lease : result_leases_) lease->Settle();
    if (status.ok()) engine_->CountRun(executor_->replayed(), captures_ + executor_->captures());
    late_copies_.clear();
    observer_.reset();
    executor_.reset();
    lane_->Clear();
    turn_ = {};
    engine_->ReturnLane(std::exchange(lane_, nullptr));
    return status;
  }

  const std::shared_ptr<Engine> engine_;
  Cells* const state_;
  const Program& program_;
  Device& device_;
  const Graph& graph_;

  CheckedInputs inputs_;
  std::vector<std::optional<Tensor>> destinations_;  // By output.
  Lane* lane_ = nullptr;
  Instance* instance_ = nullptr;
  std::unique_lock<std::mutex> turn_;
  bool reads_arenas_late_ = false;  // After the steps, for the outputs.
  std::optional<Executor> executor_;
  std::optional<Observer> observer_;

  std::vector<std::pair<const Value*, void*>> redirects_;
  int captures_ = 0;

  std::vector<Datum> results_;
  std::vector<std::pair<Slot, Slot>> late_copies_;  // Out of pinned memory, once the GPU is done.
  std::vector<CachingAllocator::Lease*> result_leases_;
  absl::flat_hash_set<const CachingAllocator::Lease*> given_away_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<PendingRun>> StartRun(std::shared_ptr<Engine> engine,
                                                     const Inputs& inputs,
                                                     const Session::Outputs& outputs,
                                                     std::optional<StreamHandle> stream,
                                                     const RunOptions& options, Cells* state,
                                                     const OutputMemory& memory) {
  auto run = std::make_unique<Run>(std::move(engine), state);
  RETURN_IF_ERROR(Guarded([&] { return run->Start(inputs, outputs, stream, options, memory); }));
  return run;
}

}  // namespace onnxopt
