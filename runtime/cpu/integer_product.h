// Products of 8-bit integers with a constant matrix, which stays in 8 bits.
#ifndef ONNXOPT_RUNTIME_CPU_INTEGER_PRODUCT_H_
#define ONNXOPT_RUNTIME_CPU_INTEGER_PRODUCT_H_

#include <cstdint>
#include <memory>

#include "absl/functional/function_ref.h"
#include "onnxopt/shapes.h"
#include "runtime/cpu/call.h"

namespace onnxopt::cpu {

// Where a node has its operands. A zero point's slot may be omitted or negative.
struct IntegerSlots {
  int left_zero;
  int right;
  int right_zero;
  int left = 0;
};

// Threads may share one. It packs the weights at its first use.
class IntegerProduct : public KernelState {
 public:
  // Null unless the right operand is a large constant matrix, and each zero point is single or, on
  // the right, one of a column.
  static std::unique_ptr<IntegerProduct> Create(const Node& node, const Shapes& shapes,
                                                const IntegerSlots& slots);

  // Computes the exact sums, and calls `finish` on each row, from any thread. Uses the call's
  // state.
  virtual void Multiply(Call& call, int32_t* sums, absl::FunctionRef<void(int64_t)> finish) = 0;
};

}  // namespace onnxopt::cpu

#endif  // ONNXOPT_RUNTIME_CPU_INTEGER_PRODUCT_H_
