// Running a step's kernel, and what the kernel sees of the run.
#include <algorithm>
#include <cstring>

#include "ir/ops/state.h"
#include "ir/support/guarded.h"
#include "ir/support/text.h"
#include "onnxopt/op.h"
#include "onnxopt/status.h"
#include "runtime/execute/executor.h"

namespace onnxopt {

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
      ASSIGN_OR_RETURN(Slot unread,
                       lane_.Allocate(dtype, dims, OwnSpace(), step_.stream, node().plan.gpu));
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
    return {lane_.arena(Space::kGpu, node().plan.gpu).data() +
                executor_.schedule_->binding->workspace_offsets[step_.stream],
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

absl::StatusOr<std::vector<Fact>> Executor::Infer(const Step& step,
                                                  const Arguments& arguments) const {
  if (schedule_ != nullptr && schedule_->settled[step.index]) return std::vector<Fact>();
  const Node& node = *step.node;
  ASSIGN_OR_RETURN(std::vector<Fact> facts,
                   InferOutputs(node, absl::MakeSpan(arguments.data).first(node.num_inputs())));
  facts.resize(std::max(node.num_outputs(), 1));
  return facts;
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

absl::Status Executor::SelectGpu(const Step& step) {
  if (!program_.has_several_gpus() || step.stream == kHostStream) return absl::OkStatus();
  return lane_.streams().device().Select(step.node->plan.gpu);
}

absl::Status Executor::RunKernel(const Step& step) {
  const Node& node = *step.node;
  RETURN_IF_ERROR(SelectGpu(step));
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

absl::StatusOr<bool> Executor::TryJoint(const Step& step) {
  const auto is_planned = [&](const Step& each) {
    return schedule_->settled[each.index] &&
           std::ranges::all_of(each.node->outputs(), [&](const Value* output) {
             return output == nullptr || PlaceOf(*output)->offset;
           });
  };
  if (!std::ranges::all_of(step.Joined(), is_planned)) return false;
  RETURN_IF_ERROR(SelectGpu(step));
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

void Executor::NoteJournal(const Value* value) {
  if (value != nullptr && rows::IsJournal(*value)) journals_.push_back(lane_.slot(*value));
}

}  // namespace onnxopt
