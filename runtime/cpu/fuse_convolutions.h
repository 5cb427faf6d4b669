#ifndef ONNXOPT_RUNTIME_CPU_FUSE_CONVOLUTIONS_H_
#define ONNXOPT_RUNTIME_CPU_FUSE_CONVOLUTIONS_H_

#include "absl/status/status.h"
#include "onnxopt/graph.h"

namespace onnxopt {

// Prepares a plain model for device "cpu". Each large convolution becomes a FusedConv call with the
// sum and the activation after it. A value that only such calls write and read stays channels-last,
// as oneDNN computes it.
absl::Status FuseCpuConvolutions(Model& model);

}  // namespace onnxopt

#endif  // ONNXOPT_RUNTIME_CPU_FUSE_CONVOLUTIONS_H_
