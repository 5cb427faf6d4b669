// Walking and copying tensors through strides, which are counted in elements.
#ifndef ONNXOPT_RUNTIME_CPU_STRIDED_H_
#define ONNXOPT_RUNTIME_CPU_STRIDED_H_

#include <cstddef>
#include <cstdint>

#include "absl/types/span.h"
#include "onnxopt/axes.h"
#include "onnxopt/tensor.h"

namespace onnxopt::cpu {

using Ints = absl::Span<const int64_t>;

// Whether `dims` broadcasts to exactly `target`.
bool BroadcastsTo(Ints dims, Ints target);
Dims Permuted(Ints dims, Ints order);

// An index space, with the strides of two tensors over it.
struct Walk {
  Dims dims;
  Dims from;
  Dims to;

  // Drops axes of size one and joins neighbours that are contiguous in both. One axis remains.
  void Simplify();
  void RemoveAxis(size_t axis);
};

// A position in a Walk that is not empty, moving in row-major order.
class Cursor {
 public:
  explicit Cursor(const Walk& walk, int64_t position = 0);

  int64_t from() const { return from_; }
  int64_t to() const { return to_; }
  const Dims& index() const { return index_; }

  void Next() {
    for (size_t axis = index_.size(); axis-- > 0;) {
      from_ += walk_.from[axis];
      to_ += walk_.to[axis];
      if (++index_[axis] < walk_.dims[axis]) return;
      from_ -= walk_.from[axis] * walk_.dims[axis];
      to_ -= walk_.to[axis] * walk_.dims[axis];
      index_[axis] = 0;
    }
  }

 private:
  const Walk& walk_;
  Dims index_;
  int64_t from_ = 0;
  int64_t to_ = 0;
};

// `width` is an element's size in bytes: 1, 2, 4, 8 or 16. The two ranges must not overlap.
void CopyRun(int width, const void* from, int64_t from_stride, void* to, int64_t to_stride,
             int64_t count);
void CopyStrided(int width, Walk walk, const void* from, void* to);
// Writes the dense tensor `from`, of `dims`, with its axes in `order`.
void CopyTransposed(int width, Ints dims, Ints order, const void* from, void* to);

// These take cells: see Call::ReadCells.
void CopyBroadcast(const Tensor& from, Tensor& to);
void CopyAll(const Tensor& from, Tensor& to);  // Does nothing when the two are one.
void Fill(Tensor& to, const void* cell);       // With zeros when `cell` is null.

// to[o, i, :] = from[o, indices[i], :], or `fill` where the index is negative.
void CopyIndexed(const Tensor& from, int axis, Ints indices, Tensor& to,
                 const void* fill = nullptr);

// The address of an element.
inline const std::byte* At(const Tensor& cells, int64_t index) {
  return cells.data<std::byte>() + index * (BitWidth(cells.dtype()) / 8);
}
inline std::byte* MutableAt(Tensor& cells, int64_t index) {
  return cells.mutable_data<std::byte>() + index * (BitWidth(cells.dtype()) / 8);
}

}  // namespace onnxopt::cpu

#endif  // ONNXOPT_RUNTIME_CPU_STRIDED_H_
