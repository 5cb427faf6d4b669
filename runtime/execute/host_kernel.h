// Finding a way to run a node on the host.
#ifndef ONNXOPT_RUNTIME_EXECUTE_HOST_KERNEL_H_
#define ONNXOPT_RUNTIME_EXECUTE_HOST_KERNEL_H_

#include <memory>

#include "onnxopt/session.h"
#include "onnxopt/shapes.h"

namespace onnxopt {

// A kernel that runs the node's local function, else a built-in one, else one that runs ONNX's
// function body for the operator, or else its expansion. The nodes of a body may have `custom`
// kernels.
absl::StatusOr<std::unique_ptr<Kernel>> CreateHostKernel(const Node& node, const Shapes& shapes,
                                                         absl::Span<const CustomKernel> custom);

}  // namespace onnxopt

#endif  // ONNXOPT_RUNTIME_EXECUTE_HOST_KERNEL_H_
