// NumPy's .npy format, versions 1 to 3.
#ifndef ONNXOPT_IR_CORE_NPY_H_
#define ONNXOPT_IR_CORE_NPY_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "onnxopt/tensor.h"

namespace onnxopt {

// Takes either byte order and either order of axes. Strings come out as UTF-8.
absl::StatusOr<Tensor> DecodeNpy(std::string_view bytes);
absl::StatusOr<std::string> EncodeNpy(const Tensor& tensor);

}  // namespace onnxopt

#endif  // ONNXOPT_IR_CORE_NPY_H_
