// Issuing the main graph: segments as captured graphs, and the steps between them one by one.
//
// A segment is launched on stream 0, after all earlier work and before all later work. That orders
// more than the plan asks and never less, so its waits need no change.
#include <set>

#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_set.h"
#include "ir/support/guarded.h"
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
  if (!std::exchange(forked_, true)) RETURN_IF_ERROR(Fork(0, program_.main().gpu_streams));
  return RunSteps(steps);
}

absl::Status Executor::JoinMain() {
  return std::exchange(forked_, false) ? Join(program_.main().gpu_streams, 0) : absl::OkStatus();
}

Replay Executor::Capture(const Segment& segment) {
  const absl::Span<const Step> all = program_.main().steps;
  const absl::Span<const Step> steps = all.subspan(segment.begin, segment.end - segment.begin);
  std::set<int> used;
  for (const Step& step : steps) {
    if (step.stream != kHostStream) used.insert(step.stream);
  }
  const std::vector<int> streams(used.begin(), used.end());

  Device& device = lane_.streams().device();
  const absl::Cleanup close = [&] { lane_.CloseCaptureStreams(); };
  if (!lane_.OpenCaptureStreams().ok() || !device.BeginCapture(lane_.handle(0)).ok()) return {};
  absl::Status status = Fork(0, streams);
  if (status.ok()) status = Guarded([&] { return RunSteps(steps); });
  status.Update(Join(streams, 0));
  const absl::StatusOr<ReplayHandle> graph = device.EndCapture(lane_.handle(0));
  if (!graph.ok()) return {};
  Replay replay;
  replay.graph.reset(*graph, [&device](ReplayHandle handle) { device.DestroyReplay(handle); });
  if (!status.ok()) return {};

  absl::flat_hash_set<const Value*> finished;
  for (const Step& step : steps) finished.insert(step.last_reads.begin(), step.last_reads.end());
  for (const Step& step : steps) {
    for (const Value* output : step.node->outputs()) {
      if (output == nullptr || finished.contains(output) || IsDone(step)) continue;
      replay.results.emplace_back(output, lane_.slot(*output));
    }
  }
  absl::flat_hash_set<int> recorded;
  for (const Step& step : steps) recorded.insert(step.event);
  std::set<int> awaited;
  for (const Step& step : all.subspan(segment.end)) {
    for (const int event : step.waits) {
      if (recorded.contains(event)) awaited.insert(event);
    }
  }
  replay.events.assign(awaited.begin(), awaited.end());
  return replay;
}

absl::Status Executor::Launch(const Replay& replay) {
  RETURN_IF_ERROR(lane_.streams().device().Replay(replay.graph.get(), lane_.handle(0)));
  for (const int event : replay.events) RETURN_IF_ERROR(lane_.streams().Record(event, 0));
  for (const auto& [value, slot] : replay.results) lane_.Set(*value, slot);
  ++replayed_;
  return absl::OkStatus();
}

absl::Status Executor::Issue(Recording* recording, Observer* observer) {
  observer_ = observer;
  const absl::Span<const Step> steps = program_.main().steps;
  int next = 0;
  if (recording != nullptr && recording->has_run && instance_.kept) {
    for (size_t index = 0; index < schedule_->segments.size(); ++index) {
      const Segment& segment = schedule_->segments[index];
      RETURN_IF_ERROR(IssueDirectly(steps.subspan(next, segment.begin - next)));
      RETURN_IF_ERROR(JoinMain());
      if (index == recording->replays.size()) recording->replays.push_back(Capture(segment));
      // A segment that could not be captured runs directly, which also shows its error if it has
      // one.
      const Replay& replay = recording->replays[index];
      next = replay.graph != nullptr ? segment.end : segment.begin;
      if (replay.graph != nullptr) RETURN_IF_ERROR(Launch(replay));
    }
  }
  RETURN_IF_ERROR(IssueDirectly(steps.subspan(next)));
  if (recording != nullptr) recording->has_run = true;
  return JoinMain();
}

}  // namespace onnxopt
