// Loop nests whose rank and sizes are launch parameters, and elements whose width is one.
#ifndef ONNXOPT_RUNTIME_HIP_KERNELS_NEST_HIP_
#define ONNXOPT_RUNTIME_HIP_KERNELS_NEST_HIP_

#include "runtime/hip/kernels/prelude.hip"

namespace onnxopt::hip {

constexpr int kMaxRank = 6;

// Axis 0 is the innermost, here and in Strides.
struct Nest {
  Index count;
  int rank;
  Divisor dims[kMaxRank];
};

struct Strides {
  Index at[kMaxRank];
};

// One element: in GPU memory, or else in `bits`.
struct Scalar {
  const void* data;
  U64 bits;
};

#ifdef ONNXOPT_DEVICE_CODE

// Calls visit(axis, coordinate) for each axis of the point numbered `position`.
template <typename Visit>
ONNXOPT_DEVICE void ForEachAxis(const Nest& nest, Index position, Visit visit) {
#pragma unroll
  for (int axis = 0; axis < kMaxRank; ++axis) {
    if (axis + 1 >= nest.rank) {
      visit(axis, position);
      break;
    }
    visit(axis, Peel(position, nest.dims[axis]));
  }
}

ONNXOPT_DEVICE Index Offset(const Nest& nest, const Strides& strides, Index position) {
  Index offset = 0;
  ForEachAxis(nest, position, [&](int axis, Index i) { offset += i * strides.at[axis]; });
  return offset;
}

template <typename T>
ONNXOPT_DEVICE T Read(const Scalar& scalar) {
  return scalar.data != nullptr ? *static_cast<const T*>(scalar.data) : BitCast<T>(scalar.bits);
}

// Calls visit(T()) with a type of `width` bytes, a power of two up to 16.
template <typename Visit>
ONNXOPT_DEVICE void WithWord(int width, Visit visit) {
  if (width == 16) {
    visit(Vec<U32, 4>());
  } else if (width == 4) {
    visit(U32());
  } else if (width == 2) {
    visit(U16());
  } else if (width == 8) {
    visit(U64());
  } else {
    visit(U8());
  }
}

ONNXOPT_DEVICE void MoveWord(int width, void* to, Index i, const void* from, Index j) {
  WithWord(width, [&](auto word) {
    using Word = decltype(word);
    static_cast<Word*>(to)[i] = static_cast<const Word*>(from)[j];
  });
}

#endif

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_KERNELS_NEST_HIP_
