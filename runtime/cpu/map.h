// The engine of the elementwise operators.
#ifndef ONNXOPT_RUNTIME_CPU_MAP_H_
#define ONNXOPT_RUNTIME_CPU_MAP_H_

#include <array>
#include <cstdint>
#include <initializer_list>

#include "onnxopt/tensor.h"

namespace onnxopt::cpu {

inline constexpr int kMaxOperands = 3;

// An operator's float attributes.
struct Parameters {
  float alpha = 0;
  float beta = 0;
};

// Dense runs of `count` elements. `out` may be one of `in`.
struct Block {
  std::array<const void*, kMaxOperands> in = {};
  void* out = nullptr;
  int64_t count = 0;
  Parameters parameters;
};

using Loop = void (*)(const Block&);

// A tensor of whole-byte elements, and the type in which a loop reads it.
struct Operand {
  const Tensor* tensor;
  DType as;
};

// Runs `loop`, which writes `result_as`, over `result`. Operands that are broadcast or of another
// type reach it through buffers that fit the first-level cache, so an operator needs only one loop
// for each compute type.
void Map(Loop loop, std::initializer_list<Operand> operands, Tensor& result, DType result_as,
         Parameters parameters = {});

}  // namespace onnxopt::cpu

#endif  // ONNXOPT_RUNTIME_CPU_MAP_H_
