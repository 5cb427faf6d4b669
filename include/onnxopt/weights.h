// Constant nodes, the weights that stand for them, and the memory that those take.
#ifndef ONNXOPT_WEIGHTS_H_
#define ONNXOPT_WEIGHTS_H_

#include <cstdint>
#include <optional>
#include <string>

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

// To call after reading a weight. If it is mapped from a file, its pages go; it stays readable.
void ReleasePages(const Tensor& tensor);

// The same elements, mapped from a temporary file that has no name. Where none can be written, the
// tensor itself.
Tensor MoveToDisk(Tensor tensor);

// A file's bytes, mapped and not read, and a weight that lies among them.
absl::StatusOr<Tensor> MapWeightFile(const std::string& path);
absl::StatusOr<Tensor> WeightIn(const Tensor& file, int64_t offset, DType dtype,
                                absl::Span<const int64_t> dims);

// The AttributeProto of an attribute that holds no tensor and no graph; otherwise empty. Equal
// attributes give equal bytes.
std::string EncodePlainAttribute(const Attribute& attribute);

}  // namespace onnxopt

#endif  // ONNXOPT_WEIGHTS_H_
