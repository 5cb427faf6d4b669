// The scratch memory that a plan sets aside for library calls.
#ifndef ONNXOPT_PASSES_PLANNING_WORKSPACE_H_
#define ONNXOPT_PASSES_PLANNING_WORKSPACE_H_

#include <cstdint>

#include "onnxopt/graph.h"
#include "onnxopt/shapes.h"

namespace onnxopt {

// What a GPU node of this project's runtime would like to have: nothing, unless it is a matrix
// product or a convolution, or a call that holds one. Kernels must make do with what their stream
// has, since a plan serves other sizes too.
int64_t WorkspaceBytes(const Node& node, const Shapes& shapes);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_PLANNING_WORKSPACE_H_
