// Constant nodes, and the weights that stand for them.
#ifndef ONNXOPT_IR_ONNX_CONSTANTS_H_
#define ONNXOPT_IR_ONNX_CONSTANTS_H_

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "onnxopt/graph.h"

namespace onnxopt {

// The tensor that an attribute of a Constant means, unless that is sparse.
std::optional<Tensor> DenseValue(const Attribute& attribute);

// Replaces a Constant node with an initializer of its graph. A sparse value stays sparse, unless it
// is small enough to be a shape.
absl::Status LiftConstant(Node& node);

// Whether `weight` is the sparse value of a Constant node. ONNX types that node's result as dense
// and a sparse initializer as sparse, so a file must have the node again.
bool IsSparseConstant(const Value& weight);

// What a dense tensor takes in memory, with the text of its strings.
int64_t HeldBytes(const Tensor& tensor);

}  // namespace onnxopt

#endif  // ONNXOPT_IR_ONNX_CONSTANTS_H_
