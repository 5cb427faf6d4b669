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
  // What is foreseen of the launches.
  struct Outlook {
    DType dtype;
    int64_t depth = 0;  // Zero where these two are not known.
    int64_t width = 0;
    bool has_cache = false;  // The model has state, of which the keys may be part.
    bool has_masks = false;
  };
  static absl::StatusOr<AttentionLauncher> Create(Gpu& gpu, const Outlook& outlook);

  // Sets the counts of tiles itself, and `even_biases` unless the caller knows better.
  absl::Status Launch(AttentionParams params, int64_t batch, const KernelContext& context) const;

 private:
  struct Variant {
    int queries;
    int keys;
    int waves;
    bool by_group;  // It uses warp-group instructions.
    const DeviceFunction* function;
  };

  bool HasEvenRows(const Heads& heads) const;
  bool SuitsMatrixKernel(const AttentionParams& params) const;
  absl::Status LaunchFewQueries(const Variant& variant, AttentionParams params, int64_t blocks,
                                const KernelContext& context) const;
  int WaveKeys(const MatrixInstruction& instruction, int split) const;
  int64_t SharedBytes(const Variant& variant, int keys) const;

  Gpu* gpu_ = nullptr;
  int element_bytes_ = 0;
  int padded_size_ = 0;
  bool whole_chunks_ = true;
  const DeviceFunction* scalar_ = nullptr;
  const DeviceFunction* merge_ = nullptr;
  std::vector<Variant> matrix_;  // The one with the most queries a block first.
};

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_PRODUCTS_ATTENTION_LAUNCHER_H_
