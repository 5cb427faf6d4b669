#include "tools/ort_provider/partition.h"

#include <algorithm>

#include "tools/ort_provider/run.h"
#include "tools/ort_provider/transfer.h"

namespace onnxopt::ort {

// The session works on ONNX Runtime's own tensors where they are as its plan wants them. Any other
// is copied, before or after the run.
class Partition::Call {
 public:
  Call(const Partition& partition, OrtKernelContext* context)
      : session_(*partition.session_),
        graph_(session_.model().graph()),
        memory_(*partition.memory_),
        shares_device_(partition.shares_device_),
        context_(context),
        run_(Run::Current(memory_)),
        may_lag_(run_ != nullptr && run_->is_alone() && shares_device_) {}

  absl::Status Execute() {
    ASSIGN_OR_RETURN(channel_, ChannelFor(memory_));
    if (void* other = context_.GetGPUComputeStream()) {
      RETURN_IF_ERROR(channel_->Follow(other));
      may_lag_ = false;
    }
    if (run_ == nullptr) {
      // On a thread of ONNX Runtime's, the inputs may still be on their way in the caller's run.
      RETURN_IF_ERROR(memory_.FollowAllChannels(*channel_));
      RETURN_IF_ERROR(channel_->Wait());
    }
    for (size_t slot = 0; slot < graph_.inputs().size(); ++slot) {
      const Value& input = *graph_.inputs()[slot];
      RETURN_IF_ERROR(Within(input.name, AddInput(input, context_.GetInput(slot))));
    }
    ASSIGN_OR_RETURN(
        std::unique_ptr<PendingRun> work,
        session_.RunAsyncInto(inputs_, std::bind_front(&Call::PlaceOutput, this),
                              shares_device_ ? std::optional(channel_->stream()) : std::nullopt));
    LogProgress();
    if (may_lag_ && late_outputs_.empty()) {
      run_->WaitAtEnd(std::move(work));
      return absl::OkStatus();
    }
    ASSIGN_OR_RETURN(const std::vector<Datum> results, work->Wait());
    for (const auto& [slot, target] : late_outputs_)
      RETURN_IF_ERROR(CopyResult(results[slot].tensor, target));
    return absl::OkStatus();
  }

 private:
  bool IsUsable(const Located& located, bool wants_gpu) {
    if (located.tensor.size() == 0) return true;
    // Only a run's own blocks may be freed under it, and the host's memory is not in stream order.
    may_lag_ &= wants_gpu && located.memory.get() == &memory_;
    if (located.memory == nullptr) return !wants_gpu;
    return wants_gpu && shares_device_ && memory_.Reaches(*located.memory);
  }

  absl::StatusOr<Tensor> In(Space space, const Tensor& tensor) {
    return tensor.space() == space ? tensor : session_.CopyTo(tensor, space);
  }

  absl::Status AddInput(const Value& input, const OrtValue* value) {
    if (value == nullptr) return Invalid("it has no value");
    ASSIGN_OR_RETURN(Located located, Locate(value, &memory_));
    const bool wants_gpu = input.plan.side == Side::kGpu && session_.device_name() != "cpu";
    if (!IsUsable(located, wants_gpu)) {
      ASSIGN_OR_RETURN(const Tensor host, OnHost(located));
      ASSIGN_OR_RETURN(located.tensor, In(wants_gpu ? Space::kGpu : Space::kHost, host));
    } else if (located.is_callers && !std::exchange(follows_caller_, true)) {
      RETURN_IF_ERROR(memory_.FollowCaller(*channel_));
    }
    inputs_[input.name] = located.tensor;
    return absl::OkStatus();
  }

  absl::StatusOr<std::optional<Tensor>> PlaceOutput(int slot, DType dtype,
                                                    absl::Span<const int64_t> dims) {
    const Ort::UnownedValue value = context_.GetOutput(slot, dims.data(), dims.size());
    ASSIGN_OR_RETURN(const Located target, Locate(value, &memory_));
    if (target.tensor.dtype() != dtype) {
      return Invalid("output '", graph_.outputs()[slot]->name, "' is ", DTypeName(dtype),
                     ", but its memory holds ", DTypeName(target.tensor.dtype()));
    }
    const auto& reads = graph_.return_node().plan.reads;
    const bool on_gpu = session_.device_name() != "cpu" && reads[slot] == Access::kGpu;
    // It is too late to put the run behind the caller's work, but not a copy after it.
    const bool is_ready = !target.is_callers || follows_caller_ || memory_.IsOnCallersStream();
    if (IsUsable(target, on_gpu) && is_ready && !IsAnInput(target.tensor)) return target.tensor;
    late_outputs_.emplace_back(slot, target);
    return std::nullopt;
  }

  absl::Status CopyResult(const Tensor& result, const Located& target) {
    if (result.space() == Space::kGpu && shares_device_)
      return CopyNow({result, memory_.shared_from_this()}, target);
    ASSIGN_OR_RETURN(const Tensor host, In(Space::kHost, result));
    return CopyNow({host}, target);
  }

  bool IsAnInput(const Tensor& output) const {
    return std::ranges::any_of(
        inputs_, [&](const auto& input) { return Overlap(output, input.second.tensor); });
  }

  void LogProgress() const {
    const Ort::Logger logger = context_.GetLogger();
    if (logger.GetLoggingSeverityLevel() > ORT_LOGGING_LEVEL_VERBOSE) return;
    const SessionStats stats = session_.stats();
    const Ort::Status ignored = logger.LogMessage(
        ORT_LOGGING_LEVEL_VERBOSE, "onnx-opt", 0, kProviderName,
        absl::StrCat("of ", stats.runs, " earlier runs, ", stats.replays, " were replayed; ",
                     late_outputs_.size(), " outputs take an extra copy")
            .c_str());
  }

  Session& session_;
  const Graph& graph_;
  Memory& memory_;
  const bool shares_device_;
  const Ort::KernelContext context_;
  Run* const run_;
  bool may_lag_;  // The GPU may still be at work when the call returns.
  bool follows_caller_ = false;
  std::shared_ptr<Channel> channel_;
  Inputs inputs_;
  std::vector<std::pair<int, Located>> late_outputs_;
};

Partition::Partition(Loader loader, std::shared_ptr<Memory> memory, bool shares_device)
    : OrtNodeComputeInfo{},
      loader_(std::move(loader)),
      memory_(std::move(memory)),
      shares_device_(shares_device) {
  ort_version_supported = ORT_API_VERSION;
  CreateState = [](OrtNodeComputeInfo* self, OrtNodeComputeContext* /*context*/,
                   void** state) -> OrtStatus* {
    *state = self;
    return Answer([&] { return static_cast<Partition*>(self)->Load(); });
  };
  Compute = [](OrtNodeComputeInfo* self, void* /*state*/, OrtKernelContext* context) {
    return Answer([&] { return Call(*static_cast<Partition*>(self), context).Execute(); });
  };
  ReleaseState = [](OrtNodeComputeInfo* /*self*/, void* /*state*/) {};
}

absl::Status Partition::Load() {
  if (session_ != nullptr) return absl::OkStatus();
  ASSIGN_OR_RETURN(session_, std::exchange(loader_, nullptr)());
  return absl::OkStatus();
}

}  // namespace onnxopt::ort
