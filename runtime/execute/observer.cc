#include "runtime/execute/observer.h"

#include <cstring>

#include "onnxopt/op.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

absl::StatusOr<Tensor> ToRowMajor(const Tensor& channels_last) {
  ASSIGN_OR_RETURN(Tensor result, Tensor::Allocate(channels_last.dtype(), channels_last.dims()));
  if (result.size() == 0) return result;
  const int64_t width = BitWidth(result.dtype()) / 8;
  const int64_t channels = result.dims()[1];
  const int64_t area = result.size() / result.dims()[0] / channels;
  for (int64_t index = 0; index < result.size(); ++index) {
    const int64_t image = index / (channels * area);
    const int64_t source = (image * area + index % area) * channels + index / area % channels;
    std::memcpy(result.mutable_data<char>() + index * width,
                channels_last.data<char>() + source * width, width);
  }
  return result;
}

}  // namespace

Observer::~Observer() {
  if (explaining_) lane_.streams().device().Explain(nullptr);
  for (EventHandle event : events_) lane_.streams().device().DestroyEvent(event);
}

absl::StatusOr<Observer::Mark> Observer::MarkOn(const Step& step) {
  const int stream = step.stream;
  Mark mark{
      std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start_).count()};
  if (stream == kHostStream) return mark;
  Device& device = lane_.streams().device();
  ASSIGN_OR_RETURN(mark.event, device.CreateEvent(/*timed=*/true));
  events_.push_back(mark.event);
  RETURN_IF_ERROR(device.Record(mark.event, lane_.handle(stream)));
  mark.gpu = step.node->plan.gpu;
  origins_.try_emplace(mark.gpu, mark);
  return mark;
}

absl::StatusOr<double> Observer::Microseconds(const Mark& mark) const {
  if (mark.event == nullptr) return mark.host_us;
  const Mark& origin = origins_.at(mark.gpu);
  ASSIGN_OR_RETURN(const double since,
                   lane_.streams().device().MicrosecondsBetween(origin.event, mark.event));
  return origin.host_us + since;
}

absl::Status Observer::Before(const Step& step) {
  if (options_.trace == nullptr) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Mark start, MarkOn(step));
  open_.push_back(spans_.size());
  spans_.push_back({&step, start, start});
  explaining_ = step.stream != kHostStream && step.kind == Step::Kind::kKernel;
  if (explaining_) lane_.streams().device().Explain(&spans_.back().kernel);
  return absl::OkStatus();
}

absl::Status Observer::After(const Step& step) {
  if (options_.trace != nullptr) {
    if (std::exchange(explaining_, false)) lane_.streams().device().Explain(nullptr);
    ASSIGN_OR_RETURN(spans_[open_.back()].end, MarkOn(step));
    open_.pop_back();
  }
  if (!options_.observe || step.kind == Step::Kind::kWait) return absl::OkStatus();
  if (IsWeightUpload(*step.node)) return absl::OkStatus();  // Its bytes are in its kernel's order.
  for (const Value* output : step.node->outputs()) {
    if (output != nullptr) RETURN_IF_ERROR(Show(step, *output));
  }
  return absl::OkStatus();
}

absl::Status Observer::Show(const Step& step, const Value& value) {
  Datum datum = lane_.slot(value).Whole();
  if (step.stream != kHostStream) RETURN_IF_ERROR(lane_.streams().Drain());
  const Tensor source = datum.tensor;
  if (source.space() != Space::kGpu) {
    if (datum.is_tensor()) {
      ASSIGN_OR_RETURN(datum.tensor, source.Clone());
    }
    if (value.plan.layout == Layout::kChannelsLast) {
      ASSIGN_OR_RETURN(datum.tensor, ToRowMajor(datum.tensor));
    }
    options_.observe(value, datum);
    return absl::OkStatus();
  }
  Device& device = lane_.streams().device();
  ASSIGN_OR_RETURN(datum.tensor, Tensor::Allocate(source.dtype(), source.dims()));
  if (source.size() > 0) {
    RETURN_IF_ERROR(device.Copy(datum.tensor.mutable_data(), Space::kHost, source.data(),
                                Space::kGpu, source.byte_size(),
                                lane_.handle(lane_.program().gpus()[value.plan.gpu].home)));
    RETURN_IF_ERROR(lane_.streams().Drain());
  }
  // A device of no vendor runs the host's kernels, which know only one layout.
  if (value.plan.layout == Layout::kChannelsLast && !device.info().vendor.empty()) {
    ASSIGN_OR_RETURN(datum.tensor, ToRowMajor(datum.tensor));
  }
  options_.observe(value, datum);
  return absl::OkStatus();
}

absl::Status Observer::Finish() {
  for (const Span& span : spans_) {
    ASSIGN_OR_RETURN(const double start, Microseconds(span.start));
    ASSIGN_OR_RETURN(const double end, Microseconds(span.end));
    options_.trace->push_back(
        {span.step->node, span.step->stream, start, end - start, span.kernel});
  }
  return absl::OkStatus();
}

}  // namespace onnxopt
