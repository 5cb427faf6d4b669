#include "runtime/execute/executor.h"

#include <algorithm>

#include "ir/ops/state.h"
#include "ir/support/interrupt.h"
#include "ir/support/text.h"
#include "onnxopt/op.h"
#include "onnxopt/status.h"
#include "runtime/execute/observer.h"

namespace onnxopt {
namespace {

absl::Status AtStep(const Step& step, const absl::Status& status) {
  if (status.ok()) return status;
  const std::string where = step.node->Describe();
  return status.message().starts_with(where) ? status : Within(where, status);
}

}  // namespace

const Datum& Executor::Omitted() {
  static const Datum* const kNothing = new Datum;
  return *kNothing;
}

absl::Status Executor::NoShape(const Value& value) {
  return absl::FailedPreconditionError(
      absl::StrCat("inference gives '", Printable(value.name), "' no type and shape"));
}

Executor::Executor(const Program& program, Lane& lane, Instance& instance)
    : program_(program), lane_(lane), instance_(instance), schedule_(instance.schedule) {
  for (const std::optional<SavedSlots>* kept : {&lane.kept, &instance.kept}) {
    if (!kept->has_value()) continue;
    for (const auto& [value, slot] : **kept) lane.Set(*value, slot);
  }
  if (program.planned() && lane.streams().device().info().audits)
    auditor_ = &lane.streams().device();
}

void Executor::SetState(const Value& input, Tensor tensor, int64_t room) {
  state_.push_back(tensor.data());
  Slot slot = {.datum = std::move(tensor), .room = room};
  if (auditor_ != nullptr) Version(input, slot);
  lane_.Set(input, std::move(slot));
}

absl::Status Executor::StageInput(const Value& input, const Tensor& tensor) {
  ASSIGN_OR_RETURN(Slot * staged, Materialize(input, tensor.dtype(), tensor.dims(), kHostStream));
  return CopyBytes({tensor}, 0, *staged, 0, tensor.byte_size(), kHostStream,
                   input.graph().return_node());
}

absl::Status Executor::Override(const Value& weight, const Tensor& tensor) {
  ASSIGN_OR_RETURN((overrides_[{&weight, ArenaOf(Space::kHost)}]), tensor.Clone());
  for (const Use use : weight.uses()) {
    const int gpu = use.node->plan.GpuOf(use.slot);
    const std::pair key(&weight, ArenaOf(Space::kGpu, gpu));
    if (program_.AccessOf(*use.node, use.slot) != Access::kGpu || overrides_.contains(key))
      continue;
    ASSIGN_OR_RETURN(Slot copy, lane_.Allocate(tensor.dtype(), tensor.dims(), Space::kGpu, 0, gpu));
    copy.lease->Settle();
    overrides_[key] = copy.datum;
    RETURN_IF_ERROR(
        CopyBytes({tensor}, 0, copy, 0, tensor.byte_size(), 0, weight.graph().return_node()));
  }
  return absl::OkStatus();
}

void Executor::Redirect(const Value& value, Tensor destination) {
  redirects_[&value] = std::move(destination);
}

void Executor::KeepResults() {
  // Their memory is released only while the lane is idle, and so needs no events.
  for (SavedSlots& slots : to_keep_) {
    for (auto& [value, slot] : slots) {
      if (slot.lease != nullptr) std::exchange(slot.lease, nullptr)->Settle();
    }
  }
  if (!lane_.kept) lane_.kept = std::move(to_keep_[static_cast<int>(Lifetime::kSession)]);
  if (!instance_.kept && schedule_ != nullptr && instance_.schedule == schedule_) {
    instance_.kept = std::move(to_keep_[static_cast<int>(Lifetime::kBinding)]);
  }
}

bool Executor::Keeps(const CachingAllocator::Lease* lease) const {
  return std::ranges::any_of(to_keep_, [&](const SavedSlots& slots) {
    return std::ranges::any_of(slots, [&](const auto& kept) { return kept.second.lease == lease; });
  });
}

const Datum& Executor::Contents(const Value& value, Access access, int gpu) const {
  if (!value.is_weight()) return lane_.slot(value).datum;
  if (value.is_input()) {
    // A body's input has an initializer only as a default that its node always replaces.
    if (value.graph().parent() != nullptr) return lane_.slot(value).datum;
    const auto found = overrides_.find(
        {&value, ArenaOf(access == Access::kGpu ? Space::kGpu : Space::kHost, gpu)});
    if (found != overrides_.end()) return found->second;
  }
  return program_.weights().Get(value, access, gpu);
}

const Datum& Executor::Operand(const Node& node, int slot) const {
  const Value* value = node.input(slot);
  return value != nullptr ? Contents(*value, program_.AccessOf(node, slot), node.plan.GpuOf(slot))
                          : Omitted();
}

Executor::Arguments Executor::ArgumentsOf(const Step& step) const {
  Arguments arguments;
  const auto add = [&](const Value& value, const Datum& datum) {
    arguments.data.push_back(datum.kind == TypeKind::kSequence
                                 ? &arguments.sequences.emplace_front(lane_.slot(value).Whole())
                                 : &datum);
  };
  for (int slot = 0; slot < step.node->num_inputs(); ++slot) {
    if (const Value* input = step.node->input(slot)) {
      add(*input, Operand(*step.node, slot));
    } else {
      arguments.data.push_back(nullptr);
    }
  }
  for (const Value* capture : step.captures) add(*capture, Contents(*capture, Access::kHost));
  return arguments;
}

Slot Executor::Read(const Node& node, int slot) const {
  const Value* value = node.input(slot);
  return value != nullptr && !value->is_weight() ? lane_.slot(*value) : Slot{Operand(node, slot)};
}

std::optional<Place> Executor::PlaceOf(const Value& value) const {
  return schedule_ != nullptr ? std::optional(schedule_->PlaceOf(value)) : std::nullopt;
}

Space Executor::SpaceOf(const Value& value) const {
  return program_.planned() ? PlaceOf(value)->space : Space::kHost;
}

bool Executor::IsDone(const Step& step) const {
  return (step.lifetime == Lifetime::kSession && lane_.kept) ||
         (step.lifetime == Lifetime::kBinding && instance_.kept);
}

absl::StatusOr<Slot*> Executor::Materialize(const Value& value, DType dtype,
                                            absl::Span<const int64_t> dims, int stream,
                                            bool lasting) {
  const std::optional<Place> place = PlaceOf(value);
  if (place && place->is_known() && (place->dtype != dtype || place->dims != dims)) {
    return Invalid("'", Printable(value.name), "' is ", FormatTensorType(dtype, dims),
                   ", but inference gives it ", FormatTensorType(place->dtype, place->dims));
  }
  Slot slot;
  if (const auto redirect = redirects_.find(&value); redirect != redirects_.end()) {
    slot.datum = redirect->second;
  } else if (const Value* cache = program_.BytesOf(value);
             cache != nullptr &&
             lane_.slot(*cache).room >= ByteSize(dtype, dims).value_or(INT64_MAX)) {
    slot = lane_.slot(*cache);
    Tensor& tensor = slot.datum.tensor;
    tensor = Tensor(dtype, dims, tensor.mutable_data(), tensor.space(), tensor.owner());
  } else if (place && place->offset && !lasting) {
    slot.datum = Tensor(dtype, dims, lane_.AddressOf(*place), place->space);
  } else {
    ASSIGN_OR_RETURN(slot, lane_.Allocate(dtype, dims, SpaceOf(value), stream, value.plan.gpu));
  }
  if (auditor_ != nullptr) Version(value, slot);
  lane_.Set(value, std::move(slot));
  return &lane_.slot(value);
}

absl::StatusOr<Slot> Executor::Detach(const Slot& slot, const Step& step) {
  const Tensor& tensor = slot.datum.tensor;
  if (!slot.datum.is_tensor() || !lane_.InArena(tensor)) return slot;
  const int stream = MoverOf(step, tensor.space());
  ASSIGN_OR_RETURN(Slot copy, lane_.Allocate(tensor.dtype(), tensor.dims(), tensor.space(), stream,
                                             GpuOf(tensor, stream)));
  copy.value = slot.value;
  copy.version = slot.version;
  RETURN_IF_ERROR(CopyBytes(slot, 0, copy, 0, tensor.byte_size(), stream, *step.node));
  return copy;
}

absl::Status Executor::RunSteps(absl::Span<const Step> steps) {
  if (steps.empty()) return CheckInterrupt();  // An empty loop may not end either.
  for (size_t index = 0; index < steps.size();) {
    RETURN_IF_ERROR(CheckInterrupt());
    const Step& step = steps[index];
    if (step.joint == nullptr || observer_ != nullptr) {
      RETURN_IF_ERROR(RunStep(steps[index++]));
      continue;
    }
    for (const Step& each : step.Joined()) RETURN_IF_ERROR(Await(each));
    RETURN_IF_ERROR(LaunchJoined(step));
    for (const Step& each : step.Joined()) RETURN_IF_ERROR(Leave(each));
    index += step.Joined().size();
  }
  return absl::OkStatus();
}

absl::Status Executor::Await(const Step& step) {
  for (const int event : step.waits) {
    RETURN_IF_ERROR(lane_.streams().Wait(step.stream, event));
    if (step.stream == kHostStream) RETURN_IF_ERROR(lane_.TakeFailure());
  }
  return absl::OkStatus();
}

absl::Status Executor::Leave(const Step& step) {
  if (step.event >= 0) RETURN_IF_ERROR(lane_.streams().Record(step.event, step.stream));
  // Releasing memory records events, which must not become part of a captured graph.
  if (is_rehearsing_) return absl::OkStatus();
  for (const Value* value : step.last_reads) lane_.slot(*value) = {};
  return absl::OkStatus();
}

absl::Status Executor::RunStep(const Step& step) {
  RETURN_IF_ERROR(Await(step));
  if (!IsDone(step)) {
    if (observer_ != nullptr) RETURN_IF_ERROR(observer_->Before(step));
    RETURN_IF_ERROR(AtStep(step, Launch(step)));
    if (observer_ != nullptr) RETURN_IF_ERROR(observer_->After(step));
    for (const Value* value : step.kept) {
      to_keep_[static_cast<int>(step.lifetime)].emplace_back(value, lane_.slot(*value));
    }
  }
  return Leave(step);
}

absl::Status Executor::LaunchJoined(const Step& step) {
  if (step.joint != nullptr) {
    const absl::StatusOr<bool> done = TryJoint(step);
    if (!done.ok() || *done) return AtStep(step, done.status());
  }
  for (const Step& each : step.Joined()) RETURN_IF_ERROR(AtStep(each, Launch(each)));
  return absl::OkStatus();
}

absl::Status Executor::Launch(const Step& step) {
  switch (step.kind) {
    case Step::Kind::kKernel:
      return RunKernel(step);
    case Step::Kind::kView:
      return RunView(step);
    case Step::Kind::kShape:
    case Step::Kind::kSize:
      return RunShape(step);
    case Step::Kind::kCopy:
      return IsWeightUpload(*step.node) ? UploadWeight(step) : RunCopy(step);
    case Step::Kind::kIf:
      return RunIf(step);
    case Step::Kind::kLoop:
      return RunLoop(step);
    case Step::Kind::kScan:
      return step.node->opset() < 9 ? RunBatchedScan(step) : RunScan(step);
    case Step::Kind::kItem:
      RETURN_IF_ERROR(RunItemAccess(step));
      return auditor_ != nullptr ? AuditKernel(step) : absl::OkStatus();
    case Step::Kind::kWait:
      break;
  }
  return absl::OkStatus();
}

absl::Status Executor::RunView(const Step& step) {
  const Value& output = *step.node->output();
  Slot view = Read(*step.node, 0);
  if (!view.datum.is_tensor()) {
    lane_.Set(output, std::move(view));
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(std::vector<Fact> facts, Infer(step, ArgumentsOf(step)));
  if (auditor_ != nullptr) RETURN_IF_ERROR(AuditKernel(step));
  const std::optional<Dims> dims = facts.empty() ? PlaceOf(output)->dims : facts[0].dims();
  if (!dims) return NoShape(output);
  const DType dtype = facts.empty() ? PlaceOf(output)->dtype : facts[0].dtype;
  Tensor& tensor = view.datum.tensor;
  if (ByteSize(dtype, *dims) != tensor.byte_size()) {
    return Invalid(FormatTensorType(tensor.dtype(), tensor.dims()), " cannot be viewed as ",
                   FormatTensorType(dtype, *dims));
  }
  tensor = Tensor(dtype, *dims, tensor.mutable_data(), tensor.space(), tensor.owner());
  if (SharesBytes(program_, step) || dtype == DType::kString) {
    lane_.Set(output, std::move(view));
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(Slot * copy,
                   Materialize(output, dtype, *dims, step.stream, step.lifetime != Lifetime::kRun));
  return CopyBytes(view, 0, *copy, 0, tensor.byte_size(), step.stream, *step.node);
}

absl::Status Executor::RunShape(const Step& step) {
  const Node& node = *step.node;
  const std::optional<Place> place = PlaceOf(*node.input(0));
  const Tensor tensor = place && place->is_known() ? Tensor(place->dtype, place->dims, nullptr)
                                                   : Operand(node, 0).tensor;
  std::vector<int64_t> numbers = {tensor.size()};
  Dims dims;
  if (step.kind == Step::Kind::kShape) {
    const int64_t rank = tensor.rank();
    const auto bound = [&](std::string_view key, int64_t fallback) {
      const int64_t axis = node.GetInt(key, fallback);
      return std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank);
    };
    const int64_t start = bound("start", 0);
    const int64_t end = std::max(start, bound("end", rank));
    numbers.assign(tensor.dims().begin() + start, tensor.dims().begin() + end);
    dims = {end - start};
  }
  const Tensor source(DType::kInt64, dims, numbers.data());
  ASSIGN_OR_RETURN(Slot * output, Materialize(*node.output(), DType::kInt64, dims, step.stream,
                                              step.lifetime != Lifetime::kRun));
  return CopyBytes({source}, 0, *output, 0, source.byte_size(), step.stream, node);
}

}  // namespace onnxopt
