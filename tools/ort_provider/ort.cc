#include "tools/ort_provider/ort.h"

namespace onnxopt::ort {

absl::Status Caught(absl::FunctionRef<absl::Status()> work) {
  try {
    return work();
  } catch (const Ort::Exception& error) {
    const bool is_users = error.GetOrtErrorCode() == ORT_INVALID_ARGUMENT;
    return is_users ? Invalid(error.what()) : Internal(error.what());
  } catch (const std::exception& error) {
    return Internal(error.what());
  }
}

OrtStatus* Answer(absl::FunctionRef<absl::Status()> work) noexcept {
  const absl::Status status = Caught(work);
  if (status.ok()) return nullptr;
  // Never ORT_EP_FAIL, on which the Python package moves the session to the CPU for good.
  return Ort::GetApi().CreateStatus(
      absl::IsInvalidArgument(status) ? ORT_INVALID_ARGUMENT : ORT_FAIL,
      absl::StrCat("onnx-opt: ", status.message()).c_str());
}

void Log(const OrtLogger* logger, OrtLoggingLevel level, const std::string& message) {
  const Ort::Status ignored(Ort::GetApi().Logger_LogMessage(logger, level, message.c_str(),
                                                            "onnx-opt", 0, kProviderName));
}

}  // namespace onnxopt::ort
