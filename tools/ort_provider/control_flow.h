// If and Loop nodes that no partition can hold. ONNX Runtime steps through them, on our device, so
// their values stay there between the partitions of their graphs.
#ifndef ONNXOPT_TOOLS_ORT_PROVIDER_CONTROL_FLOW_H_
#define ONNXOPT_TOOLS_ORT_PROVIDER_CONTROL_FLOW_H_

#include "tools/ort_provider/memory.h"

namespace onnxopt::ort {

// `memory` must be set by the time that a kernel is made, and outlive it.
Ort::KernelRegistry ControlFlowKernels(std::shared_ptr<Memory>& memory);

}  // namespace onnxopt::ort

#endif  // ONNXOPT_TOOLS_ORT_PROVIDER_CONTROL_FLOW_H_
