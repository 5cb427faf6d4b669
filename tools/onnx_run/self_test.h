#ifndef ONNXOPT_TOOLS_ONNX_RUN_SELF_TEST_H_
#define ONNXOPT_TOOLS_ONNX_RUN_SELF_TEST_H_

#include <ostream>

#include "onnxopt/session.h"

namespace onnxopt {

// Runs the kernel samples on options.device, for which "auto" is the GPU, and compares them with
// the CPU. The report is written as it goes, so it shows the place even if a driver ends the
// process.
absl::Status SelfTest(SessionOptions options, std::ostream& report);

}  // namespace onnxopt

#endif  // ONNXOPT_TOOLS_ONNX_RUN_SELF_TEST_H_
