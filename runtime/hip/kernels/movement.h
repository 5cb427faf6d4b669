#ifndef ONNXOPT_RUNTIME_HIP_KERNELS_MOVEMENT_H_
#define ONNXOPT_RUNTIME_HIP_KERNELS_MOVEMENT_H_

#include "runtime/hip/kernels/nest.h"

namespace onnxopt::hip {

// Elements of a tensor, seen as another. The offset and the strides count elements.
struct StridedView {
  Dims dims;
  Dims strides;
  int64_t offset = 0;
};

// Copies a view into dense memory.
class Copier {
 public:
  // With `transposes`, it is quick too where the view's last axis is not the source's.
  Copier(Gpu& gpu, int element_bytes, bool transposes);

  absl::Status Copy(void* to, const void* from, const StridedView& view, void* stream) const;

 private:
  absl::Status CopyNest(void* to, const void* from, LoopNest loops, void* stream) const;
  absl::Status Transpose(void* to, const void* from, const LoopNest& loops, int row_axis,
                         void* stream) const;

  int element_bytes_;
  const DeviceFunction* strided_;
  const DeviceFunction* tiled_ = nullptr;
};

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_KERNELS_MOVEMENT_H_
