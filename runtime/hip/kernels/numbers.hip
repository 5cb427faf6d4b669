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
