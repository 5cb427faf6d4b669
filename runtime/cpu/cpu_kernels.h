// The host's kernels.
#ifndef ONNXOPT_RUNTIME_CPU_CPU_KERNELS_H_
#define ONNXOPT_RUNTIME_CPU_CPU_KERNELS_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "onnxopt/kernel.h"
#include "onnxopt/shapes.h"

namespace onnxopt {

// Unimplemented, with the cause, when no kernel takes this operator, opset, attribute or element
// type; the runtime then tries the operator's function body. `shapes` may know nothing of the node.
absl::StatusOr<std::unique_ptr<Kernel>> CreateCpuKernel(const Node& node, const Shapes& shapes);

// The operators that have a kernel, sorted; "domain::Op" outside ONNX's own domain.
std::vector<std::string> CpuOperators();

// Sets how many threads the kernels that this thread runs may use; zero means one a core.
void SetCpuThreads(int threads);

}  // namespace onnxopt

#endif  // ONNXOPT_RUNTIME_CPU_CPU_KERNELS_H_
