#ifndef ONNXOPT_RUNTIME_SESSION_OPEN_DEVICE_H_
#define ONNXOPT_RUNTIME_SESSION_OPEN_DEVICE_H_

#include <memory>
#include <string>
#include <vector>

#include "runtime/device/device.h"

namespace onnxopt {

// The device that options.device names. For "auto", adds to `notes` which one that is and why.
// The error is Unavailable only where the machine has no such GPU, or this build no plug-in for it.
absl::StatusOr<std::shared_ptr<Device>> OpenDevice(const SessionOptions& options,
                                                   std::vector<std::string>& notes);

// `first`, which OpenDevice gave for these options, as the first of `count` GPUs. Fails, with the
// way out, where the machine has too few.
absl::StatusOr<std::shared_ptr<Device>> WithGpus(std::shared_ptr<Device> first, int count,
                                                 const SessionOptions& options);
// The machine's numbers for those.
std::vector<int> CardsOf(const DeviceInfo& first, int count, const SessionOptions& options);

// A device with no memory and no streams, whose CreateKernel() and FinishLoading() compile for
// "gfx942" or "sm_90", say. That needs no GPU. Unavailable where the compiler is not installed.
absl::StatusOr<std::unique_ptr<Device>> OpenCompiler(const std::string& architecture,
                                                     const SessionOptions& options);

// Asks `device` for every kernel that a session of `model` would need there.
absl::Status RequireKernels(std::unique_ptr<Model> model, SessionOptions options, Device& device);

}  // namespace onnxopt

#endif  // ONNXOPT_RUNTIME_SESSION_OPEN_DEVICE_H_
