// The families of GPU kernels. Each stands in the file of its name.
#ifndef ONNXOPT_RUNTIME_HIP_KERNELS_FAMILIES_H_
#define ONNXOPT_RUNTIME_HIP_KERNELS_FAMILIES_H_

#include "runtime/hip/registry.h"

namespace onnxopt::hip {

// General kernels.

// Matrix products, convolutions and attention.

inline Registry AllKernels() {
  Registry registry;
  // General kernels.

  // Matrix products, convolutions and attention.
  return registry;
}

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_KERNELS_FAMILIES_H_
