// How our GPUs and their memory are known to ONNX Runtime.
#ifndef ONNXOPT_TOOLS_ORT_PROVIDER_DEVICES_H_
#define ONNXOPT_TOOLS_ORT_PROVIDER_DEVICES_H_

#include <string_view>

#include "absl/types/span.h"
#include "tools/ort_provider/ort.h"

namespace onnxopt::ort {

// The first call finds the GPUs. `version` is ONNX Runtime's, such as "1.26.0".
void FindDevices(std::string_view version);
// Whether that is at least 1.`minor`.
bool IsAtLeast(int minor);

// One for each GPU, or else one that stands in for a GPU. Returns how many it wrote.
size_t CreateDevices(OrtEpFactory& factory, absl::Span<const OrtHardwareDevice* const> hardware,
                     absl::Span<OrtEpDevice*> devices);

// These give a GPU's number, or kNoGpu.
int GpuOf(const OrtKeyValuePairs* device_metadata);
int GpuOf(const OrtMemoryDevice* label);

bool IsHostMemory(const OrtMemoryDevice* label);
// The memory of one of our devices, under the name that we give it or under another that it has.
bool IsOurMemory(const OrtMemoryDevice* label);

// It lasts as long as the process.
const OrtMemoryInfo* MemoryInfoOf(int gpu);

}  // namespace onnxopt::ort

#endif  // ONNXOPT_TOOLS_ORT_PROVIDER_DEVICES_H_
