// Products of 8-bit integers with a constant matrix, which stays in 8 bits.
#ifndef ONNXOPT_RUNTIME_CPU_INTEGER_PRODUCT_H_
#define ONNXOPT_RUNTIME_CPU_INTEGER_PRODUCT_H_

#include <cstdint>

#include "runtime/cpu/registry.h"

namespace onnxopt::cpu {

// Where an operator has its operands. The first input is always the left one.
struct IntegerSlots {
  int left_zero;
  int right;
  int right_zero;
};
inline constexpr IntegerSlots kIntegerSlots = {2, 1, 3};  // MatMulInteger, ConvInteger.
inline constexpr IntegerSlots kLinearSlots = {2, 3, 5};   // The QLinear operators.

// The `prepare` of MatMulInteger and QLinearMatMul.
Prepared PrepareIntegerWeights(const Node& node, const Shapes& shapes);

// Computes the exact sums, or returns false: the right operand is no large constant matrix, or a
// zero point is neither single nor one of a column.
bool TryIntegerProduct(Call& call, const IntegerSlots& slots, int32_t* sums);

}  // namespace onnxopt::cpu

#endif  // ONNXOPT_RUNTIME_CPU_INTEGER_PRODUCT_H_
