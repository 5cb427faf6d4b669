// The activations that both have a kernel and may follow a convolution in one call. Each keeps NaN.
#ifndef ONNXOPT_RUNTIME_CPU_ACTIVATIONS_H_
#define ONNXOPT_RUNTIME_CPU_ACTIVATIONS_H_

#include <numbers>

#include "runtime/cpu/vector_math.h"

namespace onnxopt::cpu {

inline constexpr auto kRelu = []<typename T>(T x) { return Larger(x, T{0}); };
// Where the bounds cross, ONNX gives the upper one.
inline constexpr auto kClip = []<typename T>(T x, T low, T high) {
  return Smaller(Larger(x, low), high);
};
inline constexpr auto kLeakyRelu = []<typename T>(T x, T alpha, T) {
  return Select(x < 0, alpha * x, x);
};
inline constexpr auto kHardSigmoid = []<typename T>(T x, T alpha, T beta) {
  return kClip(alpha * x + beta, T{0}, T{1});
};
inline constexpr auto kHardSwish = []<typename T>(T x) {
  return x * kHardSigmoid(x, T{1} / 6, T{0.5});
};
inline constexpr auto kSwish = []<typename T>(T x, T alpha, T) { return x * Sigmoid(alpha * x); };
inline constexpr auto kGelu = []<typename T>(T x) {
  return T{0.5} * x * (1 + Erf(x * (std::numbers::sqrt2_v<T> / 2)));
};
// (1 + tanh(u)) / 2 is sigmoid(2u).
inline constexpr auto kGeluByTanh = []<typename T>(T x) {
  constexpr T kScale = 2 * std::numbers::sqrt2_v<T> * std::numbers::inv_sqrtpi_v<T>;
  return x * Sigmoid(kScale * (x + static_cast<T>(0.044715) * x * x * x));
};

}  // namespace onnxopt::cpu

#endif  // ONNXOPT_RUNTIME_CPU_ACTIVATIONS_H_
