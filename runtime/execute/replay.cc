// Issuing the main graph: segments as captured graphs, and the steps between them one by one.
//
// A segment is launched on its GPU's home stream, after all earlier work of that GPU and before all
// later work. That orders more than the plan asks and never less, so only its waits for other GPUs
// remain.
#include <algorithm>

#include "onnxopt/status.h"
#include "runtime/execute/executor.h"

namespace onnxopt {

absl::Status Executor::Fork(int from, absl::Span<const int> streams) {
  for (const int stream : streams) RETURN_IF_ERROR(lane_.streams().Order(from, stream));
  return absl::OkStatus();
}

absl::Status Executor::Join(absl::Span<const int> streams, int into) {
  for (const int stream : streams) RETURN_IF_ERROR(lane_.streams().Order(stream, into));
  return absl::OkStatus();
}

absl::Status Executor::IssueDirectly(absl::Span<const Step> steps) {
  if (steps.empty()) return absl::OkStatus();
  RETURN_IF_ERROR(ForkMain());
  return RunSteps(steps);
}

absl::Status Executor::ForkMain() {
  for (int gpu = 0; gpu < std::ssize(program_.gpus()); ++gpu) {
    if (forked_[gpu]) continue;
    forked_[gpu] = true;
    RETURN_IF_ERROR(Fork(program_.gpus()[gpu].home, program_.gpus()[gpu].all));
  }
  return absl::OkStatus();
}

absl::Status Executor::JoinMain(int gpu) {
  if (!forked_[gpu]) return absl::OkStatus();
  forked_[gpu] = false;
  return Join(program_.gpus()[gpu].all, program_.gpus()[gpu].home);
}

absl::Status Executor::JoinMain() {
  for (int gpu = 0; gpu < std::ssize(program_.gpus()); ++gpu) RETURN_IF_ERROR(JoinMain(gpu));
  return absl::OkStatus();
}

absl::Status Executor::Launch(const Replay& replay) {
  const int home = program_.gpus()[replay.gpu].home;
  RETURN_IF_ERROR(JoinMain(replay.gpu));
  for (const int event : replay.waits) RETURN_IF_ERROR(lane_.streams().Wait(home, event));
  RETURN_IF_ERROR(lane_.streams().device().Replay(replay.graph.get(), lane_.handle(home)));
  for (const Value* value : replay.results) {
    Locate(*value);
    if (!state_.empty()) NoteJournal(value);
  }
  for (const int event : replay.events) RETURN_IF_ERROR(lane_.streams().Record(event, home));
  ++replayed_;
  return absl::OkStatus();
}

absl::Status Executor::IssueSteps(Recording* recording) {
  const absl::Span<const Step> steps = program_.main().steps;
  int next = 0;
  const bool replays = recording != nullptr && Rehearse(*recording);
  for (size_t index = 0; replays && index < recording->replays.size(); ++index) {
    // A segment that could not be captured runs directly, which also shows its error if it has one.
    const Replay& replay = recording->replays[index];
    if (replay.graph == nullptr) continue;
    const Segment& segment = recording->segments[index];
    RETURN_IF_ERROR(IssueDirectly(steps.subspan(next, segment.begin - next)));
    RETURN_IF_ERROR(Launch(replay));
    next = segment.end;
  }
  RETURN_IF_ERROR(IssueDirectly(steps.subspan(next)));
  if (recording != nullptr && recording->replays.empty()) {
    recording->epoch = instance_.epoch;
    recording->runs_to_capture = std::max(recording->runs_to_capture - 1, -1);
  }
  return JoinMain();
}

absl::Status Executor::Issue(Recording* recording, Observer* observer) {
  observer_ = observer;
  const absl::Span<const GpuStreams> gpus = program_.gpus();
  const GpuArenas& arenas = *lane_.gpu_arenas();
  for (int gpu = static_cast<int>(gpus.size()); gpu-- > 0;) {
    RETURN_IF_ERROR(lane_.streams().Order(0, gpus[gpu].home));
    RETURN_IF_ERROR(arenas.Begin(gpu, lane_.handle(gpus[gpu].home)));
  }
  const absl::Status status = IssueSteps(recording);
  if (program_.has_several_gpus()) lane_.streams().device().Activate().IgnoreError();
  RETURN_IF_ERROR(status);
  for (int gpu = 0; gpu < std::ssize(gpus); ++gpu) {
    RETURN_IF_ERROR(arenas.End(gpu, lane_.handle(gpus[gpu].home)));
    RETURN_IF_ERROR(lane_.streams().Order(gpus[gpu].home, 0));
  }
  return absl::OkStatus();
}

}  // namespace onnxopt
