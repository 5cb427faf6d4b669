// Functions of single numbers that several families use.
#ifndef ONNXOPT_RUNTIME_HIP_KERNELS_NUMBERS_HIP_
#define ONNXOPT_RUNTIME_HIP_KERNELS_NUMBERS_HIP_

#include "runtime/hip/kernels/prelude.hip"

#ifdef ONNXOPT_DEVICE_CODE

namespace onnxopt::hip {

template <typename T>
ONNXOPT_DEVICE T Highest() {
  if constexpr (kIsFloat<T>) {
    return Infinity();
  } else {
    return T(~U64(0) >> (64 - 8 * sizeof(T) + (T(-1) < 0)));
  }
}

template <typename T>
ONNXOPT_DEVICE T Lowest() {
  if constexpr (kIsFloat<T>) return -Infinity();
  return T(-1) < 0 ? T(-Highest<T>() - 1) : T(0);
}

template <typename T>
ONNXOPT_DEVICE T Clamp(T x, T low, T high) {
  x = x < low ? low : x;
  return x > high ? high : x;
}

template <typename T>
ONNXOPT_DEVICE T Magnitude(T x) {
  if constexpr (kIsFloat<T>) {
    return fabs(x);
  } else {
    return x < 0 ? Wrapped<T>(-Wrapping(x)) : x;
  }
}

// A real number loses its fraction, saturates at 64 bits and then wraps, as on the host.
template <typename To, typename From>
ONNXOPT_DEVICE Wide<To> Convert(From x) {
  if constexpr (kIsFloat<From> && !kIsFloat<To> && !kSame<To, bool>) {
    if (kSame<To, U64> && x > 0) return x < From(0x1p64) ? To(U64(x)) : Highest<To>();
    if (fabs(x) < From(0x1p63)) return To(Index(x));
    return To(x > 0 ? Highest<Index>() : x < 0 ? Lowest<Index>() : 0);
  } else {
    return RoundTo<To>(x);
  }
}

// The mean of equal numbers must be that number, whatever their sum rounds to: a normalisation
// would blow the difference up to one.
template <typename T>
struct Average {
  static ONNXOPT_DEVICE Average OfNone() { return {0, Infinity(), -Infinity()}; }
  static ONNXOPT_DEVICE Average Of(T x) { return {x, x, x}; }
  struct Merge {
    ONNXOPT_DEVICE Average operator()(Average a, Average b) const {
      return {a.sum + b.sum, fmin(a.low, b.low), fmax(a.high, b.high)};
    }
  };
  // Only the sum remembers a NaN.
  ONNXOPT_DEVICE T Mean(T count) const { return low == high && sum == sum ? low : sum / count; }

  T sum, low, high;
};

// The weight of an element at `distance`: a triangle, or Keys's cubic convolution kernel.
template <int kTaps, typename T>
ONNXOPT_DEVICE T TapWeight(T distance, T a) {
  if (kTaps <= 2) return 1 - distance;
  return distance <= 1 ? ((a + 2) * distance - (a + 3)) * distance * distance + 1
                       : ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a;
}

template <typename T>
ONNXOPT_DEVICE T Sigmoid(T x) {
  return 1 / (1 + exp(-x));
}

}  // namespace onnxopt::hip

#endif

#endif  // ONNXOPT_RUNTIME_HIP_KERNELS_NUMBERS_HIP_
