// Float functions without branches or library calls, so that loops over them become vector code.
// Each is within a few units in the last place. The double overloads are the library's.
#ifndef ONNXOPT_RUNTIME_CPU_VECTOR_MATH_H_
#define ONNXOPT_RUNTIME_CPU_VECTOR_MATH_H_

#include <bit>
#include <cmath>
#include <cstdint>

namespace onnxopt::cpu {

// Unlike ?:, this evaluates both sides, which the compiler may not do for code that could trap.
inline float Select(bool condition, float a, float b) {
  const uint32_t mask = -static_cast<uint32_t>(condition);
  return std::bit_cast<float>((std::bit_cast<uint32_t>(a) & mask) |
                              (std::bit_cast<uint32_t>(b) & ~mask));
}
template <typename T>
T Select(bool condition, T a, T b) {
  return condition ? a : b;
}

// Both give NaN if either operand is one.
template <typename T>
T Larger(T a, T b) {
  return Select((a > b) | std::isnan(a), a, b);
}
template <typename T>
T Smaller(T a, T b) {
  return Select((a < b) | std::isnan(a), a, b);
}

// Adding this to a float below 2^22 rounds it to an even integer, which lands in the low bits.
inline constexpr float kRoundingShift = 12582912.0f;

// Cody and Waite's reduction to x = n ln 2 + r, then Taylor's series for e^r. 2^n is applied in two
// halves, so that overflow and gradual underflow come out right.
inline float Exp(float x) {
  x = Select(x < -104.0f, -104.0f, Select(x > 89.0f, 89.0f, x));
  const float shifted = x * 1.44269504f + kRoundingShift;
  const float n = shifted - kRoundingShift;
  const float r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
  float p = 1.0f / 5040;
  p = p * r + 1.0f / 720;
  p = p * r + 1.0f / 120;
  p = p * r + 1.0f / 24;
  p = p * r + 1.0f / 6;
  p = p * r + 0.5f;
  p = p * r + 1.0f;
  p = p * r + 1.0f;
  const uint32_t biased =
      std::bit_cast<uint32_t>(shifted) - std::bit_cast<uint32_t>(kRoundingShift) + 2 * 127;
  const uint32_t half = biased >> 1;
  return p * std::bit_cast<float>((half & 255) << 23) *
         std::bit_cast<float>(((biased - half) & 255) << 23);
}
inline double Exp(double x) { return std::exp(x); }

// Taylor's series near zero, where the closed form cancels.
inline float Tanh(float x) {
  const float a = std::fabs(x);
  const float s = a * a;
  const float series =
      a + a * s * (-1.0f / 3 + s * (2.0f / 15 + s * (-17.0f / 315 + s * (62.0f / 2835))));
  return std::copysign(Select(a < 0.3f, series, 1 - 2 / (Exp(2 * a) + 1)), x);
}
inline double Tanh(double x) { return std::tanh(x); }

// Taylor's series near zero; elsewhere formula 7.1.26 of Abramowitz and Stegun.
inline float Erf(float x) {
  const float a = std::fabs(x);
  const float s = a * a;
  const float series =
      1.12837917f * a *
      (1 + s * (-1.0f / 3 + s * (0.1f + s * (-1.0f / 42 + s * (1.0f / 216 - s * (1.0f / 1320))))));
  const float t = 1 / (1 + 0.3275911f * a);
  const float tail =
      t * (0.254829592f +
           t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  return std::copysign(Select(a < 0.5f, series, 1 - tail * Exp(-s)), x);
}
inline double Erf(double x) { return std::erf(x); }

template <typename T>
T Sigmoid(T x) {
  return 1 / (1 + Exp(-x));
}

// Integers wrap, as they do in every other runtime; C++ leaves signed overflow undefined.
template <typename T>
T Plus(T a, T b) {
  return a + b;
}
inline int64_t Plus(int64_t a, int64_t b) { return static_cast<int64_t>(Plus<uint64_t>(a, b)); }
template <typename T>
T Minus(T a, T b) {
  return a - b;
}
inline int64_t Minus(int64_t a, int64_t b) { return static_cast<int64_t>(Minus<uint64_t>(a, b)); }
template <typename T>
T Times(T a, T b) {
  return a * b;
}
inline int64_t Times(int64_t a, int64_t b) { return static_cast<int64_t>(Times<uint64_t>(a, b)); }

inline float Magnitude(float x) { return std::fabs(x); }
inline double Magnitude(double x) { return std::fabs(x); }
inline int64_t Magnitude(int64_t x) { return x < 0 ? Minus(int64_t{0}, x) : x; }
inline uint64_t Magnitude(uint64_t x) { return x; }

}  // namespace onnxopt::cpu

#endif  // ONNXOPT_RUNTIME_CPU_VECTOR_MATH_H_
