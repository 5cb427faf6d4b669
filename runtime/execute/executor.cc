#include "runtime/execute/executor.h"

#include <algorithm>
#include <cstring>

#include "ir/ops/state.h"
#include "ir/support/guarded.h"
#include "ir/support/interrupt.h"
#include "ir/support/text.h"
#include "onnxopt/op.h"
#include "onnxopt/status.h"
#include "runtime/execute/observer.h"

namespace onnxopt {
namespace {

AuditedRange RangeOf(const Slot& slot, int64_t offset, int64_t bytes) {
  return {slot.value, slot.version, slot.datum.tensor.data<std::byte>() + offset, bytes};
}

const Datum& Omitted() {
  static const Datum* const kNothing = new Datum;
  return *kNothing;
}

absl::Status AtStep(const Step& step, const absl::Status& status) {
  if (status.ok()) return status;
  const std::string where = step.node->Describe();
  return status.message().starts_with(where) ? status : Within(where, status);
}

absl::Status NoShape(const Value& value) {
  return absl::FailedPreconditionError(
      absl::StrCat("inference gives '", Printable(value.name), "' no type and shape"));
}

}  // namespace

class Executor::Context final : public KernelContext {
 public:
  Context(Executor& executor, const Step& step, const Arguments& arguments, std::vector<Fact> facts)
      : executor_(executor),
        lane_(executor.lane_),
        step_(step),
        arguments_(arguments),
        facts_(std::move(facts)) {}

  const Node& node() const override { return *step_.node; }
  const Datum& datum(int slot) const override {
    const bool given = slot < std::ssize(arguments_.data) && arguments_.data[slot] != nullptr;
    return given ? *arguments_.data[slot] : Omitted();
  }

  absl::StatusOr<Tensor*> Output(int slot) override {
    if (!has_output(slot)) return Invalid("output ", slot, " is omitted");
    if (facts_.empty()) {
      const Place place = *executor_.PlaceOf(*node().output(slot));
      return Output(slot, place.dtype, place.dims);
    }
    const std::optional<Dims> dims = facts_[slot].dims();
    if (!dims || facts_[slot].dtype == DType::kUndefined) return NoShape(*node().output(slot));
    return Output(slot, facts_[slot].dtype, *dims);
  }

  absl::StatusOr<Tensor*> Output(int slot, DType dtype, absl::Span<const int64_t> dims) override {
    if (!has_output(slot)) {
      ASSIGN_OR_RETURN(Slot unread, lane_.Allocate(dtype, dims, OwnSpace(), step_.stream));
      return &omitted_.emplace_back(std::move(unread.datum.tensor));
    }
    const Value& value = *node().output(slot);
    Datum& present = lane_.slot(value).datum;
    if (present.is_tensor() && present.tensor.dtype() == dtype && present.tensor.dims() == dims) {
      return &present.tensor;
    }
    ASSIGN_OR_RETURN(Slot * made, executor_.Materialize(value, dtype, dims, step_.stream,
                                                        step_.lifetime != Lifetime::kRun));
    if (executor_.auditor_ != nullptr) RETURN_IF_ERROR(executor_.AuditOverlap(node(), value));
    return &made->datum.tensor;
  }

  absl::Status SetOutput(int slot, Datum result) override {
    if (!has_output(slot)) return absl::OkStatus();
    const Value& value = *node().output(slot);
    const std::optional<Place> place = executor_.PlaceOf(value);
    const Tensor& tensor = result.tensor;
    if (result.is_tensor() && tensor.dtype() != DType::kString &&
        (executor_.program_.planned() || tensor.owner() == nullptr)) {
      ASSIGN_OR_RETURN(Tensor * output, Output(slot, tensor.dtype(), tensor.dims()));
      if (tensor.size() > 0)
        std::memmove(output->mutable_data(), tensor.data(), tensor.byte_size());
      return absl::OkStatus();
    }
    if (place && place->is_known() && place->dims != tensor.dims()) {
      return Internal("the kernel and inference disagree on '", Printable(value.name), "'");
    }
    RETURN_IF_ERROR(Own(result));
    lane_.Set(value, {std::move(result)});
    return absl::OkStatus();
  }

