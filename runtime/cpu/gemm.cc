#include "runtime/cpu/gemm.h"

#include <omp.h>
#include <oneapi/dnnl/dnnl.h>

#include <algorithm>
#include <array>
#include <new>
#include <vector>

#include "runtime/cpu/parallel.h"
#include "runtime/cpu/vector_math.h"

namespace onnxopt::cpu {
namespace {

double MultiplyAdds(const GemmShape& s) {
  return static_cast<double>(s.m) * static_cast<double>(s.n) * static_cast<double>(s.k);
}

template <typename T>
void PlainGemm(const GemmShape& s, const T* a, const T* b, T* c) {
  constexpr int64_t kColumns = 128;
  const int64_t a_row = s.transpose_a ? 1 : s.a_pitch;
  const int64_t a_column = s.transpose_a ? s.a_pitch : 1;
  const int64_t b_row = s.transpose_b ? 1 : s.b_pitch;
  const int64_t b_column = s.transpose_b ? s.b_pitch : 1;
  ParallelFor(s.m, s.n * s.k, [&](int64_t begin, int64_t end) {
    std::array<T, kColumns> sums;
    for (int64_t first = 0; first < s.n; first += kColumns) {
      const int64_t count = std::min(kColumns, s.n - first);
      for (int64_t i = begin; i < end; ++i) {
        std::fill_n(sums.data(), count, T{0});
        for (int64_t p = 0; p < s.k; ++p) {
          const T factor = a[i * a_row + p * a_column];
          const T* row = b + p * b_row + first * b_column;
          T* sum = sums.data();
#pragma omp simd
          for (int64_t j = 0; j < count; ++j)
            sum[j] = Plus(sum[j], Times(factor, row[j * b_column]));
        }
        T* out = c + i * s.c_pitch + first;
        for (int64_t j = 0; j < count; ++j) {
          const T scaled = s.alpha == 1 ? sums[j] : static_cast<T>(s.alpha * sums[j]);
          out[j] = s.accumulate ? Plus(out[j], scaled) : scaled;
        }
      }
    }
  });
}

}  // namespace

void Gemm(const GemmShape& s, const float* a, const float* b, float* c) {
  // With an alpha of zero oneDNN reads neither operand, and would miss a NaN.
  if (MultiplyAdds(s) < 512 || s.alpha == 0) return PlainGemm(s, a, b, c);
  // oneDNN would share out even a small product, and each step of an LSTM then pays for a barrier.
  const int threads = omp_get_max_threads();
  if (MultiplyAdds(s) < 1 << 18) omp_set_num_threads(1);
  // Unlike a primitive, this call generates no code for a new shape.
  const dnnl_status_t status = dnnl_sgemm(s.transpose_a ? 'T' : 'N', s.transpose_b ? 'T' : 'N', s.m,
                                          s.n, s.k, static_cast<float>(s.alpha), a, s.a_pitch, b,
                                          s.b_pitch, s.accumulate ? 1.0f : 0.0f, c, s.c_pitch);
  omp_set_num_threads(threads);
  if (status == dnnl_out_of_memory) throw std::bad_alloc();
  if (status != dnnl_success) PlainGemm(s, a, b, c);
}

void Gemm(const GemmShape& s, const double* a, const double* b, double* c) {
  PlainGemm(s, a, b, c);
}

void Gemm(const GemmShape& s, const int64_t* a, const int64_t* b, int64_t* c) {
  PlainGemm(s, a, b, c);
}

void Gemm(const GemmShape& s, const uint64_t* a, const uint64_t* b, uint64_t* c) {
  PlainGemm(s, a, b, c);
}

// Float sums of 256 such products stay below 2^24, so they are exact. oneDNN's 8-bit products are
// not: they saturate on processors without VNNI.
void Gemm(const GemmShape& s, const float* a, const float* b, int32_t* c) {
  constexpr int64_t kDepth = 256;
  for (int64_t i = 0; i < s.m; ++i) std::fill_n(c + i * s.c_pitch, s.n, 0);
  std::vector<float> partial(s.m * s.n);
  GemmShape piece = s;
  piece.c_pitch = s.n;
  for (int64_t done = 0; done < s.k; done += kDepth) {
    piece.k = std::min(kDepth, s.k - done);
    Gemm(piece, a + done * (s.transpose_a ? s.a_pitch : 1),
         b + done * (s.transpose_b ? 1 : s.b_pitch), partial.data());
    for (int64_t i = 0; i < s.m; ++i) {
      Vectorized([from = partial.data() + i * s.n, to = c + i * s.c_pitch, n = s.n] {
#pragma omp simd
        for (int64_t j = 0; j < n; ++j) {
          to[j] = static_cast<int32_t>(int64_t{to[j]} + static_cast<int32_t>(from[j]));
        }
      });
    }
  }
}

void ForEachProduct(int64_t count, const GemmShape& shape,
                    absl::FunctionRef<void(int64_t)> product) {
  const auto run = [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) product(i);
  };
  if (count % Threads() != 0 && count < 4 * int64_t{Threads()}) return run(0, count);
  ParallelFor(count, static_cast<int64_t>(std::min(MultiplyAdds(shape) / 8, 1e9)) + 64, run);
}

}  // namespace onnxopt::cpu
