#ifndef ONNXOPT_RUNTIME_SIM_QUEUED_KERNEL_H_
#define ONNXOPT_RUNTIME_SIM_QUEUED_KERNEL_H_

#include <functional>
#include <memory>

#include "runtime/device/device.h"

namespace onnxopt::sim {

struct Launcher {
  std::function<void(StreamHandle, std::function<absl::Status()>)> queue;
  // Waits for the stream's work.
  std::function<void(StreamHandle)> drain;
};

// Makes a host kernel behave as a GPU's does: it reads its host slots when it is issued, and
// everything else when its turn comes.
std::unique_ptr<Kernel> MakeQueuedKernel(std::unique_ptr<Kernel> host_kernel, Launcher launcher);

}  // namespace onnxopt::sim

#endif  // ONNXOPT_RUNTIME_SIM_QUEUED_KERNEL_H_
