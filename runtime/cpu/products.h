// Batched products and convolutions over Gemm(), which the float and the quantised operators share.
#ifndef ONNXOPT_RUNTIME_CPU_PRODUCTS_H_
#define ONNXOPT_RUNTIME_CPU_PRODUCTS_H_

#include <memory>

#include "ir/ops/matmul.h"
#include "runtime/cpu/call.h"
#include "runtime/cpu/gemm.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/rows.h"
#include "runtime/cpu/strided.h"
#include "runtime/cpu/taps.h"

namespace onnxopt::cpu {

// Whether the whole batch shares its right operand, and so is one product with more rows.
inline bool SharesWeights(const MatrixProduct& product) {
  for (size_t axis = 0; axis < product.batch.size(); ++axis) {
    if (product.batch[axis] != 1 && product.b_strides[axis] != 0) return false;
  }
  return true;
}

template <typename T, typename Out>
void MultiplyBatch(const MatrixProduct& product, const T* a, const T* b, Out* c) {
  const int64_t count = Product(product.batch);
  const GemmShape shape{product.m * (SharesWeights(product) ? count : 1), product.n, product.k,
                        false, product.transpose_b};
  if (SharesWeights(product)) return Gemm(shape, a, b, c);
  const Walk walk{product.batch, product.a_strides, product.b_strides};
  ForEachProduct(count, shape, [&](int64_t i) {
    const Cursor at(walk, i);
    Gemm(shape, a + at.from(), b + at.to(), c + i * shape.m * shape.n);
  });
}

// A convolution without its bias: each group's filters times the columns of its windows.
template <typename T, typename Out>
void Convolve(const Window& window, const T* x, const T* w, Out* y) {
  const Taps taps(window);
  const int64_t channels = window.in_channels / window.groups;
  const GemmShape shape{window.out_channels / window.groups, taps.windows, channels * taps.taps};
  const auto is_zero = [](int64_t pad) { return pad == 0; };
  const bool pointwise = taps.taps == 1 && window.input == window.output &&
                         std::ranges::all_of(window.pads_begin, is_zero) &&
                         std::ranges::all_of(window.pads_end, is_zero);
  ForEachProduct(window.batch * window.groups, shape, [&](int64_t i) {
    const T* columns = x + i * channels * taps.pixels;
    std::unique_ptr<T[]> unfolded;
    if (!pointwise) {
      const std::optional<int64_t> size = ElementCount({shape.k, shape.n});
      if (!size) throw std::bad_alloc();
      unfolded = std::make_unique_for_overwrite<T[]>(*size);
      ParallelFor(channels, taps.taps * taps.windows, [&](int64_t begin, int64_t end) {
        for (int64_t c = begin; c < end; ++c) {
          ImageToColumns(taps, columns + c * taps.pixels, &unfolded[c * taps.taps * taps.windows]);
        }
      });
      columns = unfolded.get();
    }
    Gemm(shape, w + i % window.groups * shape.m * shape.k, columns, y + i * shape.m * shape.n);
  });
}

// `bias` has one element a channel of `y`, or is null.
template <typename T>
void AddBias(const Window& window, const T* bias, T* y) {
  if (bias == nullptr) return;
  const int64_t pixels = Product(window.output);
  for (int64_t plane = 0; plane < window.batch * window.out_channels; ++plane, y += pixels) {
    ScaleRow<T>(y, pixels, 0, 1, bias[plane % window.out_channels], y);
  }
}

}  // namespace onnxopt::cpu

#endif  // ONNXOPT_RUNTIME_CPU_PRODUCTS_H_
