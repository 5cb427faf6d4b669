// Pow. The GPU's own pow() may be two units off, so that 9 to the power 0.5 is just under 3, and 2
// once it is an integer. Here a power that the type can hold is exact.
#ifndef ONNXOPT_RUNTIME_HIP_KERNELS_POWER_HIP_
#define ONNXOPT_RUNTIME_HIP_KERNELS_POWER_HIP_

#include "runtime/hip/kernels/numbers.hip"

#ifdef ONNXOPT_DEVICE_CODE

namespace onnxopt::hip {

// A number as the sum of two doubles, good to about 100 bits (Dekker, "A floating-point technique
// for extending the available precision", 1971).
struct Precise {
  double high;
  double low = 0;
};

ONNXOPT_DEVICE Precise ExactSum(double a, double b) {
  const double sum = a + b;
  const double from_b = sum - a;
  return {sum, (a - (sum - from_b)) + (b - from_b)};
}

ONNXOPT_DEVICE Precise operator+(Precise a, Precise b) {
  const Precise sum = ExactSum(a.high, b.high);
  return ExactSum(sum.high, sum.low + a.low + b.low);
}

ONNXOPT_DEVICE Precise operator*(Precise a, Precise b) {
  const double product = a.high * b.high;
  return ExactSum(product, fma(a.high, b.high, -product) + (a.high * b.low + a.low * b.high));
}

ONNXOPT_DEVICE Precise operator/(double a, Precise b) {
  const double first = a / b.high;
  return ExactSum(first, (Precise{a} + Precise{-first} * b).high / b.high);
}

// Of a finite x above zero. With x = m 2^k and m near 1, it is k log 2 + 2 atanh((m - 1) / (m +
// 1)).
ONNXOPT_DEVICE Precise PreciseLog(double x) {
  int k = ilogb(x);
  if (ldexp(x, -k) > 1.4142) ++k;
  const double m = ldexp(x, -k);
  const Precise s = (m - 1) / ExactSum(m, 1);
  const Precise square = s * s;
  Precise series = {0};
#pragma unroll 1
  for (int n = 33; n > 0; n -= 2) series = series * square + 2 / Precise{double(n)};
  return s * series + Precise{double(k)} * Precise{0x1.62e42fefa39efp-1, 0x1.abc9e3b39803fp-56};
}

// One step of Newton's method on the logarithm rounds pow()'s result to the nearest.
ONNXOPT_DEVICE double NearestPower(double base, double exponent) {
  const double rough = pow(base, exponent);
  const auto is_ordinary = [](double x) { return x != 0 && fabs(x) < Infinity(); };
  if (!is_ordinary(rough) || !is_ordinary(base) || !is_ordinary(exponent)) return rough;
  const Precise excess = PreciseLog(fabs(rough)) + Precise{-exponent} * PreciseLog(fabs(base));
  return fma(-excess.high, rough, rough);
}

template <typename T, typename E>
ONNXOPT_DEVICE T Power(T base, E exponent) {
  if constexpr (kSame<T, float>) {
    return float(pow(double(base), double(exponent)));
  } else if constexpr (kSame<T, double>) {
    return NearestPower(base, double(exponent));
  } else if constexpr (kIsFloat<E>) {
    // ONNX Runtime multiplies for these two, so they wrap.
    if (exponent == 2 || exponent == 3) return Power(base, int(exponent));
    return Convert<T>(NearestPower(double(base), double(exponent)));
  } else {
    if (exponent < 0 && Magnitude(base) != 1) return 0;
    U64 result = 1;
    U64 square = U64(base);
    for (U64 rest = U64(exponent); rest != 0; rest >>= 1, square *= square) {
      if (rest & 1) result *= square;
    }
    return T(result);
  }
}

}  // namespace onnxopt::hip

#endif

#endif  // ONNXOPT_RUNTIME_HIP_KERNELS_POWER_HIP_
