// Keeping weights out of this process's resident memory.
#ifndef ONNXOPT_IR_ONNX_RESIDENCY_H_
#define ONNXOPT_IR_ONNX_RESIDENCY_H_

#include "onnxopt/tensor.h"

namespace onnxopt {

// To call after reading a weight. If it is mapped from a file, its pages go; it stays readable.
void ReleasePages(const Tensor& tensor);

// The same elements, mapped from a temporary file that has no name. Where none can be written, the
// tensor itself.
Tensor MoveToDisk(Tensor tensor);

}  // namespace onnxopt

#endif  // ONNXOPT_IR_ONNX_RESIDENCY_H_
