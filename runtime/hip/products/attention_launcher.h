// Picks and launches one of the attention kernels.
#ifndef ONNXOPT_RUNTIME_HIP_PRODUCTS_ATTENTION_LAUNCHER_H_
#define ONNXOPT_RUNTIME_HIP_PRODUCTS_ATTENTION_LAUNCHER_H_

#include <optional>
#include <vector>

#include "runtime/hip/gpu.h"
#include "runtime/hip/products/attention.hip"

namespace onnxopt::hip {

class AttentionLauncher {
 public:
  // `head_size` is the larger of the depth and the width, where both are the same for every input.
  static absl::StatusOr<AttentionLauncher> Create(Gpu& gpu, DType dtype,
                                                  std::optional<int64_t> head_size);

  // Sets the counts of tiles itself.
  absl::Status Launch(AttentionParams params, int64_t batch, void* stream) const;

 private:
  struct Variant {
    int queries;
    int keys;
    const DeviceFunction* function;
  };

  bool SuitsMatrixKernel(const AttentionParams& params) const;
  int WaveKeys(const MatrixInstruction& instruction, int split) const;
  int64_t SharedBytes(const Variant& variant, int keys) const;

  Gpu* gpu_ = nullptr;
  int element_bytes_ = 0;
  int padded_size_ = 0;
  const DeviceFunction* scalar_ = nullptr;
  std::vector<Variant> matrix_;  // The one with the most queries a block first.
};

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_PRODUCTS_ATTENTION_LAUNCHER_H_
