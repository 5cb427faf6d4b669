// Products of row-major matrices.
#ifndef ONNXOPT_RUNTIME_CPU_GEMM_H_
#define ONNXOPT_RUNTIME_CPU_GEMM_H_

#include <cstdint>

#include "absl/functional/function_ref.h"

namespace onnxopt::cpu {

// c[m, n] = alpha * a[m, k] * b[k, n], added to c if `accumulate`.
struct GemmShape {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  bool transpose_a = false;
  bool transpose_b = false;
  bool accumulate = false;
  double alpha = 1;
  // From one stored row to the next.
  int64_t a_pitch = transpose_a ? m : k;
  int64_t b_pitch = transpose_b ? k : n;
  int64_t c_pitch = n;
};

void Gemm(const GemmShape& shape, const float* a, const float* b, float* c);
void Gemm(const GemmShape& shape, const double* a, const double* b, double* c);
void Gemm(const GemmShape& shape, const int64_t* a, const int64_t* b, int64_t* c);
void Gemm(const GemmShape& shape, const uint64_t* a, const uint64_t* b, uint64_t* c);
// Exact, for operands that hold integers from -255 to 255. Takes no alpha and does not accumulate.
void Gemm(const GemmShape& shape, const float* a, const float* b, int32_t* c);

// Calls `product` for each of `count` products of this shape. Threads take whole products if there
// are enough to go round, and share each one otherwise.
void ForEachProduct(int64_t count, const GemmShape& shape,
                    absl::FunctionRef<void(int64_t)> product);

}  // namespace onnxopt::cpu

#endif  // ONNXOPT_RUNTIME_CPU_GEMM_H_
