#ifndef ONNXOPT_RUNTIME_HIP_KERNELS_ROW_NORM_H_
#define ONNXOPT_RUNTIME_HIP_KERNELS_ROW_NORM_H_

#include <optional>

#include "onnxopt/kernel.h"

namespace onnxopt::hip {

// A normalisation of float16 along the last axis, with at most constant vectors as further
// operands.
struct RowNorm {
  int input = 0;  // These are slots; -1 stands for none.
  int scale = -1;
  int bias = -1;
  bool centers = false;
  bool rounds = false;
  float epsilon = 0;
};

// What a built-in kernel computes, if it is that.
std::optional<RowNorm> RowNormOf(const Kernel& kernel);

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_KERNELS_ROW_NORM_H_
