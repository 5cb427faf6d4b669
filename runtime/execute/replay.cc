// Issuing the main graph: segments as captured graphs, and the steps between them one by one.
//
// A segment is launched on stream 0, after all earlier work and before all later work. That orders
// more than the plan asks and never less, so its waits need no change.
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
  return std::exchange(forked_, true) ? absl::OkStatus() : Fork(0, program_.main().gpu_streams);
}

absl::Status Executor::JoinMain() {
  return std::exchange(forked_, false) ? Join(program_.main().gpu_streams, 0) : absl::OkStatus();
}

absl::Status Executor::Launch(const Replay& replay) {
  RETURN_IF_ERROR(lane_.streams().device().Replay(replay.graph.get(), lane_.handle(0)));
  for (const Value* value : replay.results) {
    Locate(*value);
    if (!state_.empty()) NoteJournal(value);
  }
  for (const int event : replay.events) RETURN_IF_ERROR(lane_.streams().Record(event, 0));
  ++replayed_;
  return absl::OkStatus();
}

absl::Status Executor::Issue(Recording* recording, Observer* observer) {
  observer_ = observer;
  const absl::Span<const Step> steps = program_.main().steps;
  int next = 0;
  const bool replays = recording != nullptr && Rehearse(*recording);
  for (size_t index = 0; replays && index < recording->replays.size(); ++index) {
    // A segment that could not be captured runs directly, which also shows its error if it has one.
    const Replay& replay = recording->replays[index];
    if (replay.graph == nullptr) continue;
    const Segment& segment = recording->segments[index];
    RETURN_IF_ERROR(IssueDirectly(steps.subspan(next, segment.begin - next)));
    RETURN_IF_ERROR(JoinMain());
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

}  // namespace onnxopt
