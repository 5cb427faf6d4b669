#include "runtime/device/device.h"

#include <algorithm>

#include "onnxopt/status.h"

namespace onnxopt {
namespace {

absl::Status CannotCapture(const Device& device) {
  return Unsupported("device '", device.info().name, "' cannot capture graphs");
}

}  // namespace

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

bool Overlap(const Tensor& a, const Tensor& b) {
  const auto start = [](const Tensor& t) { return reinterpret_cast<uintptr_t>(t.data()); };
  return std::max(start(a), start(b)) <
         std::min(start(a) + a.byte_size(), start(b) + b.byte_size());
}

}  // namespace onnxopt
