// Copies made by a kernel. For small ones that is quicker than a copy engine, because handing a
// stream from the multiprocessors to an engine and back takes longer than the copy.
#ifndef ONNXOPT_RUNTIME_HIP_KERNELS_TRANSFER_H_
#define ONNXOPT_RUNTIME_HIP_KERNELS_TRANSFER_H_

#include "runtime/hip/kernels/transfer.hip"
#include "runtime/hip/registry.h"

namespace onnxopt::hip {

class TransferKernel {
 public:
  explicit TransferKernel(Gpu& gpu)
      : function_(gpu.Require({"kernels/transfer.hip", "Transfer", "TransferParams"})) {}

  bool Takes(const void* to, Space to_space, const void* from, Space from_space,
             int64_t bytes) const {
    return function_->loaded() && to_space != Space::kHost && from_space != Space::kHost &&
           bytes <= kMostBytes && IsAligned(to) && IsAligned(from);
  }

  absl::Status Queue(void* to, const void* from, int64_t bytes, void* stream) const {
    const TransferParams params = {static_cast<U8*>(to), static_cast<const U8*>(from), bytes};
    return function_->Launch(GridFor(CeilDiv(bytes, 16)), params, stream);
  }

 private:
  static constexpr int64_t kMostBytes = 1 << 20;

  const DeviceFunction* function_;
};

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_KERNELS_TRANSFER_H_
