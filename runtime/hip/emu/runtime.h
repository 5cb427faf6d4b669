// The emulated GPU is a library with HIP's own interface (api/rocm_abi.h). This is what it adds.
#ifndef ONNXOPT_RUNTIME_HIP_EMU_RUNTIME_H_
#define ONNXOPT_RUNTIME_HIP_EMU_RUNTIME_H_

#include "runtime/hip/emu/blocks.h"

namespace onnxopt::emu {

// What this thread launches between these two belongs to one node. Its tensors are named last,
// because a kernel asks for its outputs as it goes.
void BeginNode();
void EndNode(NodeScope node);

}  // namespace onnxopt::emu

#endif  // ONNXOPT_RUNTIME_HIP_EMU_RUNTIME_H_
