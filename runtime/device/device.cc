#include "runtime/device/device.h"

#include "onnxopt/status.h"

namespace onnxopt {
namespace {

absl::Status CannotCapture(const Device& device) {
  return Unsupported("device '", device.info().name, "' cannot capture graphs");
}

}  // namespace

absl::Status Device::UploadWeight(void* to, const Tensor& weight, StreamHandle stream) {
  return Copy(to, Space::kGpu, weight.data(), weight.space(), weight.byte_size(), stream);
}

absl::Status Device::BeginCapture(StreamHandle /*stream*/) { return CannotCapture(*this); }

absl::StatusOr<ReplayHandle> Device::EndCapture(StreamHandle /*stream*/) {
  return CannotCapture(*this);
}

absl::Status Device::Replay(ReplayHandle /*replay*/, StreamHandle /*stream*/) {
  return CannotCapture(*this);
}

absl::Status Device::Amend(ReplayHandle /*replay*/, int /*first*/, int /*end*/,
                           absl::FunctionRef<absl::Status()> /*issue*/) {
  return CannotCapture(*this);
}

}  // namespace onnxopt
