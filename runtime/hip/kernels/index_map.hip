// How a generated kernel finds its elements. IndexMap, in index_map.h, fills in the parameters.
//
// A position is split into coordinates by a frame. Each operand's offset is linear in those, and so
// is the position in a further frame, which stands behind a Reshape.
//
// A small kernel spends most of its time fetching its instructions. So the generated struct Form
// fixes what can be foreseen: `kRanks`, by frame, and `kSpacings`, by operand. Zeros leave it open.
#ifndef ONNXOPT_RUNTIME_HIP_KERNELS_INDEX_MAP_HIP_
#define ONNXOPT_RUNTIME_HIP_KERNELS_INDEX_MAP_HIP_

#include "runtime/hip/kernels/loaded.hip"
#include "runtime/hip/kernels/nest.hip"

namespace onnxopt::hip {

// Of the elements of one vector in memory.
enum Spacing : int { kAnySpacing, kPacked, kRepeated };

struct Linear {
  Index base;  // An address, for a tensor.
  Strides strides;
  int step;  // Between the elements of one vector.
  Spacing spacing;
};

// The host lays these out by hand, so `Own` comes last.
template <int kFrames, int kLinears, int kNumbers, typename Own>
struct Mapped {
  Nest frames[kFrames];
  Linear linears[kLinears];
  Index numbers[kNumbers];  // The bits of constants, and the bounds of parts.
  Fault fault;
  Own own;
};

#ifdef ONNXOPT_DEVICE_CODE

// Vectors are for sizes below 2^31. Outside a part that is not read, positions may wrap.
template <int N>
using Position = typename Choice<N == 1, U64, U32>::Type;
template <int N>
using Distance = typename Choice<N == 1, Index, int>::Type;

constexpr int CommonSpacing(const int* spacings, int count) {
  return count == 1 || CommonSpacing(spacings + 1, count - 1) == *spacings ? *spacings
                                                                           : kAnySpacing;
}

// An operand's vector: where it is, and then its elements.
template <typename T, int N, int kSpacing>
struct Operand : Loaded<T, N> {
  ONNXOPT_DEVICE void Read(const Linear& tensor) {
    if (N == 1 || (kSpacing == kAnySpacing ? tensor.spacing : kSpacing) == kPacked) {
      this->Load(from);
    } else {
      this->Gather(from, kSpacing == kRepeated ? 0 : tensor.step);
    }
  }

  const T* from;
};

// The frame may have fewer axes than kRank.
template <int N, int kRank>
class Point {
 public:
  ONNXOPT_DEVICE Point(const Nest& frame, Position<N> position)
      : is_deep_(kRank == 0 && frame.rank > 2) {
#pragma unroll
    for (int axis = 0; axis < kMaxRank; ++axis) {
      at_[axis] = position;
      if (axis + 1 >= (kRank > 0 ? kRank : frame.rank)) break;
      const Divisor& size = frame.dims[axis];
      if constexpr (N == 1) {
        position = (__umul64hi(position, size.multiplier) + position) >> size.shift;
      } else {
        const U32 multiplier = U32(size.multiplier >> 32) + 1;
        position = (U32(U64(position) * multiplier >> 32) + position) >> size.shift;
      }
      at_[axis] -= position * Position<N>(size.value);
    }
  }

  ONNXOPT_DEVICE Distance<N> Offset(const Linear& linear) const {
    const auto term = [&](int axis) { return at_[axis] * Position<N>(linear.strides.at[axis]); };
    Position<N> offset = 0;
#pragma unroll
    for (int axis = 0; axis < (kRank > 0 ? kRank : 2); ++axis) offset += term(axis);
    if (is_deep_) offset += term(2) + term(3) + term(4) + term(5);
    return Distance<N>(offset);
  }
  ONNXOPT_DEVICE Distance<N> Value(const Linear& linear) const {
    return Distance<N>(Position<N>(Offset(linear)) + Position<N>(linear.base));
  }

  // Which part a coordinate falls into, of those that end at the `kBounds` ascending `bounds`.
  template <int kBounds>
  ONNXOPT_DEVICE int Part(const Linear& coordinate, const Index* bounds) const {
    const Distance<N> at = Value(coordinate);
    int part = 0;
#pragma unroll
    for (int i = 0; i < kBounds; ++i) part += at >= Distance<N>(bounds[i]);
    return part;
  }

  template <typename T>
  ONNXOPT_DEVICE const T* Address(const Linear& tensor) const {
    return reinterpret_cast<const T*>(U64(tensor.base) + U64(Offset(tensor)) * sizeof(T));
  }

 private:
  Position<N> at_[kMaxRank] = {};
  bool is_deep_;
};

template <typename T, int kSpacing, int N>
ONNXOPT_DEVICE void Put(const Linear& tensor, Distance<N> offset, const Vec<Wide<T>, N>& values) {
  T* to = reinterpret_cast<T*>(tensor.base) + offset;
  if (N == 1 || kSpacing == kPacked || tensor.spacing == kPacked) {
    StoreSums<N>(to, values.at);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) to[i * tensor.step] = Narrow<T>(values.at[i]);
  }
}

#endif

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_KERNELS_INDEX_MAP_HIP_
