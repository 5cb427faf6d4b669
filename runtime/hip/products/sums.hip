// How a tile's sums lie in shared memory.
//
// Neighbouring rows must fall into different banks. Padding does that with the least arithmetic,
// and the GPUs that have asynchronous copies have room for it. In 64 KiB the largest tile has none,
// so there runs of eight sums change places instead.
#ifndef ONNXOPT_RUNTIME_HIP_PRODUCTS_SUMS_HIP_
#define ONNXOPT_RUNTIME_HIP_PRODUCTS_SUMS_HIP_

#include "runtime/hip/products/copies.hip"
#include "runtime/hip/products/problem.hip"

#ifdef ONNXOPT_DEVICE_CODE

namespace onnxopt::hip {

template <int kColumns>
constexpr int kSumsPitch = kColumns + (kAsynchronousCopies ? kSumsPadding : 0);

template <int kColumns>
ONNXOPT_DEVICE int SumOffset(int row, int column) {
  static_assert(kColumns % 32 == 0);
  return row * kSumsPitch<kColumns> + (kAsynchronousCopies ? column : column ^ (row & 3) * 8);
}

}  // namespace onnxopt::hip

#endif  // ONNXOPT_DEVICE_CODE

#endif  // ONNXOPT_RUNTIME_HIP_PRODUCTS_SUMS_HIP_
