// A product's operands, whether it stands alone or in a fused call, and the packing of its weights.
#ifndef ONNXOPT_RUNTIME_HIP_PRODUCTS_OPERANDS_H_
#define ONNXOPT_RUNTIME_HIP_PRODUCTS_OPERANDS_H_

#include <cstddef>
#include <optional>
#include <vector>

#include "onnxopt/quantized.h"
#include "runtime/hip/products/tiling.h"
#include "runtime/hip/registry.h"

namespace onnxopt::hip {

// Slots are those of the node that runs; -1 stands for none.
struct ProductSlots {
  const Node* product = nullptr;  // For its attributes.
  int left = 0;
  int right = 1;
  int bias = -1;
  int residual = -1;
  bool residual_last = false;
  Curve curve;
  std::optional<QuantizedMatrix> packed = {};  // The right operand, which then has no slot.
  bool of_integers = false;  // Inputs 2 and 3 are the zero points of 8-bit operands.
  bool turned = false;       // `right` is the transpose of a MatMul's operand.
  bool reshapes = false;     // The residual has the result's shape, and that is not the product's.
};

// One for each output.
absl::StatusOr<std::vector<ProductSlots>> ReadProductSlots(const KernelRequest& request);

// The constant in `slot`, if it is not empty and the kernel can keep its own copy in its place, or
// have that streamed.
const Tensor* PackableWeights(const KernelRequest& request, absl::Span<const ProductSlots> products,
                              int slot);

// Appends `rows` rows of the right operand of `problem`, which is in host memory, in the order of
// the loader Packed.
void PackWeights(const Gpu& gpu, const ProductParams& problem, const ProductForm& form,
                 int64_t rows, std::vector<std::byte>& packed);
bool AreFinite(absl::Span<const std::byte> packed, DType dtype);
// Adds room for the rows that a tile may read beyond them.
void PadRows(const Gpu& gpu, std::vector<std::byte>& packed, int64_t rows);

// Where a kernel finds the weights that it has packed.
class PackedPlace {
 public:
  // Copies them to the GPU. If `slot` is streamed, they take the place of its plain bytes instead;
  // the result is empty if they are more than those, and the kernel must then do without packing.
  static absl::StatusOr<std::optional<PackedPlace>> Keep(const KernelRequest& request, int slot,
                                                         absl::Span<const std::byte> packed);

  const void* data(const KernelContext& context) const {
    return streamed_slot_ >= 0 ? context.input(streamed_slot_).data() : held_;
  }

 private:
  const void* held_ = nullptr;
  int streamed_slot_ = -1;
};

// Makes such rows the right operand.
void UsePackedWeights(ProductParams& problem, const ProductForm& form, const void* data);

// `data`, moved on by `elements` of `dtype`. An absent operand stays so.
inline void* Advanced(const void* data, Index elements, DType dtype) {
  if (data == nullptr) return nullptr;
  return static_cast<std::byte*>(const_cast<void*>(data)) + elements * (BitWidth(dtype) / 8);
}

inline void* DataOf(const Tensor& tensor) { return const_cast<void*>(tensor.data()); }

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_PRODUCTS_OPERANDS_H_
