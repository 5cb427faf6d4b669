// ONNX Runtime's optimiser quantises the float weights and bias of a Conv, ConvTranspose or Gemm
// that stands between a DequantizeLinear and a QuantizeLinear. That rounds the weights to 8 bits,
// and gives the bias a DequantizeLinear of int32, which few providers have.
#ifndef ONNXOPT_PASSES_CURES_REQUANTIZING_H_
#define ONNXOPT_PASSES_CURES_REQUANTIZING_H_

#include "onnxopt/pass.h"
#include "onnxopt/target.h"

namespace onnxopt {

// Takes such nodes out of that pattern, where it would undo a cure or cause a copy.
absl::Status KeepFromRequantizing(Model& model, const TargetSet& targets, PassContext& context);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_CURES_REQUANTIZING_H_
