// What an AMD GPU and the emulated one share.
#include "onnxopt/status.h"
#include "runtime/hip/api/hip.h"
#include "runtime/hip/driver.h"
#include "runtime/hip/products/method.h"

namespace onnxopt::hip {

DeviceInfo VendorInfo() {
  return {.name = "", .target = "hip-amd", .vendor = "AMD", .captures_mutual_waits = false};
}

void ReadArchitecture(const hipDeviceProp_t& device, GpuProperties& properties) {
  properties.architecture = FindArchitecture(device.gcnArchName);
  properties.architecture.lanes = device.warpSize;
  properties.max_shared_bytes = static_cast<int64_t>(device.sharedMemPerBlock);
}

bool MeansNoGpu(hipError_t error) { return error == hipErrorNoDevice; }

absl::Status ReserveSharedMemory(void* /*function*/, const GpuProperties& /*properties*/,
                                 const Grid& /*grid*/) {
  return absl::OkStatus();
}

absl::Status QueueFunction(void* function, const GpuProperties& /*properties*/, const Grid& grid,
                           void** argument, hipStream_t stream) {
  return ToStatus(
      hipModuleLaunchKernel(static_cast<hipFunction_t>(function), grid.x, grid.y, grid.z,
                            grid.threads, 1, 1, grid.shared_bytes, stream, argument, nullptr),
      "launch a kernel");
}

void PreloadGraph(hipGraphExec_t /*graph*/, hipStream_t /*stream*/) {}

// Products run on this project's kernels alone.
bool HasLibraries() { return false; }

std::vector<LibraryMethod> LibraryMethods(const LibraryRequest& /*request*/) { return {}; }

bool MapOperands(DType /*dtype*/, int /*tile_rows*/, int /*tile_columns*/,
                 MappedParams& /*params*/) {
  return false;
}

}  // namespace onnxopt::hip
