#include "runtime/cpu/strided.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "ir/support/parts.h"
#include "runtime/cpu/call.h"
#include "runtime/cpu/parallel.h"

namespace onnxopt::cpu {
namespace {

constexpr std::array<std::byte, 16> kZero = {};

template <int kWidth>
void CopyCells(const std::byte* from, int64_t from_stride, std::byte* to, int64_t to_stride,
               int64_t count) {
  int64_t i = 0;
  if (from_stride == 0 && to_stride == 1) {
    constexpr int kLanes = 32 / kWidth;
    std::array<std::byte, 32> pattern;
    for (int lane = 0; lane < kLanes; ++lane) std::memcpy(&pattern[lane * kWidth], from, kWidth);
    for (; i + kLanes <= count; i += kLanes) std::memcpy(to + i * kWidth, pattern.data(), 32);
  }
  for (; i < count; ++i) {
    std::memcpy(to + i * to_stride * kWidth, from + i * from_stride * kWidth, kWidth);
  }
}

// Cuts the last axis into pieces and copies them in row-major order. Where the source is contiguous
// along another axis, that axis moves innermost and the pieces are short, so that each cache line
// that is read is used up before it is evicted.
void CopyInPieces(int width, Walk walk, const std::byte* from, std::byte* to) {
  const int64_t length = walk.dims.back();
  const int64_t from_step = walk.from.back();
  const int64_t to_step = walk.to.back();
  walk.RemoveAxis(walk.dims.size() - 1);

  const size_t contiguous = std::ranges::find(walk.from, 1) - walk.from.begin();
  const bool transposes = from_step > 1 && contiguous < walk.dims.size();
  const int64_t piece = std::min<int64_t>(length, transposes ? 32 : 16384);
  int64_t rows = 1;
  int64_t row_step = 0;
  if (transposes) {
    rows = walk.dims[contiguous];
    row_step = walk.to[contiguous];
    walk.RemoveAxis(contiguous);
  }
  walk.dims.push_back(PartsOf(length, piece));
  walk.from.push_back(piece * from_step);
  walk.to.push_back(piece * to_step);

  ParallelFor(Product(walk.dims), piece * rows, [&](int64_t begin, int64_t end) {
    Cursor cursor(walk, begin);
    for (int64_t i = begin; i < end; ++i, cursor.Next()) {
      const int64_t count = std::min(piece, length - cursor.index().back() * piece);
      for (int64_t row = 0; row < rows; ++row) {
        CopyRun(width, from + (cursor.from() + row) * width, from_step,
                to + (cursor.to() + row * row_step) * width, to_step, count);
      }
    }
  });
}

}  // namespace

bool BroadcastsTo(Ints dims, Ints target) {
  return dims.size() <= target.size() &&
         std::equal(dims.rbegin(), dims.rend(), target.rbegin(),
                    [](int64_t size, int64_t wanted) { return size == 1 || size == wanted; });
}

Dims Permuted(Ints dims, Ints order) {
  Dims result;
  for (int64_t axis : order) result.push_back(dims[axis]);
  return result;
}

void Walk::Simplify() {
  LoopNest nest = Coalesce(dims, {from, to});
  *this = {std::move(nest.dims), std::move(nest.strides[0]), std::move(nest.strides[1])};
}

void Walk::RemoveAxis(size_t axis) {
  for (Dims* list : {&dims, &from, &to}) list->erase(list->begin() + axis);
}

Cursor::Cursor(const Walk& walk, int64_t position) : walk_(walk), index_(walk.dims.size(), 0) {
  for (size_t axis = index_.size(); position > 0 && axis-- > 0;) {
    index_[axis] = position % walk.dims[axis];
    position /= walk.dims[axis];
    from_ += index_[axis] * walk.from[axis];
    to_ += index_[axis] * walk.to[axis];
  }
}

void CopyRun(int width, const void* from, int64_t from_stride, void* to, int64_t to_stride,
             int64_t count) {
  if (count <= 0) return;
  if (from_stride == 1 && to_stride == 1 && count > 1) {
    std::memcpy(to, from, count * width);
    return;
  }
  const auto* source = static_cast<const std::byte*>(from);
  auto* target = static_cast<std::byte*>(to);
  if (width == 4) return CopyCells<4>(source, from_stride, target, to_stride, count);
  if (width == 8) return CopyCells<8>(source, from_stride, target, to_stride, count);
  if (width == 2) return CopyCells<2>(source, from_stride, target, to_stride, count);
  if (width == 1) return CopyCells<1>(source, from_stride, target, to_stride, count);
  CopyCells<16>(source, from_stride, target, to_stride, count);
}

void CopyStrided(int width, Walk walk, const void* from, void* to) {
  if (Product(walk.dims) == 0) return;
  walk.Simplify();
  CopyInPieces(width, std::move(walk), static_cast<const std::byte*>(from),
               static_cast<std::byte*>(to));
}

void CopyTransposed(int width, Ints dims, Ints order, const void* from, void* to) {
  const Dims result = Permuted(dims, order);
  CopyStrided(width, {result, Permuted(RowMajorStrides(dims), order), RowMajorStrides(result)},
              from, to);
}

void CopyBroadcast(const Tensor& from, Tensor& to) {
  if (from.size() == to.size()) return CopyAll(from, to);
  CopyStrided(Width(to),
              {to.dims(), BroadcastStrides(from.dims(), to.dims()), RowMajorStrides(to.dims())},
              from.data(), to.mutable_data());
}

void CopyAll(const Tensor& from, Tensor& to) {
  if (from.data() == to.data()) return;
  ParallelFor(to.size(), 1, [&](int64_t begin, int64_t end) {
    CopyRun(Width(to), At(from, begin), 1, MutableAt(to, begin), 1, end - begin);
  });
}

void Fill(Tensor& to, const void* cell) {
  if (cell == nullptr) cell = kZero.data();
  ParallelFor(to.size(), 1, [&](int64_t begin, int64_t end) {
    CopyRun(Width(to), cell, 0, MutableAt(to, begin), 1, end - begin);
  });
}

void CopyIndexed(const Tensor& from, int axis, Ints indices, Tensor& to, const void* fill) {
  if (to.size() == 0) return;
  const AxisSplit split = SplitAround(from.dims(), axis);
  const int64_t count = std::ssize(indices);
  const int width = Width(to);
  const int64_t bytes = split.inner * width;
  ParallelFor(split.outer * count, split.inner, [&](int64_t begin, int64_t end) {
    const std::byte* source = from.data<std::byte>() + begin / count * split.extent * bytes;
    std::byte* target = to.mutable_data<std::byte>() + begin * bytes;
    for (int64_t row = begin, i = begin % count; row < end; ++row, target += bytes) {
      if (indices[i] < 0) {
        CopyRun(width, fill != nullptr ? fill : kZero.data(), 0, target, 1, split.inner);
      } else if (bytes == 4) {
        std::memcpy(target, source + indices[i] * 4, 4);
      } else {
        std::memcpy(target, source + indices[i] * bytes, bytes);
      }
      if (++i == count) {
        i = 0;
        source += split.extent * bytes;
      }
    }
  });
}

}  // namespace onnxopt::cpu
