#ifndef ONNXOPT_RUNTIME_HIP_KERNELS_MOVEMENT_H_
#define ONNXOPT_RUNTIME_HIP_KERNELS_MOVEMENT_H_

#include "runtime/hip/kernels/movement.hip"
#include "runtime/hip/kernels/nest.h"

namespace onnxopt::hip {

// Elements to move. Offsets and strides count elements.
struct Copying {
  struct Side {
    Dims strides;
    int64_t offset = 0;
  };

  Dims dims;
  Side to;
  Side from;
};

class Copier {
 public:
  // With `transposes`, it is quick too where the two sides' fastest axes differ.
  Copier(Gpu& gpu, int element_bytes, bool transposes);

  // Gathers copies into as few launches as it can.
  class Queue {
   public:
    Queue(const Copier& copier, void* stream) : copier_(copier), stream_(stream) {}

    absl::Status Add(void* to, const void* from, const Copying& copying);
    absl::Status Flush();

   private:
    absl::Status AddNest(void* to, const void* from, LoopNest loops);

    const Copier& copier_;
    void* stream_;
    CopyParams params_ = {};
    int size_ = 0;
    int64_t most_words_ = 0;
  };

 private:
  absl::Status Transpose(void* to, const void* from, const LoopNest& loops, int row_axis,
                         void* stream) const;

  int element_bytes_;
  const DeviceFunction* strided_;
  const DeviceFunction* tiled_ = nullptr;
};

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_KERNELS_MOVEMENT_H_