  std::unique_ptr<KernelState>& state() override {
    return executor_.instance_.steps[step_.index].kernel;
  }
  void* stream() const override { return lane_.handle(step_.stream); }
  int32_t* fault_flag() const override { return lane_.fault_flag(); }

  absl::Span<std::byte> workspace() const override {
    const std::vector<int64_t>& sizes = node().graph().model().plan.workspace_bytes;
    if (step_.stream == kHostStream || step_.stream >= std::ssize(sizes)) return {};
    return {
        lane_.arena(Space::kGpu) + executor_.schedule_->binding->workspace_offsets[step_.stream],
        static_cast<size_t>(sizes[step_.stream])};
  }

 private:
  Space OwnSpace() const { return step_.stream == kHostStream ? Space::kHost : Space::kGpu; }

  Executor& executor_;
  Lane& lane_;
  const Step& step_;
  const Arguments& arguments_;
  std::vector<Fact> facts_;  // Empty when the schedule has the outputs' shapes.
  std::list<Tensor> omitted_;
};

absl::Status Executor::Own(Datum& datum) {
  if (datum.tensor.size() > 0) {
    ASSIGN_OR_RETURN(datum.tensor, datum.tensor.owner() == nullptr ? datum.tensor.Clone()
                                                                   : Aligned(datum.tensor));
  }
  for (Datum& item : datum.items) RETURN_IF_ERROR(Own(item));
  return absl::OkStatus();
}

absl::Status Executor::SetResult(const Step& step, int slot, Datum result) {
  if (const Value* output = step.node->output(slot)) lane_.slot(*output) = {};
  const Arguments none;
  return Context(*this, step, none, {}).SetOutput(slot, std::move(result));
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

void Executor::Wipe() {
  if (auditor_ == nullptr) return;
  Audit wipe;
  for (const Space space : {Space::kHost, Space::kPinned, Space::kGpu}) {
    wipe.writes.push_back({.data = lane_.arena(space), .bytes = lane_.arena_bytes(space)});
  }
  for (const Value* input : program_.model().graph().inputs()) {
    const Slot& slot = lane_.slot(*input);
    if (slot.room == 0) continue;
    wipe.writes.push_back({.data = slot.datum.tensor.data(), .bytes = slot.room});
    wipe.writes.push_back(RangeOf(slot, 0, slot.datum.tensor.byte_size()));
  }
  auditor_->Check(std::move(wipe), nullptr).IgnoreError();
}

absl::Status Executor::StageInput(const Value& input, const Tensor& tensor) {
  ASSIGN_OR_RETURN(Slot * staged, Materialize(input, tensor.dtype(), tensor.dims(), kHostStream));
  return CopyBytes({tensor}, 0, *staged, 0, tensor.byte_size(), kHostStream,
                   input.graph().return_node());
}

absl::Status Executor::Override(const Value& weight, const Tensor& tensor) {
  ASSIGN_OR_RETURN((overrides_[{&weight, false}]), tensor.Clone());
  const auto on_gpu = [&](const Use& use) {
    return program_.AccessOf(*use.node, use.slot) == Access::kGpu;
  };
  if (std::ranges::none_of(weight.uses(), on_gpu)) return absl::OkStatus();
  ASSIGN_OR_RETURN(Slot copy, lane_.Allocate(tensor.dtype(), tensor.dims(), Space::kGpu, 0));
  copy.lease->Settle();
  overrides_[{&weight, true}] = copy.datum;
  return CopyBytes({tensor}, 0, copy, 0, tensor.byte_size(), 0, weight.graph().return_node());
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

const Datum& Executor::Contents(const Value& value, Access access) const {
  if (!value.is_weight()) return lane_.slot(value).datum;
  if (value.is_input()) {
    // A body's input has an initializer only as a default that its node always replaces.
    if (value.graph().parent() != nullptr) return lane_.slot(value).datum;
    const auto found = overrides_.find({&value, access == Access::kGpu});
    if (found != overrides_.end()) return found->second;
  }
  return program_.weights().Get(value, access);
}

const Datum& Executor::Operand(const Node& node, int slot) const {
  const Value* value = node.input(slot);
  return value != nullptr ? Contents(*value, program_.AccessOf(node, slot)) : Omitted();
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
    slot.datum = Tensor(dtype, dims, lane_.arena(place->space) + *place->offset, place->space);
  } else {
    ASSIGN_OR_RETURN(slot, lane_.Allocate(dtype, dims, SpaceOf(value), stream));
  }
  if (auditor_ != nullptr) Version(value, slot);
  lane_.Set(value, std::move(slot));
  return &lane_.slot(value);
}

// A view, and a cache that has been appended to, hold what their source does.
void Executor::Version(const Value& value, Slot& slot) {
  const bool overwrites =
      rows::CacheOf(value) != nullptr && value.producer()->input(rows::kStarts) != nullptr;
  const Value* source = program_.BytesOf(value);
  if (source != nullptr && !overwrites && (rows::CacheOf(value) == nullptr || slot.room > 0))
    return;
  slot.value = &value;
  slot.version = static_cast<uint64_t>(value.id()) << 32 |
                 (value.graph().parent() != nullptr ? ++writes_[&value] : 1);
}

absl::StatusOr<Slot> Executor::Detach(const Slot& slot, const Step& step) {
  const Tensor& tensor = slot.datum.tensor;
  if (!slot.datum.is_tensor() || !lane_.InArena(tensor)) return slot;
  const int stream = MoverOf(step, tensor.space());
  ASSIGN_OR_RETURN(Slot copy,
                   lane_.Allocate(tensor.dtype(), tensor.dims(), tensor.space(), stream));
  copy.value = slot.value;
  copy.version = slot.version;
  RETURN_IF_ERROR(CopyBytes(slot, 0, copy, 0, tensor.byte_size(), stream, *step.node));
  return copy;
}

absl::Status Executor::CopyBytes(const Slot& from, int64_t from_offset, Slot& to, int64_t to_offset,
                                 int64_t bytes, int stream, const Node& node) {
  if (bytes == 0) return absl::OkStatus();
  const Tensor& source = from.datum.tensor;
  Tensor& target = to.datum.tensor;
  if (stream != kHostStream && source.space() == Space::kHost) {
    // Only pinned memory can be copied without blocking the host.
    ASSIGN_OR_RETURN(Slot staged,
                     lane_.Allocate(DType::kUint8, {bytes}, Space::kPinned, kHostStream));
    RETURN_IF_ERROR(CopyBytes(from, from_offset, staged, 0, bytes, kHostStream, node));
    return CopyBytes(staged, 0, to, to_offset, bytes, stream, node);
  }
  void* write_at = target.mutable_data<std::byte>() + to_offset;
  const void* read_at = source.data<std::byte>() + from_offset;
  if (stream != kHostStream) {
    lane_.UseOn(from, stream);
    lane_.UseOn(to, stream);
    RETURN_IF_ERROR(lane_.streams().device().Copy(write_at, target.space(), read_at, source.space(),
                                                  bytes, lane_.handle(stream)));
  } else if (source.space() == Space::kGpu || target.space() == Space::kGpu) {
    return Invalid("the plan has the host copy GPU memory; only a GPU stream can");
  } else {
    std::memmove(write_at, read_at, bytes);
  }
  if (auditor_ == nullptr) return absl::OkStatus();
  return auditor_->Check(
      {&node, std::nullopt, {RangeOf(from, from_offset, bytes)}, {RangeOf(to, to_offset, bytes)}},
      lane_.handle(stream));
}

absl::StatusOr<std::vector<Fact>> Executor::Infer(const Step& step,
                                                  const Arguments& arguments) const {
  if (schedule_ != nullptr && schedule_->settled[step.index]) return std::vector<Fact>();
  const Node& node = *step.node;
  ASSIGN_OR_RETURN(std::vector<Fact> facts,
                   InferOutputs(node, absl::MakeSpan(arguments.data).first(node.num_inputs())));
  facts.resize(std::max(node.num_outputs(), 1));
  return facts;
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
    RETURN_IF_ERROR(Await(step));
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

absl::StatusOr<bool> Executor::TryJoint(const Step& step) {
  const auto is_planned = [&](const Step& each) {
    return schedule_->settled[each.index] &&
           std::ranges::all_of(each.node->outputs(), [&](const Value* output) {
             return output == nullptr || PlaceOf(*output)->offset;
           });
  };
  if (!std::ranges::all_of(step.Joined(), is_planned)) return false;
  std::list<Arguments> arguments;
  std::list<Context> contexts;
  absl::InlinedVector<KernelContext*, 4> pointers;
  for (const Step& each : step.Joined()) {
    ASSIGN_OR_RETURN(std::vector<Fact> facts,
                     BeginKernel(each, arguments.emplace_back(ArgumentsOf(each))));
    Context& context = contexts.emplace_back(*this, each, arguments.back(), std::move(facts));
    for (int slot = 0; slot < each.node->num_outputs(); ++slot) {
      if (context.has_output(slot)) RETURN_IF_ERROR(context.Output(slot).status());
    }
    pointers.push_back(&context);
  }
  return step.joint->TryRun(pointers);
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
      return RunCopy(step);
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

void Executor::MarkSizes(const Step& step, Marks& marks) const {
  for (const Value* value : step.sized) {
    const Dims& dims = schedule_->sizes->Of(*value).dims;
    marks.push_back(std::ssize(dims));
    marks.insert(marks.end(), dims.begin(), dims.end());
  }
  const Node& node = *step.node;
  for (int slot = 0; slot < node.num_inputs(); ++slot) {
    const Value* input = node.input(slot);
    if (input == nullptr || input->is_weight()) continue;
    const bool at_issue = step.stream != kHostStream && step.kind != Step::Kind::kCopy &&
                          node.plan.reads[slot] == Access::kHost;
    if (!at_issue && !IsHostSlot(node, slot)) continue;
    const Sized& sized = schedule_->sizes->Of(*input);
    const bool is_numbered =
        sized.fact.elements || sized.fact.constant || sized.fact.source == Source::kWeights;
    marks.push_back(is_numbered ? static_cast<int64_t>(sized.number)
                                : -static_cast<int64_t>(schedule_->number));
  }
}

absl::StatusOr<std::vector<Fact>> Executor::BeginKernel(const Step& step,
                                                        const Arguments& arguments) {
  const Node& node = *step.node;
  ASSIGN_OR_RETURN(std::vector<Fact> facts, Infer(step, arguments));
  StepState& state = instance_.steps[step.index];
  const uint64_t schedule = facts.empty() ? schedule_->number : 0;
  if (schedule == 0 || state.schedule != schedule) {
    marks_.assign(1, schedule == 0 ? 0 : 1);
    bool changed = false;
    if (schedule != 0) MarkSizes(step, marks_);
    for (int slot = 0; schedule == 0 && slot < node.num_inputs(); ++slot) {
      const Value* input = node.input(slot);
      const Tensor& tensor = Operand(node, slot).tensor;
      marks_.insert(marks_.end(), {static_cast<int64_t>(tensor.dtype()), tensor.rank()});
      marks_.insert(marks_.end(), tensor.dims().begin(), tensor.dims().end());
      changed |= input != nullptr && IsHostSlot(node, slot) && input->constant() == nullptr;
    }
    if (changed || marks_ != state.marks) {
      state.marks = marks_;
      state.kernel = nullptr;
    }
    state.schedule = schedule;
  }
  for (const Value* output : node.outputs()) {
    if (output != nullptr) lane_.slot(*output) = {};
  }
  for (int slot = 0; step.stream != kHostStream && slot < node.num_inputs(); ++slot) {
    if (node.input(slot) == nullptr || node.plan.reads[slot] != Access::kGpu) continue;
    lane_.UseOn(lane_.slot(*node.input(slot)), step.stream);
  }
  return facts;
}

absl::Status Executor::RunKernel(const Step& step) {
  const Node& node = *step.node;
  const Arguments arguments = ArgumentsOf(step);
  ASSIGN_OR_RETURN(std::vector<Fact> facts, BeginKernel(step, arguments));
  Context context(*this, step, arguments, std::move(facts));
  RETURN_IF_ERROR(Guarded([&] { return step.kernel->Run(context); }));
  if (!state_.empty() && !is_rehearsing_)
    NoteJournal(node.output(std::max(node.num_outputs() - 1, 0)));
  for (const Value* output : node.outputs()) {
    if (output != nullptr && lane_.slot(*output).datum.kind == TypeKind::kUnknown) {
      return Internal("the kernel did not write '", Printable(output->name), "'");
    }
  }
  return auditor_ != nullptr ? AuditKernel(step) : absl::OkStatus();
}

void Executor::NoteJournal(const Value* value) {
  if (value != nullptr && rows::IsJournal(*value)) journals_.push_back(lane_.slot(*value));
}

// The audit of a kernel takes all its reads to come before its writes, which would hide this.
absl::Status Executor::AuditOverlap(const Node& node, const Value& output) const {
  const Tensor& written = lane_.slot(output).datum.tensor;
  for (int slot = 0; slot < node.num_inputs(); ++slot) {
    const Datum& read = Operand(node, slot);
    if (node.plan.reads[slot] == Access::kShape || !read.is_tensor()) continue;
    const bool in_place = output.plan.alias_of != nullptr && read.tensor.data() == written.data();
    if (in_place || !Overlap(read.tensor, written)) continue;
    return absl::DataLossError(absl::StrCat("stale read: it writes '", Printable(output.name),
                                            "' over its input '", Printable(node.input(slot)->name),
                                            "'"));
  }
  return absl::OkStatus();
}

absl::Status Executor::AuditKernel(const Step& step) {
  const Node& node = *step.node;
  const bool on_host = step.stream == kHostStream;
  Audit at_issue{&node, Side::kHost};
  Audit queued{&node, Side::kGpu};
  const auto add = [](std::vector<AuditedRange>& ranges, const Slot& slot) {
    const Tensor& tensor = slot.datum.tensor;
    if (slot.datum.is_tensor() && tensor.has_data()) {
      ranges.push_back(RangeOf(slot, 0, tensor.byte_size()));
    }
  };
  for (int slot = 0; slot < node.num_inputs(); ++slot) {
    const Access access = node.plan.reads[slot];
    if (access == Access::kShape || (step.kind == Step::Kind::kView && slot == 0)) continue;
    add(on_host || access == Access::kHost ? at_issue.reads : queued.reads, Read(node, slot));
  }
  for (const Value* output : node.outputs()) {
    if (output == nullptr || step.kind == Step::Kind::kView) continue;
    add(on_host ? at_issue.writes : queued.writes, lane_.slot(*output));
  }
  RETURN_IF_ERROR(auditor_->Check(std::move(at_issue), nullptr));
  return on_host ? absl::OkStatus() : auditor_->Check(std::move(queued), lane_.handle(step.stream));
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

absl::Status Executor::RunCopy(const Step& step) {
  const Slot source = Read(*step.node, 0);
  const Tensor& tensor = source.datum.tensor;
  if (!source.datum.is_tensor() || tensor.dtype() == DType::kString) {
    return Invalid("only a tensor of numbers can be copied between the host and a GPU");
  }
  ASSIGN_OR_RETURN(Slot * copy, Materialize(*step.node->output(), tensor.dtype(), tensor.dims(),
                                            step.stream, step.lifetime != Lifetime::kRun));
  return CopyBytes(source, 0, *copy, 0, tensor.byte_size(), step.stream, *step.node);
}

}  // namespace onnxopt
