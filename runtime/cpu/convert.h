// Conversion of many elements between numeric types, by the default rules of ONNX's Cast.
#ifndef ONNXOPT_RUNTIME_CPU_CONVERT_H_
#define ONNXOPT_RUNTIME_CPU_CONVERT_H_

#include <cstdint>
#include <utility>

#include "onnxopt/tensor.h"

namespace onnxopt::cpu {

// The two ranges may be one when the types are equally wide.
void Convert(const void* from, DType from_type, void* to, DType to_type, int64_t count);
// On several threads where that pays.
void Convert(const Tensor& from, Tensor& to);

// The least and the greatest value of an integer or boolean type. uint64's is given as -1.
std::pair<int64_t, int64_t> IntegerRange(DType dtype);

}  // namespace onnxopt::cpu

#endif  // ONNXOPT_RUNTIME_CPU_CONVERT_H_
