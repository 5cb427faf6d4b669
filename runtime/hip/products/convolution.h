// A convolution's operands, whether it stands alone or in a fused call.
#ifndef ONNXOPT_RUNTIME_HIP_PRODUCTS_CONVOLUTION_H_
#define ONNXOPT_RUNTIME_HIP_PRODUCTS_CONVOLUTION_H_

#include <optional>

#include "absl/functional/function_ref.h"
#include "ir/ops/window.h"
#include "runtime/hip/kernels/body.h"
#include "runtime/hip/products/operands.h"

namespace onnxopt::hip {

inline int64_t Product(absl::Span<const int64_t> sizes) { return ElementCount(sizes).value_or(0); }

// One execution, with a window of at least two axes.
struct Convolution {
  Window window;
  Plane in;
  Plane out;
  Epilogue epilogue;
  DType in_type;
  DType out_type;
  Index line = 0;  // If not zero, the step in `out` along the first of two spatial axes.
};

class ConvOperands {
 public:
  static absl::StatusOr<ConvOperands> Create(const KernelRequest& request);

  const ProductSlots& slots() const { return slots_; }
  // The filter, if it is a constant of which the kernel must then keep a copy. Only for Create.
  const Tensor* filter() const { return filter_.data() != nullptr ? &filter_ : nullptr; }
  void DropFilter() { filter_ = Tensor(filter_.dtype(), filter_.dims(), nullptr); }
  bool channels_last() const { return channels_last_; }  // The image is expected to be.
  int filter_rank() const { return filter_rank_; }       // -1 when unknown.

  // Whether the node's input is a part of the filter or of a bias that was dequantised.
  bool Holds(int slot, bool has_filter) const;
  Tensor Filter(const KernelContext& context) const;  // It may have no data.
  absl::StatusOr<Convolution> Read(KernelContext& context) const;

 private:
  absl::StatusOr<Plane> ReadImage(const KernelContext& context, Dims& dims) const;

  ProductSlots slots_;
  std::optional<BodySizer> sizer_;  // Where the image is a view.
  Tensor filter_;
  Tensor bias_;  // On the GPU, if it was dequantised.
  std::vector<int> dequantized_;
  bool channels_last_ = false;
  int filter_rank_ = -1;
};

// Calls `launch` on parts of `conv` that `fits` takes, or that are one pixel. Each is whole images,
// or else a run of neighbouring pixels of one image, so that the planes keep their steps.
absl::Status ForEachPart(Convolution conv, bool transposed,
                         absl::FunctionRef<bool(const Window&)> fits,
                         absl::FunctionRef<absl::Status(const Convolution&)> launch);

// The results of a ConvTranspose that are a stride apart meet the same taps, and are an ordinary
// convolution with those: a phase. These are the phases' filters, by the place of their first tap,
// or none unless it has one or two axes, no dilation, and a tap for every phase.
absl::StatusOr<std::vector<Tensor>> PhaseFilters(const Node& node, const Tensor& filter);
// Calls launch(part, phase) for convolutions that make up the transposed one.
absl::Status ForEachPhase(const Convolution& conv,
                          absl::FunctionRef<absl::Status(const Convolution&, int)> launch);

// Null unless each result reads so few channels that the matrix instructions would mostly idle.
KernelOr CreateDepthwise(const KernelRequest& request, ConvOperands operands);

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_PRODUCTS_CONVOLUTION_H_
