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
  // `has_cache` says that the model has state, of which the keys may be part.
  static absl::StatusOr<AttentionLauncher> Create(Gpu& gpu, DType dtype,
                                                  std::optional<int64_t> head_size, bool has_cache);

  // Sets the counts of tiles itself.
  absl::Status Launch(AttentionParams params, int64_t batch, const KernelContext& context) const;

 private:
  struct Variant {
    int queries;
    int keys;
    int waves;
    const DeviceFunction* function;
  };

  bool SuitsMatrixKernel(const AttentionParams& params) const;
  absl::Status LaunchFewQueries(const Variant& variant, AttentionParams params, int64_t blocks,
                                const KernelContext& context) const;
  int WaveKeys(const MatrixInstruction& instruction, int split) const;
  int64_t SharedBytes(const Variant& variant, int keys) const;

  Gpu* gpu_ = nullptr;
  int element_bytes_ = 0;
  int padded_size_ = 0;
  const DeviceFunction* scalar_ = nullptr;
  const DeviceFunction* merge_ = nullptr;
  std::vector<Variant> matrix_;  // The one with the most queries a block first.
};

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_PRODUCTS_ATTENTION_LAUNCHER_H_
