// The host's side of nest.hip, and what else the general kernels share.
#ifndef ONNXOPT_RUNTIME_HIP_KERNELS_NEST_H_
#define ONNXOPT_RUNTIME_HIP_KERNELS_NEST_H_

#include "absl/functional/function_ref.h"
#include "onnxopt/axes.h"
#include "passes/fusion/views.h"
#include "runtime/hip/kernels/nest.hip"
#include "runtime/hip/registry.h"

namespace onnxopt::hip {

// Both take the outermost axis first. MakeNest fails beyond kMaxRank.
absl::StatusOr<Nest> MakeNest(absl::Span<const int64_t> dims);
Strides MakeStrides(absl::Span<const int64_t> strides);

// Calls `launch` with the innermost kMaxRank axes and each operand's offset, once for each point of
// the other axes. Nearly always that is once.
absl::Status ForEachInnerNest(const LoopNest& loops,
                              absl::FunctionRef<absl::Status(const LoopNest&, const Dims&)> launch);

Dims LayoutStrides(absl::Span<const int64_t> dims, Layout layout);
Dims Permuted(absl::Span<const int64_t> values, const Axes& order);

inline int ElementBytes(DType dtype) { return BitWidth(dtype) / 8; }
// Elements that a thread moves at once.
inline int VectorLength(DType dtype) { return ElementBytes(dtype) <= 2 ? 8 : 4; }
// The largest power of two up to 16 that divides every one of these sizes and addresses.
int WordBytes(std::initializer_list<int64_t> sizes, std::initializer_list<const void*> addresses);

absl::StatusOr<Scalar> MakeScalar(const Tensor& tensor, int index = 0);
Fault MakeFault(const KernelContext& context);
// Null for an omitted slot.
const void* InputData(const KernelContext& context, int slot);
absl::StatusOr<void*> OutputData(KernelContext& context, int slot = 0);

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_KERNELS_NEST_H_
