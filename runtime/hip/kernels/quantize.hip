// Linear quantisation to and from integers.
#include "runtime/hip/kernels/nest.hip"
#include "runtime/hip/kernels/numbers.hip"

namespace onnxopt::hip {

// See Quantization in ir/ops/elementwise.h.
struct QuantizeParams {
  Index count;
  Divisor extent, inner, block;
  Index outer_stride, extent_stride, inner_stride;
  const void* input;
  const void* scale;
  const void* zero_point;  // May be null.
  void* output;
};

struct ChooseScaleParams {
  Index count;
  const float* input;
  float* scale;
  U8* zero_point;
  float* ranges =
      nullptr;  // If set, each block stores its least and greatest element here instead.
};

#ifdef ONNXOPT_DEVICE_CODE

ONNXOPT_DEVICE Index ScalePosition(const QuantizeParams& p, Index i) {
  if ((p.outer_stride | p.extent_stride | p.inner_stride) == 0) return 0;
  const Index inner = Peel(i, p.inner);
  const Index block = Quotient(Peel(i, p.extent), p.block);
  return i * p.outer_stride + block * p.extent_stride + inner * p.inner_stride;
}

// How the integers of a quantised tensor are stored: one to a Word, or two.
template <typename Q>
struct Levels {
  using Word = Q;
  static constexpr int kPerWord = 1;
  static ONNXOPT_DEVICE float Least() { return Lowest<Q>(); }
  static ONNXOPT_DEVICE float Most() { return Highest<Q>(); }
  static ONNXOPT_DEVICE int At(const void* data, Index i) { return static_cast<const Q*>(data)[i]; }
};

template <bool kSigned>
struct Nibble;

template <bool kSigned>
struct Levels<Nibble<kSigned>> {
  using Word = U8;
  static constexpr int kPerWord = 2;
  static ONNXOPT_DEVICE float Least() { return kSigned ? -8 : 0; }
  static ONNXOPT_DEVICE float Most() { return kSigned ? 7 : 15; }
  static ONNXOPT_DEVICE int At(const void* data, Index i) {
    const int bits = static_cast<const U8*>(data)[i >> 1] >> (i & 1) * 4 & 15;
    return kSigned ? (bits ^ 8) - 8 : bits;
  }
};

template <typename Q>
ONNXOPT_DEVICE int ZeroPoint(const void* zero_point, Index at) {
  return zero_point != nullptr ? Levels<Q>::At(zero_point, at) : 0;
}

// The quotient is rounded to the scale's type S first, as ONNX says.
template <typename T, typename S, typename Q>
ONNXOPT_DEVICE void Quantize(const QuantizeParams& p) {
  using L = Levels<Q>;
  ONNXOPT_FOR_EACH(word, (p.count + L::kPerWord - 1) / L::kPerWord) {
    int bits = 0;
    for (int part = 0; part < L::kPerWord && word * L::kPerWord + part < p.count; ++part) {
      const Index i = word * L::kPerWord + part;
      const Index at = ScalePosition(p, i);
      const float x = Widen(static_cast<const T*>(p.input)[i]);
      const float steps = Widen(Narrow<S>(x / Widen(static_cast<const S*>(p.scale)[at])));
      const int level =
          fmin(fmax(rint(steps) + ZeroPoint<Q>(p.zero_point, at), L::Least()), L::Most());
      bits |= L::kPerWord == 1 ? level : (level & 15) << 4 * part;
    }
    static_cast<typename L::Word*>(p.output)[word] = bits;
  }
}

template <typename Q, typename S, typename T>
ONNXOPT_DEVICE void Dequantize(const QuantizeParams& p) {
  ONNXOPT_FOR_EACH(i, p.count) {
    const Index at = ScalePosition(p, i);
    const float steps = Index(Levels<Q>::At(p.input, i)) - ZeroPoint<Q>(p.zero_point, at);
    static_cast<T*>(p.output)[i] = Narrow<T>(steps * Widen(static_cast<const S*>(p.scale)[at]));
  }
}

// DynamicQuantizeLinear's scale and zero point, which one block finishes.
ONNXOPT_DEVICE void ChooseScale(const ChooseScaleParams& p) {
  float low = 0;
  float high = 0;
#pragma unroll 8
  for (Index i = blockIdx.x * blockDim.x + threadIdx.x; i < p.count; i += gridDim.x * blockDim.x) {
    low = fmin(low, p.input[i]);
    high = fmax(high, p.input[i]);
  }
  low = TeamReduce(low, blockDim.x, Minimum());
  high = TeamReduce(high, blockDim.x, Maximum());
  if (threadIdx.x != 0) return;
  if (p.ranges != nullptr) {
    p.ranges[2 * blockIdx.x] = low;
    p.ranges[2 * blockIdx.x + 1] = high;
    return;
  }
  const float scale = high == low ? 1 : (high - low) / 255;
  *p.scale = scale;
  *p.zero_point = U8(rint(Clamp<float>(-low / scale, 0, 255)));
}

#endif

}  // namespace onnxopt::hip
