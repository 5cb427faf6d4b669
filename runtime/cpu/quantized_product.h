// Float rows times a matrix of packed weights, which is unpacked piece by piece as it is used.
#ifndef ONNXOPT_RUNTIME_CPU_QUANTIZED_PRODUCT_H_
#define ONNXOPT_RUNTIME_CPU_QUANTIZED_PRODUCT_H_

#include <cstdint>
#include <memory>
#include <mutex>

#include "onnxopt/quantized.h"
#include "runtime/cpu/call.h"

namespace onnxopt::cpu {

// Threads may share one.
class QuantizedProduct {
 public:
  // The slots of `matrix` are those of `node`. Constant weights are rearranged once, at first use.
  QuantizedProduct(const QuantizedMatrix& matrix, const Node& node, const Shapes& shapes);
  ~QuantizedProduct();

  // y[rows, columns] = a[rows, depth] * matrix. It adds no bias.
  absl::Status Multiply(Call& call, const float* a, int64_t rows, float* y) const;

  struct Panels;

 private:
  QuantizedMatrix matrix_;
  bool is_constant_ = true;
  mutable std::once_flag once_;
  mutable std::unique_ptr<const Panels> panels_;
};

}  // namespace onnxopt::cpu

#endif  // ONNXOPT_RUNTIME_CPU_QUANTIZED_PRODUCT_H_
