#include "onnxopt/status.h"
#include "runtime/hip/driver.h"
// HIP's headers come last.
#include "runtime/hip/api/hip.h"

namespace onnxopt::hip {

DeviceInfo VendorInfo() { return {.name = "", .target = "hip-amd", .vendor = "AMD"}; }

void ReadArchitecture(const hipDeviceProp_t& device, GpuProperties& properties) {
  properties.architecture = device.gcnArchName;
  properties.max_shared_bytes = static_cast<int64_t>(device.sharedMemPerBlock);
}

bool MeansNoGpu(hipError_t error) { return error == hipErrorNoDevice; }

std::vector<std::string> CompilerFlags(const std::string& architecture) {
  return {absl::StrCat("--offload-arch=", architecture), "-std=c++17", "-O3", "-ffp-contract=off"};
}

absl::Status LaunchFunction(void* function, const GpuProperties& /*properties*/, const Grid& grid,
                            const void* params, void* stream) {
  void* argument = const_cast<void*>(params);
  return ToStatus(hipModuleLaunchKernel(static_cast<hipFunction_t>(function), grid.x, grid.y,
                                        grid.z, grid.threads, 1, 1, grid.shared_bytes,
                                        static_cast<hipStream_t>(stream), &argument, nullptr),
                  "launch a kernel");
}

}  // namespace onnxopt::hip
