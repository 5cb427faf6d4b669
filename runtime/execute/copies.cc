// Moving bytes: between the host and a GPU, within one, and between two.
#include <cstring>

#include "onnxopt/status.h"
#include "runtime/execute/executor.h"

namespace onnxopt {

absl::Status Executor::CopyBytes(const Slot& from, int64_t from_offset, Slot& to, int64_t to_offset,
                                 int64_t bytes, int stream, const Node& node) {
  if (bytes == 0) return absl::OkStatus();
  if (stream != kHostStream && from.datum.tensor.space() == Space::kHost) {
    // Only pinned memory can be copied without blocking the host.
    ASSIGN_OR_RETURN(Slot staged,
                     lane_.Allocate(DType::kUint8, {bytes}, Space::kPinned, kHostStream));
    RETURN_IF_ERROR(MoveBytes(from, from_offset, staged, 0, bytes, kHostStream, node));
    return CopyBytes(staged, 0, to, to_offset, bytes, stream, node);
  }
  return stream != kHostStream && program_.has_several_gpus()
             ? RouteBytes(from, from_offset, to, to_offset, bytes, stream, node)
             : MoveBytes(from, from_offset, to, to_offset, bytes, stream, node);
}

int Executor::GpuOf(const Tensor& tensor, int stream) const {
  if (tensor.space() != Space::kGpu || stream == kHostStream) return -1;
  return lane_.streams().device().GpuOf(tensor.data(), program_.stream_gpus()[stream]);
}

// The GPU that has the source copies, on its relay unless `stream` is its own. Events keep the copy
// in its place on `stream`, so the host never waits.
absl::Status Executor::RouteBytes(const Slot& from, int64_t from_offset, Slot& to,
                                  int64_t to_offset, int64_t bytes, int stream, const Node& node) {
  Streams& streams = lane_.streams();
  const int source = GpuOf(from.datum.tensor, stream);
  const int target = GpuOf(to.datum.tensor, stream);
  if (source >= 0 && target >= 0 && !streams.device().Reaches(source, target)) {
    ASSIGN_OR_RETURN(Slot staged, lane_.Allocate(DType::kUint8, {bytes}, Space::kPinned, stream));
    RETURN_IF_ERROR(RouteBytes(from, from_offset, staged, 0, bytes, stream, node));
    return RouteBytes(staged, 0, to, to_offset, bytes, stream, node);
  }
  const int own = program_.stream_gpus()[stream];
  const int copier = source >= 0 ? source : target >= 0 ? target : own;
  const int via = copier == own ? stream : program_.gpus()[copier].relay;
  const GpuArenas& arenas = *lane_.gpu_arenas();
  const bool intrudes = target >= 0 && target != own && arenas.takes_turns();
  RETURN_IF_ERROR(streams.Order(stream, via));
  if (intrudes) RETURN_IF_ERROR(arenas.Begin(target, lane_.handle(via)));
  RETURN_IF_ERROR(MoveBytes(from, from_offset, to, to_offset, bytes, via, node));
  // The target's turn must not end before the copy does.
  if (intrudes) RETURN_IF_ERROR(streams.Order(via, program_.gpus()[target].relay));
  return streams.Order(via, stream);
}

absl::Status Executor::MoveBytes(const Slot& from, int64_t from_offset, Slot& to, int64_t to_offset,
                                 int64_t bytes, int stream, const Node& node) {
  const Tensor& source = from.datum.tensor;
  Tensor& target = to.datum.tensor;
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

absl::Status Executor::UploadWeight(const Step& step) {
  const Tensor& weight = program_.streamed().SourceOf(*step.node);
  ASSIGN_OR_RETURN(Slot * copy,
                   Materialize(*step.node->output(), weight.dtype(), weight.dims(), step.stream));
  if (weight.size() == 0) return absl::OkStatus();
  StreamHandle stream = lane_.handle(step.stream);
  RETURN_IF_ERROR(
      lane_.streams().device().UploadWeight(copy->datum.tensor.mutable_data(), weight, stream));
  if (auditor_ == nullptr) return absl::OkStatus();
  return auditor_->Check({step.node, Side::kGpu, {}, {RangeOf(*copy, 0, weight.byte_size())}},
                         stream);
}

}  // namespace onnxopt
