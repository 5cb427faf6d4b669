// The host's side of streaming.hip, and the joining of kernels into one launch of it.
#ifndef ONNXOPT_RUNTIME_HIP_PRODUCTS_STREAMING_H_
#define ONNXOPT_RUNTIME_HIP_PRODUCTS_STREAMING_H_

#include <memory>
#include <optional>

#include "runtime/hip/gpu.h"
#include "runtime/hip/kernels/row_norm.h"
#include "runtime/hip/products/streaming.hip"

namespace onnxopt::hip {

class Streamer {
 public:
  // Empty unless the GPU has a matrix instruction for these 16-bit floats.
  static std::optional<Streamer> Create(Gpu& gpu, DType dtype, Streamed kind);

  // Adds the segments of `problem` to the matrices of `params`, which must be of the same rows.
  // False unless they suit this kernel.
  bool Add(const ProductParams& problem, StreamingParams& params) const;
  // False, with nothing queued, if the rows do not fit in shared memory.
  absl::StatusOr<bool> Launch(StreamingParams params, void* stream) const;

  bool operator==(const Streamer&) const = default;

 private:
  const GpuProperties* properties_ = nullptr;
  const DeviceFunction* function_ = nullptr;
  Streamed kind_ = Streamed::kHalves;
  int staged_units_ = 0;  // Those that each wave has in shared memory.
};

// A kernel of products that a Streamer may compute.
class StreamableKernel : public Kernel {
 public:
  virtual const Streamer* streamer() const = 0;  // Null if it has none.
  virtual int left_slot() const = 0;
  // As Streamer::Add, for this execution.
  virtual absl::StatusOr<bool> AddTo(StreamingParams& params, KernelContext& context) const = 0;
};

// As Device::Join. It joins a normalisation, the products that alone read its result, and the
// multiplication of two of those.
std::unique_ptr<JointKernel> JoinStreamed(absl::Span<const NodeKernel> steps);

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_PRODUCTS_STREAMING_H_
