#include "onnxopt/status.h"
#include "runtime/hip/api/hip.h"
#include "runtime/hip/driver.h"

namespace onnxopt::hip {

DeviceInfo VendorInfo() {
  return {.name = "", .target = "hip-nvidia", .vendor = "NVIDIA", .amends_in_flight = true};
}

void ReadArchitecture(const hipDeviceProp_t& device, GpuProperties& properties) {
  properties.architecture = FindArchitecture(absl::StrCat("sm_", device.major, device.minor));
  properties.max_shared_bytes = static_cast<int64_t>(device.sharedMemPerBlockOptin);
}

// CUDA has one error for a driver that is too old and for none at all, whose version is zero.
bool MeansNoGpu(hipError_t error) {
  int version = 0;
  return error == cudaErrorNoDevice || error == cudaErrorStubLibrary ||
         (error == cudaErrorInsufficientDriver && cudaDriverGetVersion(&version) == cudaSuccess &&
          version == 0);
}

// The plug-in is linked with it.
absl::Status LoadToolkit() { return absl::OkStatus(); }

absl::Status CheckCompiler(const std::string& architecture) {
  int count = 0;
  static_cast<void>(nvrtcGetNumSupportedArchs(&count));
  std::vector<int> known(count);
  static_cast<void>(nvrtcGetSupportedArchs(known.data()));
  for (const int number : known) {
    if (architecture == absl::StrCat("sm_", number)) return absl::OkStatus();
  }
  return absl::FailedPreconditionError(
      absl::StrCat(CompilerVersion(), " cannot compile for ", architecture));
}

std::string CompilerVersion() {
  int major = 0;
  int minor = 0;
  static_cast<void>(nvrtcVersion(&major, &minor));
  return absl::StrCat("NVRTC ", major, ".", minor);
}

bool CompilesInParallel() { return true; }

std::vector<std::string> CompilerFlags(const std::string& architecture) {
  // Code is compiled for the very GPU that runs it, so it may use Hopper's own instructions.
  return {absl::StrCat("--gpu-architecture=", architecture,
                       FindArchitecture(architecture).features.copy_engine ? "a" : ""),
          "--std=c++17", "--device-as-default-execution-space", "--fmad=false"};
}

absl::Status ReserveSharedMemory(void* function, const GpuProperties& properties,
                                 const Grid& grid) {
  // Static and dynamic shared memory together pass 48 KiB only on request. The request is always
  // for the most, so that threads do not undo each other's.
  if (grid.shared_bytes > (32 << 10)) {
    cudaFuncAttributes attributes;
    RETURN_IF_ERROR(ToStatus(cudaFuncGetAttributes(&attributes, function), "query a kernel"));
    if (attributes.maxDynamicSharedSizeBytes < grid.shared_bytes) {
      const int most = static_cast<int>(properties.max_shared_bytes - attributes.sharedSizeBytes);
      RETURN_IF_ERROR(ToStatus(
          cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, most),
          "reserve shared memory"));
    }
  }
  return absl::OkStatus();
}

absl::Status QueueFunction(void* function, const GpuProperties& properties, const Grid& grid,
                           void** argument, hipStream_t stream) {
  // From Hopper on, a kernel may start while the one before it runs: see AwaitEarlierKernels().
  cudaLaunchAttribute hopper[2] = {};
  hopper[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  hopper[0].val.programmaticStreamSerializationAllowed = 1;
  hopper[1].id = cudaLaunchAttributeClusterDimension;
  hopper[1].val.clusterDim.x = grid.cluster[0];
  hopper[1].val.clusterDim.y = grid.cluster[1];
  hopper[1].val.clusterDim.z = grid.cluster[2];
  const bool has_clusters = grid.cluster != Grid().cluster;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(grid.x, grid.y, grid.z);
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = stream;
  config.attrs = hopper;
  config.numAttrs = !properties.architecture.features.dependent_launch ? 0 : has_clusters ? 2 : 1;
  return ToStatus(cudaLaunchKernelExC(&config, function, argument), "launch a kernel");
}

void PreloadGraph(hipGraphExec_t graph, hipStream_t stream) {
  ToStatus(cudaGraphUpload(graph, stream), "").IgnoreError();
}

}  // namespace onnxopt::hip
