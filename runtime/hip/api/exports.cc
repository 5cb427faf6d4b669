// The entry points of a real GPU's plug-in.
#include "runtime/hip/api/device.h"

namespace onnxopt::hip {

extern "C" [[gnu::visibility("default")]] void OnnxOptOpenGpu(
    int index, const SessionOptions& options, absl::StatusOr<std::unique_ptr<Device>>* result) {
  const absl::StatusOr<GpuProperties> properties = QueryGpu(index);
  *result = properties.ok() ? OpenHipDevice(index, *properties, options) : properties.status();
}

extern "C" [[gnu::visibility("default")]] int OnnxOptCountGpus() { return CountGpus().value_or(0); }

extern "C" [[gnu::visibility("default")]] void OnnxOptOpenCompiler(
    const char* architecture, const SessionOptions& options,
    absl::StatusOr<std::unique_ptr<Device>>* result) {
  *result = OpenHipDevice(
      kNoGpu, {.name = architecture, .architecture = FindArchitecture(architecture)}, options);
}

}  // namespace onnxopt::hip
