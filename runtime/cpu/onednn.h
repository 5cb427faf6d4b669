// Large float products and convolutions, as oneDNN primitives. A primitive is generated for each
// set of shapes and kept in the kernel's state.
#ifndef ONNXOPT_RUNTIME_CPU_ONEDNN_H_
#define ONNXOPT_RUNTIME_CPU_ONEDNN_H_

#include "ir/ops/window.h"
#include "runtime/cpu/gemm.h"
#include "runtime/cpu/registry.h"

namespace onnxopt::cpu {

// The `prepare` of a node whose input 1 is its weights. If they are constant, they are packed once.
Prepared PrepareWeights(const Node& node, const Shapes& shapes);

// Both compute output 0 from inputs 0 and 1, or return false where a primitive would not pay or
// does not exist. `bias` has one element a column or a channel, or is null.
bool TryPackedProduct(Call& call, const GemmShape& shape, const float* bias);
bool TryConvolution(Call& call, const Window& window, const float* bias);

// The kernel of the calls that fuse-for-cpu writes.
Prepared PrepareFusedConv(const Node& node, const Shapes& shapes);
absl::Status RunFusedConv(Call& call);

}  // namespace onnxopt::cpu

#endif  // ONNXOPT_RUNTIME_CPU_ONEDNN_H_
