// Vector loops over one dense row, for float and double. `y` may be `x`.
#ifndef ONNXOPT_RUNTIME_CPU_ROWS_H_
#define ONNXOPT_RUNTIME_CPU_ROWS_H_

#include <cmath>
#include <cstdint>
#include <utility>

namespace onnxopt::cpu {

template <typename T>
void SoftmaxRow(const T* x, int64_t count, bool logarithm, T* y);

// Exact where all elements are equal, so that such a row normalises to zero.
template <typename T>
T MeanOfRow(const T* x, int64_t count);
// The mean of the square of x - center, which may be beyond the range of T.
template <typename T>
long double MeanSquareOfRow(const T* x, int64_t count, T center);

// 1 / sqrt(that + epsilon)
template <typename T>
T InverseSpread(const T* x, int64_t count, T center, T epsilon) {
  return static_cast<T>(1 / std::sqrt(MeanSquareOfRow(x, count, center) + epsilon));
}

// The least and the greatest of the elements and zero. It passes over NaN.
std::pair<float, float> RangeOfRow(const float* x, int64_t count);
bool AllFinite(const float* x, int64_t count);

// y = (x - center) * factor + shift.
template <typename T>
void ScaleRow(const T* x, int64_t count, T center, T factor, T shift, T* y);

}  // namespace onnxopt::cpu

#endif  // ONNXOPT_RUNTIME_CPU_ROWS_H_
