// The families of GPU kernels. Each stands in the file of its name.
#ifndef ONNXOPT_RUNTIME_HIP_KERNELS_FAMILIES_H_
#define ONNXOPT_RUNTIME_HIP_KERNELS_FAMILIES_H_

#include "runtime/hip/registry.h"

namespace onnxopt::hip {

// General kernels.
void AddElementwiseKernels(Registry& registry);
void AddGenerateKernels(Registry& registry);
void AddIndexingKernels(Registry& registry);
void AddMovementKernels(Registry& registry);
void AddNormalizeKernels(Registry& registry);
void AddPoolKernels(Registry& registry);
void AddQuantizeKernels(Registry& registry);
void AddRecurrentKernels(Registry& registry);
void AddReduceKernels(Registry& registry);
void AddResampleKernels(Registry& registry);
void AddRotaryKernels(Registry& registry);
void AddSamplingKernels(Registry& registry);
void AddTopKKernels(Registry& registry);
void AddWriteRowsKernels(Registry& registry);

// Matrix products, convolutions and attention.
void AddAttentionKernels(Registry& registry);
void AddConvKernels(Registry& registry);
void AddMatMulKernels(Registry& registry);

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_KERNELS_FAMILIES_H_
