// Making captured graphs fit a run, with nothing of the run issued yet.
//
// A graph is captured once for a binding. Where sizes or the addresses of state differ from those
// that it is set for, only the launches that they touch are amended.
#include <algorithm>
#include <set>

#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_set.h"
#include "ir/ops/state.h"
#include "ir/support/guarded.h"
#include "onnxopt/status.h"
#include "runtime/execute/executor.h"

namespace onnxopt {
namespace {

constexpr int kMostPatience = 1024;

}  // namespace

const Slot& Executor::Locate(const Value& value) {
  const Slot& known = lane_.slot(value);
  if (known.datum.kind != TypeKind::kUnknown) return known;
  const Place place = schedule_->PlaceOf(value);
  Slot slot;
  if (const Value* source = program_.BytesOf(value)) {
    slot = source->is_weight() ? Read(*value.producer(), 0) : Locate(*source);
  } else if (const auto redirect = redirects_.find(&value); redirect != redirects_.end()) {
    slot.datum = redirect->second;
  } else {
    slot.datum = Tensor(place.dtype, place.dims, lane_.AddressOf(place), place.space);
  }
  Tensor& tensor = slot.datum.tensor;
  tensor = Tensor(place.dtype, place.dims, tensor.mutable_data(), tensor.space());
  // Which value control flow hands on is not known yet.
  if (auditor_ != nullptr && (value.producer() == nullptr || value.producer()->subgraphs().empty()))
    Version(value, slot);
  lane_.Set(value, std::move(slot));
  return known;
}

void Executor::LocateOperands(const Step& step) {
  for (const Step& each : step.Joined()) {
    for (const Value* input : each.node->inputs()) {
      if (input != nullptr && input->producer() != nullptr) Locate(*input);
    }
  }
}

int64_t Executor::RowsOf(const Step& step) const {
  int64_t rows = 0;
  for (const Step& each : step.Joined()) {
    if (each.kernel == nullptr || !each.kernel->WorksByRows() || !each.moving.empty()) return 0;
    const absl::Span<const int64_t> dims = schedule_->PlaceOf(*each.node->output()).dims;
    if (dims.empty()) return 0;
    const absl::Span<const int64_t> leading = dims.first(dims.size() - 1);
    for (const Value* value : each.sized) {
      const absl::Span<const int64_t> own = schedule_->PlaceOf(*value).dims;
      if (own.size() != dims.size() || own.first(leading.size()) != leading) return 0;
    }
    rows = ElementCount(leading).value_or(0);
  }
  return rows;
}

int64_t Executor::MarkPart(const Step& step, Marks& marks) const {
  marks.clear();
  const int64_t rows = RowsOf(step);
  for (const Step& each : step.Joined()) {
    if (rows > 0) {
      for (const Value* value : each.sized)
        marks.push_back(-schedule_->PlaceOf(*value).dims.back());
      continue;
    }
    MarkSizes(each, marks);
    for (const Value* root : each.moving) {
      marks.push_back(reinterpret_cast<intptr_t>(lane_.slot(*root).datum.tensor.data()));
    }
  }
  return rows;
}

// They follow from sizes alone, so the run's other steps can be replayed as on a later run.
absl::Status Executor::Hoist() {
  SavedSlots kept;
  for (const Step* step : program_.binding_steps()) {
    if (step->stream != kHostStream) RETURN_IF_ERROR(ForkMain());
    RETURN_IF_ERROR(Launch(*step));
    for (const Value* value : step->kept) kept.emplace_back(value, lane_.slot(*value));
  }
  RETURN_IF_ERROR(JoinMain());
  for (auto& [value, slot] : kept) {
    slot.lease = nullptr;
    lane_.Set(*value, slot);
  }
  instance_.kept = std::move(kept);
  return absl::OkStatus();
}

absl::Status Executor::CaptureSteps(absl::Span<const Step> steps, Replay& replay) {
  Device& device = lane_.streams().device();
  for (size_t index = 0; index < steps.size(); index += steps[index].Joined().size()) {
    const Step& step = steps[index];
    if (IsDone(step) || (SharesBytes(program_, step) && auditor_ == nullptr)) {
      RETURN_IF_ERROR(Await(step));
      RETURN_IF_ERROR(Leave(step));
      continue;
    }
    LocateOperands(step);
    for (const Step& each : step.Joined()) RETURN_IF_ERROR(Await(each));
    const int first = device.CountCaptured().value_or(-1);
    RETURN_IF_ERROR(LaunchJoined(step));
    const std::optional<int> end = device.CountCaptured();
    Replay::Part& part = replay.parts.emplace_back(
        Replay::Part{&step, end && !step.is_custom ? first : -1, end.value_or(0)});
    part.rows = MarkPart(step, part.marks);
    for (const Step& each : step.Joined()) RETURN_IF_ERROR(Leave(each));
  }
  return absl::OkStatus();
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
  const int home = program_.gpus()[segment.gpu].home;
  if (!lane_.OpenCaptureStreams(home).ok() || !device.BeginCapture(lane_.handle(home)).ok())
    return {};
  Replay replay;
  replay.gpu = segment.gpu;
  absl::Status status = Fork(home, streams);
  if (status.ok()) status = Guarded([&] { return CaptureSteps(steps, replay); });
  status.Update(Join(streams, home));
  const absl::StatusOr<ReplayHandle> graph = device.EndCapture(lane_.handle(home));
  if (!graph.ok()) return {};
  replay.graph.reset(*graph, [&device](ReplayHandle handle) { device.DestroyReplay(handle); });
  if (!status.ok()) return {};

  absl::flat_hash_set<const Value*> finished;
  for (const Step& step : steps) finished.insert(step.last_reads.begin(), step.last_reads.end());
  for (const Step& step : steps) {
    for (const Value* output : step.node->outputs()) {
      if (output == nullptr || IsDone(step)) continue;
      if (!finished.contains(output) || rows::IsJournal(*output)) replay.results.push_back(output);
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
  for (const Step& step : steps) {
    for (const int event : step.waits) {
      if (program_.has_several_gpus() && !recorded.contains(event)) replay.waits.push_back(event);
    }
  }
  replay.events.assign(awaited.begin(), awaited.end());
  return replay;
}

bool Executor::Amend(Replay& replay) {
  Device& device = lane_.streams().device();
  Marks marks;
  for (Replay::Part& part : replay.parts) {
    const int64_t rows = MarkPart(*part.step, marks);
    if (marks == part.marks && rows <= part.rows) continue;
    if (part.first < 0) return false;
    LocateOperands(*part.step);
    const auto issue = [&] { return Guarded([&] { return LaunchJoined(*part.step); }); };
    if (!device.Amend(replay.graph.get(), part.first, part.end, issue).ok()) return false;
    part.marks = marks;
    part.rows = rows;
  }
  return true;
}

bool Executor::Rehearse(Recording& recording) {
  const bool is_current = recording.epoch == instance_.epoch;
  if (!recording.replays.empty() && is_current && recording.state == state_) return true;
  // A kernel that is captured must have run at these sizes.
  if (recording.replays.empty() && (!is_current || recording.runs_to_capture > 0)) return false;
  if (schedule_->segments.empty() || !lane_.kept) return false;
  if (!instance_.kept && !(schedule_->hoists && Guarded([&] { return Hoist(); }).ok()))
    return false;

  is_rehearsing_ = true;
  const absl::Cleanup finish = [&] { is_rehearsing_ = false; };
  if (recording.replays.empty()) {
    recording.segments = schedule_->segments;
    for (const Segment& segment : recording.segments) recording.replays.push_back(Capture(segment));
    captures_ += static_cast<int>(recording.replays.size());
  } else if (recording.segments == schedule_->segments &&
             std::ranges::all_of(recording.replays,
                                 [&](Replay& replay) { return Amend(replay); })) {
    recording.patience = std::max(recording.patience - 1, 1);
  } else {
    lane_.Retire(std::make_shared<std::vector<Replay>>(std::exchange(recording.replays, {})));
    recording.runs_to_capture = recording.patience - 1;
    recording.patience = std::min(2 * recording.patience, kMostPatience);
    recording.epoch = 0;
    return false;
  }
  recording.epoch = instance_.epoch;
  recording.state = state_;
  return true;
}

}  // namespace onnxopt
