#include "runtime/cpu/rows.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "runtime/cpu/parallel.h"
#include "runtime/cpu/vector_math.h"

namespace onnxopt::cpu {
namespace {

// Merges term(0) to term(count - 1) in independent lanes, which makes the loop vector code.
template <typename T, typename Term, typename Merge>
T Fold(int64_t begin, int64_t end, T start, Term term, Merge merge) {
  constexpr int kLanes = 16;
  std::array<T, kLanes> lanes;
  lanes.fill(start);
  for (; begin + kLanes <= end; begin += kLanes) {
#pragma omp simd
    for (int i = 0; i < kLanes; ++i) lanes[i] = merge(lanes[i], term(begin + i));
  }
#pragma GCC unroll 4
  for (int half = kLanes / 2; half > 0; half /= 2) {
#pragma omp simd
    for (int i = 0; i < half; ++i) lanes[i] = merge(lanes[i], lanes[i + half]);
  }
  start = lanes[0];
  for (; begin < end; ++begin) start = merge(start, term(begin));
  return start;
}

// In pieces whose sums are added in double, so that the error does not grow with the length.
template <typename T, typename Term>
double Sum(int64_t count, Term term) {
  constexpr int64_t kPiece = 2048;
  double total = 0;
  for (int64_t begin = 0; begin < count; begin += kPiece) {
    total += Fold(begin, std::min(begin + kPiece, count), T{0}, term, std::plus<T>());
  }
  return total;
}

}  // namespace

template <typename T>
void SoftmaxRow(const T* x, int64_t count, bool logarithm, T* y) {
  VectorizedFor<T>([=] {
    const T top = Fold(
        0, count, -std::numeric_limits<T>::infinity(), [=](int64_t i) { return x[i]; },
        [](T a, T b) { return a > b ? a : b; });
    if (logarithm) {
      const auto shift =
          static_cast<T>(std::log(Sum<T>(count, [=](int64_t i) { return Exp(x[i] - top); })));
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) y[i] = x[i] - top - shift;
      return;
    }
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) y[i] = Exp(x[i] - top);
    const auto factor = static_cast<T>(1 / Sum<T>(count, [=](int64_t i) { return y[i]; }));
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) y[i] *= factor;
  });
}

template <typename T>
T MeanOfRow(const T* x, int64_t count) {
  const double first = count > 0 && std::isfinite(x[0]) ? x[0] : 0;
  double total = 0;
  VectorizedFor<T>(
      [=, &total] { total = Sum<double>(count, [=](int64_t i) { return x[i] - first; }); });
  return static_cast<T>(first + total / static_cast<double>(count));
}

template <typename T>
long double MeanSquareOfRow(const T* x, int64_t count, T center) {
  double total = 0;
  VectorizedFor<T>([=, &total] {
    total = Sum<T>(count, [=](int64_t i) { return (x[i] - center) * (x[i] - center); });
  });
  long double wide = total;
  if (std::isinf(total)) {
    wide = 0;
    for (int64_t i = 0; i < count; ++i)
      wide += std::pow(static_cast<long double>(x[i]) - center, 2);
  }
  return wide / static_cast<long double>(count);
}

std::pair<float, float> RangeOfRow(const float* x, int64_t count) {
  std::pair<float, float> range;
  Vectorized([=, &range] {
    const auto element = [=](int64_t i) { return x[i]; };
    range = {Fold(0, count, 0.0F, element, [](float a, float b) { return b < a ? b : a; }),
             Fold(0, count, 0.0F, element, [](float a, float b) { return b > a ? b : a; })};
  });
  return range;
}

bool AllFinite(const float* x, int64_t count) {
  double total = 0;
  Vectorized([=, &total] { total = Sum<float>(count, [=](int64_t i) { return x[i] * 0; }); });
  return total == 0;
}

template <typename T>
void ScaleRow(const T* x, int64_t count, T center, T factor, T shift, T* y) {
  VectorizedFor<T>([=] {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) y[i] = (x[i] - center) * factor + shift;
  });
}

template void SoftmaxRow(const float*, int64_t, bool, float*);
template void SoftmaxRow(const double*, int64_t, bool, double*);
template float MeanOfRow(const float*, int64_t);
template double MeanOfRow(const double*, int64_t);
template long double MeanSquareOfRow(const float*, int64_t, float);
template long double MeanSquareOfRow(const double*, int64_t, double);
template void ScaleRow(const float*, int64_t, float, float, float, float*);
template void ScaleRow(const double*, int64_t, double, double, double, double*);

}  // namespace onnxopt::cpu
