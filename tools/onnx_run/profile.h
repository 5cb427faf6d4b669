#ifndef ONNXOPT_TOOLS_ONNX_RUN_PROFILE_H_
#define ONNXOPT_TOOLS_ONNX_RUN_PROFILE_H_

#include <string>

#include "onnxopt/session.h"

namespace onnxopt {

// The `count` nodes that take longest beyond what their bytes and arithmetic need, with their
// kernels.
absl::StatusOr<std::string> Profile(Session& session, const SessionOptions& options,
                                    const Inputs& inputs, int count);

}  // namespace onnxopt

#endif  // ONNXOPT_TOOLS_ONNX_RUN_PROFILE_H_
