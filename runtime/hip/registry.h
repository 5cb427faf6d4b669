// The built-in GPU kernels by operator, and what their factories share.
#ifndef ONNXOPT_RUNTIME_HIP_REGISTRY_H_
#define ONNXOPT_RUNTIME_HIP_REGISTRY_H_

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "onnxopt/kernel.h"
#include "onnxopt/shapes.h"
#include "onnxopt/status.h"
#include "runtime/hip/gpu.h"

namespace onnxopt::hip {

struct KernelRequest {
  const Node& node;
  const Shapes& shapes;
  Gpu& gpu;
  WeightImages images = {};

  // Null unless the slot reads a streamed weight that the kernel may put in an order of its own.
  WeightImage* ImageIn(int slot) const {
    const auto found = images.find(slot);
    return found != images.end() ? found->second : nullptr;
  }
  // kUndefined for an omitted slot.
  DType input_type(int slot) const { return TypeOf(node.input(slot)); }
  DType output_type(int slot = 0) const { return TypeOf(node.output(slot)); }
  DType TypeOf(const Value* value) const {
    return value != nullptr ? shapes[*value].dtype : DType::kUndefined;
  }
};

using KernelOr = absl::StatusOr<std::unique_ptr<Kernel>>;

// By operator. A node of the domain "onnxopt" is "onnxopt::Op", without any "_suffix" of its name.
using Registry = std::map<std::string, KernelOr (*)(const KernelRequest&), std::less<>>;

KernelOr CreateGpuKernel(const KernelRequest& request);

// A kernel whose Run() is `run`.
std::unique_ptr<Kernel> MakeKernel(std::function<absl::Status(KernelContext&)> run);

// A kernel of one device function, which `run` launches.
std::unique_ptr<Kernel> MakeKernel(Gpu& gpu, KernelSource source,
                                   absl::Status (*run)(KernelContext&, const DeviceFunction&));

// "name<arguments...>"
std::string Instance(std::string_view name, std::initializer_list<absl::AlphaNum> arguments);

// The type in device code: "float", "Half", "Index". Unimplemented for one that it lacks.
absl::StatusOr<std::string> DeviceType(DType dtype);
// Likewise, but only for floating-point types.
absl::StatusOr<std::string> DeviceFloatType(DType dtype);
// An unsigned type as wide as `dtype`, for kernels that only move elements.
absl::StatusOr<std::string> DeviceBitsType(DType dtype);

inline bool IsAligned(const void* data, int64_t bytes = 16) {
  return reinterpret_cast<uintptr_t>(data) % bytes == 0;
}

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_REGISTRY_H_
