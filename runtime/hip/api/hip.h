// The HIP API: AMD's own, or its mapping onto CUDA.
#ifndef ONNXOPT_RUNTIME_HIP_API_HIP_H_
#define ONNXOPT_RUNTIME_HIP_API_HIP_H_

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "runtime/hip/gpu.h"

#ifdef ONNXOPT_HIP_NVIDIA
#include "runtime/hip/api/hip_on_cuda.h"
#else
#include "runtime/hip/api/hip_on_rocm.h"
#endif

namespace onnxopt::hip {

// `action` completes "cannot ...".
absl::Status ToStatus(hipError_t error, std::string_view action);

// The rest differs by vendor, and stands in amd/, nvidia/ and emu/.

// Nothing of HIP may be called before this succeeds. Unavailable where the machine has no sign of
// the vendor's software or GPUs.
absl::Status LoadToolkit();
// Fails if the compiler is too old or too new for `architecture`.
absl::Status CheckCompiler(const std::string& architecture);
DeviceInfo VendorInfo();  // The target and the vendor.
void ReadArchitecture(const hipDeviceProp_t& device, GpuProperties& properties);
absl::Status ReserveSharedMemory(void* function, const GpuProperties& properties, const Grid& grid);
absl::Status QueueFunction(void* function, const GpuProperties& properties, const Grid& grid,
                           void** argument, hipStream_t stream);
void PreloadGraph(hipGraphExec_t graph, hipStream_t stream);
// Whether counting the GPUs failed because the machine has none, rather than a broken driver.
bool MeansNoGpu(hipError_t error);

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_API_HIP_H_
