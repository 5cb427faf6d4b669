// Kernels that only move elements. Strides and sizes count words of `width` bytes.
#ifndef ONNXOPT_RUNTIME_HIP_KERNELS_MOVEMENT_HIP_
#define ONNXOPT_RUNTIME_HIP_KERNELS_MOVEMENT_HIP_

#include "runtime/hip/kernels/nest.hip"

namespace onnxopt::hip {

// Several strided copies, one for each blockIdx.y.
struct CopyParams {
  static constexpr int kMaxParts = 8;

  struct Part {
    Nest nest;
    Strides to_strides;
    Strides from_strides;
    void* to;
    const void* from;
    int width;
  } parts[kMaxParts];
};

constexpr int kTile = 32;

// Matrices whose rows are adjacent in the source, and whose columns are in the destination.
struct TransposeParams {
  Nest tiles;  // Its two innermost axes count the tiles along a row and along a column.
  Strides to_strides;
  Strides from_strides;
  Index rows, columns;
  Index to_row_stride, from_column_stride;
  void* to;
  const void* from;
};

struct PadParams {
  enum Mode { kConstant, kReflect, kEdge, kWrap };

  Nest nest;
  Strides strides;
  Strides begin;  // The padding before each axis.
  Strides sizes;  // Of the input.
  void* to;
  const void* from;
  Scalar fill;
  Mode mode;
};

#ifdef ONNXOPT_DEVICE_CODE

ONNXOPT_DEVICE void StridedCopy(const CopyParams& p) {
  const CopyParams::Part& part = p.parts[blockIdx.y];
  ONNXOPT_FOR_EACH(position, part.nest.count) {
    Index to = 0;
    Index from = 0;
    ForEachAxis(part.nest, position, [&](int axis, Index i) {
      to += i * part.to_strides.at[axis];
      from += i * part.from_strides.at[axis];
    });
    MoveWord(part.width, part.to, to, part.from, from);
  }
}

// A tile passes through shared memory, so that both reads and writes are coalesced.
template <typename T>
ONNXOPT_DEVICE void TiledTranspose(const TransposeParams& p) {
  constexpr int kPass = 256 / kTile;
  __shared__ T tile[kTile][kTile + 1];
  const int x = threadIdx.x % kTile;
  const int y = threadIdx.x / kTile;
  for (Index position = blockIdx.x; position < p.tiles.count; position += gridDim.x) {
    const T* from = static_cast<const T*>(p.from) + Offset(p.tiles, p.from_strides, position);
    T* to = static_cast<T*>(p.to) + Offset(p.tiles, p.to_strides, position);
    Index rest = position;
    const Index columns = p.columns - Peel(rest, p.tiles.dims[0]) * kTile;
    const Index rows = p.rows - Peel(rest, p.tiles.dims[1]) * kTile;
#pragma unroll
    for (int pass = 0; pass < kTile; pass += kPass) {
      const int i = pass + y;
      if (x < rows && i < columns) tile[i][x] = from[i * p.from_column_stride + x];
    }
    __syncthreads();
#pragma unroll
    for (int pass = 0; pass < kTile; pass += kPass) {
      const int i = pass + y;
      if (i < rows && x < columns) to[i * p.to_row_stride + x] = tile[x][i];
    }
    __syncthreads();
  }
}

// Where position `i`, which lies outside [0, size), reads.
ONNXOPT_DEVICE Index Mirror(PadParams::Mode mode, Index i, Index size) {
  if (mode == PadParams::kEdge || size == 1) return i < 0 ? 0 : size - 1;
  const Index period = mode == PadParams::kWrap ? size : 2 * size - 2;
  i %= period;
  if (i < 0) i += period;
  return i < size ? i : period - i;
}

// It moves N elements at once.
template <typename T, int N>
ONNXOPT_DEVICE void Pad(const PadParams& p) {
  ONNXOPT_FOR_EACH(position, p.nest.count) {
    Index offset = 0;
    Index rest = position;
    bool fills = false;
    for (int axis = 0; axis < p.nest.rank; ++axis) {
      Index i = Peel(rest, p.nest.dims[axis]) - p.begin.at[axis];
      if (i < 0 || i >= p.sizes.at[axis]) {
        fills = p.mode == PadParams::kConstant;
        if (fills) break;
        i = Mirror(p.mode, i, p.sizes.at[axis]);
      }
      offset += i * p.strides.at[axis];
    }
    Vec<T, N> moved;
    if (fills) {
#pragma unroll
      for (T& each : moved.at) each = Read<T>(p.fill);
    } else {
      moved = LoadVec<N>(static_cast<const T*>(p.from) + offset);
    }
    StoreVec(static_cast<T*>(p.to) + position * N, moved);
  }
}

#endif

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_KERNELS_MOVEMENT_HIP_
