// Det, by Gaussian elimination with partial pivoting.
#include <algorithm>
#include <cmath>
#include <vector>

#include "runtime/cpu/registry.h"

namespace onnxopt::cpu {
namespace {

double Determinant(std::vector<double> a, int64_t n) {
  // A column of zeros ends the elimination before it has met every element.
  if (std::ranges::any_of(a, [](double value) { return std::isnan(value); })) return NAN;
  double result = 1;
  for (int64_t k = 0; k < n; ++k) {
    int64_t pivot = k;
    for (int64_t row = k + 1; row < n; ++row) {
      if (std::fabs(a[row * n + k]) > std::fabs(a[pivot * n + k])) pivot = row;
    }
    if (pivot != k) {
      std::swap_ranges(a.data() + k * n, a.data() + (k + 1) * n, a.data() + pivot * n);
      result = -result;
    }
    result *= a[k * n + k];
    for (int64_t row = k + 1; row < n && a[k * n + k] != 0; ++row) {
      const double factor = a[row * n + k] / a[k * n + k];
      for (int64_t i = k + 1; i < n; ++i) a[row * n + i] -= factor * a[k * n + i];
    }
  }
  return result;
}

absl::Status RunDet(Call& call) {
  const int64_t n = call.input(0).dims().back();
  const double* x = call.Read<double>(0);
  double* y = call.Write<double>();
  for (int64_t i = 0; i < call.output().size(); ++i, x += n * n) {
    y[i] = Determinant(std::vector<double>(x, x + n * n), n);
  }
  return absl::OkStatus();
}

constexpr Operator kDeterminantOperators[] = {{"Det", RunDet, kFloats}};

}  // namespace

Operators DeterminantOperators() { return kDeterminantOperators; }

}  // namespace onnxopt::cpu
