// The operands of a product that are stored in fewer bits than they are multiplied in.
#ifndef ONNXOPT_RUNTIME_HIP_PRODUCTS_QUANTIZED_H_
#define ONNXOPT_RUNTIME_HIP_PRODUCTS_QUANTIZED_H_

#include "onnxopt/quantized.h"
#include "runtime/hip/products/streaming.hip"
#include "runtime/hip/products/tiling.h"
#include "runtime/hip/registry.h"

namespace onnxopt::hip {

// A right operand for the loader Unpacked. The kernel reads the node's own inputs, but for constant
// levels that do not run along the depth: of those it holds a transposed copy instead.
class PackedOperand {
 public:
  // The slots of `matrix` are those of the request's node. Chooses the form's right loader.
  static absl::StatusOr<PackedOperand> Create(const KernelRequest& request,
                                              const QuantizedMatrix& matrix, ProductForm& form);

  bool HoldsInput(int slot) const { return levels_ != nullptr && slot == matrix_.levels.slot; }
  // How a Streamer would read it, if one can.
  std::optional<Streamed> streamed() const { return streamed_; }
  PackedWeights Describe(const KernelContext& context) const;

 private:
  QuantizedMatrix matrix_;
  const void* levels_ = nullptr;
  const void* codes_ = nullptr;
  std::optional<Streamed> streamed_;
};

// For MatMulInteger and ConvInteger, whose inputs 0 and 1 are 8-bit integers: chooses the loaders
// that widen them.
absl::Status UseIntegerLoaders(const KernelRequest& request, ProductForm& form);

// The zero points in `slot`, for an operand whose lines (rows, columns or filters) hold `depth`
// elements each. The problem starts at `first_line`.
ZeroPoints ZeroPointsOf(const KernelContext& context, int slot, int64_t depth, int64_t first_line);

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_PRODUCTS_QUANTIZED_H_
