// The Device of a plug-in.
#ifndef ONNXOPT_RUNTIME_HIP_API_DEVICE_H_
#define ONNXOPT_RUNTIME_HIP_API_DEVICE_H_

#include <memory>

#include "runtime/hip/gpu.h"

namespace onnxopt::hip {

// As an index, it gives a device that only compiles.
inline constexpr int kNoGpu = -1;

using KernelWrapper = std::unique_ptr<Kernel> (*)(std::unique_ptr<Kernel>);

// Both are Unavailable where there is no such GPU.
absl::StatusOr<int> CountGpus();
absl::StatusOr<GpuProperties> QueryGpu(int index);

absl::StatusOr<std::unique_ptr<Device>> OpenHipDevice(int index, const GpuProperties& properties,
                                                      const SessionOptions& options,
                                                      KernelWrapper wrap = nullptr);

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_API_DEVICE_H_
