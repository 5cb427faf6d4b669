// Turns an elementwise node, or a fused call of several, into device code for elementwise.hip.
#ifndef ONNXOPT_RUNTIME_HIP_KERNELS_EXPRESSION_H_
#define ONNXOPT_RUNTIME_HIP_KERNELS_EXPRESSION_H_

#include <string>
#include <vector>

#include "runtime/hip/registry.h"

namespace onnxopt::hip {

struct Expression {
  struct Operand {
    int slot = 0;
    const Node* transpose = nullptr;  // Through which the slot is read, if any.
    bool per_channel = false;         // A vector along axis 1.
  };

  std::vector<Operand> operands;
  std::string code;  // Defines the struct Expression.
  int vector_length = 8;
};

absl::StatusOr<Expression> GenerateExpression(const KernelRequest& request);

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_KERNELS_EXPRESSION_H_
