// Threads and vector instructions.
#ifndef ONNXOPT_RUNTIME_CPU_PARALLEL_H_
#define ONNXOPT_RUNTIME_CPU_PARALLEL_H_

#include <cstdint>
#include <type_traits>

#include "absl/functional/function_ref.h"

namespace onnxopt::cpu {

// How many threads a ParallelFor from here may use.
int Threads();

// Calls `body` on ranges that tile [0, count): on this thread alone unless there is enough work.
// `cost` is about the number of elements that one index touches.
void ParallelFor(int64_t count, int64_t cost, absl::FunctionRef<void(int64_t, int64_t)> body);

#if defined(__x86_64__) && defined(__OPTIMIZE__)

enum class VectorLevel : uint8_t { kBaseline, kAvx2, kAvx512 };
VectorLevel FindVectorLevel();

template <typename Body>
[[gnu::target("avx2,fma"), gnu::flatten]] void WithAvx2(Body body) {
  body();
}

template <typename Body>
[[gnu::target("avx512f,avx512vl,avx512bw,avx512dq,fma"), gnu::flatten]] void WithAvx512(Body body) {
  body();
}

// Runs `body`, compiled for the widest vectors that this processor has, so that one binary suits
// every processor. Capture by value, and mark its loops `omp simd`.
template <typename Body>
[[gnu::flatten]] void Vectorized(Body body) {
  static const VectorLevel level = FindVectorLevel();
  if (level == VectorLevel::kAvx512) return WithAvx512(body);
  if (level == VectorLevel::kAvx2) return WithAvx2(body);
  body();
}

// Likewise, for a body that uses vector types: it is told how many floats a register holds.
template <typename Body>
[[gnu::flatten]] void WithVectorWidth(const Body& body) {
  static const VectorLevel level = FindVectorLevel();
  if (level == VectorLevel::kAvx512) return WithAvx512([&] { body.template operator()<16>(); });
  if (level == VectorLevel::kAvx2) return WithAvx2([&] { body.template operator()<8>(); });
  body.template operator()<4>();
}

#else

template <typename Body>
void WithVectorWidth(const Body& body) {
  body.template operator()<4>();
}

template <typename Body>
void Vectorized(Body body) {
  body();
}

#endif

// Only float is worth three copies of a loop.
template <typename T, typename Body>
void VectorizedFor(Body body) {
  if constexpr (std::is_same_v<T, float>) {
    Vectorized(body);
  } else {
    body();
  }
}

}  // namespace onnxopt::cpu

#endif  // ONNXOPT_RUNTIME_CPU_PARALLEL_H_
