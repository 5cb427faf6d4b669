#ifndef ONNXOPT_TOOLS_ONNX_RUN_CALIBRATE_H_
#define ONNXOPT_TOOLS_ONNX_RUN_CALIBRATE_H_

#include <string>

#include "absl/status/statusor.h"
#include "onnxopt/session.h"

namespace onnxopt {

// The text of a target file that extends the device's own target with costs measured here.
absl::StatusOr<std::string> Calibrate(const SessionOptions& options);

}  // namespace onnxopt

#endif  // ONNXOPT_TOOLS_ONNX_RUN_CALIBRATE_H_
