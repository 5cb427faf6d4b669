#include "runtime/cpu/epilogue.h"

#include <algorithm>
#include <type_traits>

#include "passes/fusion/patterns.h"
#include "runtime/cpu/activations.h"
#include "runtime/cpu/parallel.h"

namespace onnxopt::cpu {
namespace {

template <auto kOp>
void ActivateWith(const Activation& activation, float* y, int64_t count) {
  Vectorized([=, alpha = activation.alpha, beta = activation.beta] {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) {
      if constexpr (std::is_invocable_v<decltype(kOp), float, float, float>) {
        y[i] = kOp(y[i], alpha, beta);
      } else {
        y[i] = kOp(y[i]);
      }
    }
  });
}

void ActivateRun(const Activation& activation, float* y, int64_t count) {
  using Kind = Activation::Kind;
  switch (activation.kind) {
    case Kind::kNone:
      return;
    case Kind::kRelu:
      return ActivateWith<kRelu>(activation, y, count);
    case Kind::kClip:
      return ActivateWith<kClip>(activation, y, count);
    case Kind::kLeakyRelu:
      return ActivateWith<kLeakyRelu>(activation, y, count);
    case Kind::kSigmoid:
      return ActivateWith<[](float x) { return Sigmoid(x); }>(activation, y, count);
    case Kind::kTanh:
      return ActivateWith<[](float x) { return Tanh(x); }>(activation, y, count);
    case Kind::kHardSigmoid:
      return ActivateWith<kHardSigmoid>(activation, y, count);
    case Kind::kHardSwish:
      return ActivateWith<kHardSwish>(activation, y, count);
    case Kind::kGelu:
      return ActivateWith<kGelu>(activation, y, count);
    case Kind::kGeluTanh:
      return ActivateWith<kGeluByTanh>(activation, y, count);
    case Kind::kSwish:
      return ActivateWith<kSwish>(activation, y, count);
  }
}

void AddRun(Addend addend, float* y, int64_t begin, int64_t end) {
  while (addend.data != nullptr && begin < end) {
    const int64_t at = begin % addend.size;
    const int64_t count = std::min(end - begin, addend.size - at);
    Vectorized([count, from = addend.data + at, to = y + begin] {
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) to[i] += from[i];
    });
    begin += count;
  }
}

}  // namespace

void ApplyEpilogue(const ProductMatch& match, Addend bias, Addend residual, float* y,
                   int64_t count) {
  if (!bias.data && !residual.data && match.activation.kind == Activation::Kind::kNone) return;
  ParallelFor(count, 1, [&](int64_t begin, int64_t end) {
    ApplyEpilogueTo(match, bias, residual, y, begin, end);
  });
}

void ApplyEpilogueTo(const ProductMatch& match, Addend bias, Addend residual, float* y,
                     int64_t begin, int64_t end) {
  constexpr int64_t kRun = 1024;  // Stays in the first-level cache between the steps.
  for (; begin < end; begin += kRun) {
    const int64_t run = std::min(kRun, end - begin);
    AddRun(bias, y, begin, begin + run);
    if (match.residual_last) ActivateRun(match.activation, y + begin, run);
    AddRun(residual, y, begin, begin + run);
    if (!match.residual_last) ActivateRun(match.activation, y + begin, run);
  }
}

}  // namespace onnxopt::cpu
