// The loop around a generated chain, and the operators that such chains call.
#ifndef ONNXOPT_RUNTIME_HIP_KERNELS_ELEMENTWISE_HIP_
#define ONNXOPT_RUNTIME_HIP_KERNELS_ELEMENTWISE_HIP_

#include "runtime/hip/kernels/index_map.hip"
#include "runtime/hip/kernels/power.hip"

namespace onnxopt::hip {

#ifdef ONNXOPT_DEVICE_CODE

template <typename Chain, int N, typename Params>
ONNXOPT_DEVICE auto LoadAt(const Params& p, Position<N> position) {
  auto held = Chain::template Locate<N>(p, position);
  Chain::Read(p, held);
  return held;
}

template <typename Chain, typename Form, int N, typename Params>
ONNXOPT_DEVICE void Elementwise(const Params& p) {
  ONNXOPT_FOR_EACH(i, U64(p.frames[0].count) / N) {
    auto held = Chain::template Locate<N>(p, Position<N>(i) * N);
    AwaitEarlierKernels();
    Chain::Read(p, held);
    Chain::Apply(p, held, true);
  }
}

// Of a NaN, the least.
template <typename Level>
ONNXOPT_DEVICE Level NearestLevel(float steps, int zero) {
  return Level(fmin(fmax(rint(steps) + zero, float(Lowest<Level>())), float(Highest<Level>())));
}

// The least integer over -1 wraps.
template <typename T>
ONNXOPT_DEVICE T Divide(T a, T b, const Fault& fault) {
  if constexpr (kIsFloat<T>) {
    return a / b;
  } else {
    if (b == 0) RaiseDivisionByZero(fault);
    return b == 0 || (T(-1) < 0 && b == T(-1)) ? Product()(a, b) : T(a / b);
  }
}

// Has the sign of `a`.
template <typename T>
ONNXOPT_DEVICE T Remainder(T a, T b, const Fault& fault) {
  if constexpr (kIsFloat<T>) {
    return fmod(a, b);
  } else {
    if (b == 0) RaiseDivisionByZero(fault);
    return b == 0 || (T(-1) < 0 && b == T(-1)) ? T(0) : T(a % b);
  }
}

// Has the sign of `b`.
template <typename T>
ONNXOPT_DEVICE T Modulo(T a, T b, const Fault& fault) {
  const T remainder = Remainder(a, b, fault);
  return remainder != 0 && (remainder < 0) != (b < 0) ? T(remainder + b) : remainder;
}

template <typename T>
ONNXOPT_DEVICE T Softplus(T x) {
  return x > 0 ? x + log1p(exp(-x)) : log1p(exp(x));
}

#endif

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_KERNELS_ELEMENTWISE_HIP_
