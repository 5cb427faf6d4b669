// ONNX Runtime's API, and the crossing between its errors and ours. Its C++ wrappers throw, so
// every function that it calls does its work inside Answer().
#ifndef ONNXOPT_TOOLS_ORT_PROVIDER_ORT_H_
#define ONNXOPT_TOOLS_ORT_PROVIDER_ORT_H_

#define ORT_API_MANUAL_INIT
#include <onnxruntime_cxx_api.h>

#include <string>

#include "absl/functional/function_ref.h"
#include "onnxopt/status.h"

namespace onnxopt::ort {

inline constexpr char kProviderName[] = "OnnxOptExecutionProvider";

absl::Status Caught(absl::FunctionRef<absl::Status()> work);
OrtStatus* Answer(absl::FunctionRef<absl::Status()> work) noexcept;

void Log(const OrtLogger* logger, OrtLoggingLevel level, const std::string& message);

}  // namespace onnxopt::ort

#endif  // ONNXOPT_TOOLS_ORT_PROVIDER_ORT_H_
