#include "runtime/execute/host_device.h"

#include <cstdlib>
#include <cstring>

#include "ir/support/text.h"
#include "onnxopt/status.h"
#include "passes/planning/binding.h"
#include "runtime/execute/host_kernel.h"

namespace onnxopt {

absl::StatusOr<void*> HostDevice::Allocate(Space /*space*/, int64_t bytes) {
  void* data = nullptr;
  if (posix_memalign(&data, kArenaAlignment, bytes) == 0) return data;
  return absl::ResourceExhaustedError("out of host memory: " + FormatBytes(bytes) + " are needed");
}

void HostDevice::Free(Space /*space*/, void* data) { std::free(data); }

absl::StatusOr<double> HostDevice::MicrosecondsBetween(EventHandle /*start*/, EventHandle /*end*/) {
  return Unsupported("the host has no timed events");
}

absl::Status HostDevice::Copy(void* to, Space /*to_space*/, const void* from, Space /*from_space*/,
                              int64_t bytes, StreamHandle /*stream*/) {
  std::memmove(to, from, bytes);
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Kernel>> HostDevice::CreateKernel(const Node& node,
                                                                 const Shapes& shapes,
                                                                 const WeightImages& /*images*/) {
  return CreateHostKernel(node, shapes, {});
}

}  // namespace onnxopt
