#include "runtime/hip/driver.h"

#include "absl/cleanup/cleanup.h"
#include "onnxopt/status.h"
#include "runtime/hip/api/hip.h"

namespace onnxopt::hip {

absl::Status ToStatus(hipError_t error, std::string_view action) {
  if (error == hipSuccess) return absl::OkStatus();
  // Otherwise the next library that looks would take the error for its own.
  static_cast<void>(hipGetLastError());
  return {error == hipErrorOutOfMemory ? absl::StatusCode::kResourceExhausted
                                       : absl::StatusCode::kInternal,
          absl::StrCat("cannot ", action, ": ", hipGetErrorString(error))};
}

absl::StatusOr<std::string> CompileModule(const std::string& source,
                                          const std::string& architecture) {
  const std::vector<std::string> flags = CompilerFlags(architecture);
  std::vector<const char*> arguments;
  arguments.reserve(flags.size());
  for (const std::string& flag : flags) arguments.push_back(flag.c_str());

  hiprtcProgram program = nullptr;
  hiprtcResult result =
      hiprtcCreateProgram(&program, source.c_str(), "kernels.hip", 0, nullptr, nullptr);
  if (result != HIPRTC_SUCCESS) {
    return Internal("cannot start the kernel compiler: ", hiprtcGetErrorString(result));
  }
  const absl::Cleanup destroy = [&] { static_cast<void>(hiprtcDestroyProgram(&program)); };
  size_t size = 0;
  std::string text;
  result = hiprtcCompileProgram(program, static_cast<int>(arguments.size()), arguments.data());
  if (result == HIPRTC_SUCCESS) result = hiprtcGetCodeSize(program, &size);
  text.resize(size);
  if (result == HIPRTC_SUCCESS) result = hiprtcGetCode(program, text.data());
  if (result == HIPRTC_SUCCESS) return text;

  static_cast<void>(hiprtcGetProgramLogSize(program, &size));
  text.assign(size + 1, '\0');
  static_cast<void>(hiprtcGetProgramLog(program, text.data()));
  return Internal("cannot compile kernels for ", architecture, ": ", hiprtcGetErrorString(result),
                  "\n", text.c_str());
}

absl::Status UploadAndWait(void* to, const void* from, int64_t bytes) {
  hipStream_t stream = nullptr;
  hipError_t error = hipStreamCreateWithFlags(&stream, hipStreamNonBlocking);
  if (error == hipSuccess) {
    error = hipMemcpyAsync(to, from, bytes, hipMemcpyDefault, stream);
    if (error == hipSuccess) error = hipStreamSynchronize(stream);
    static_cast<void>(hipStreamDestroy(stream));
  }
  return ToStatus(error, "upload a weight");
}

absl::StatusOr<void*> LoadModule(std::string_view code) {
  hipModule_t module = nullptr;
  RETURN_IF_ERROR(ToStatus(hipModuleLoadData(&module, code.data()), "load compiled kernels"));
  return module;
}

void UnloadModule(void* module) {
  static_cast<void>(hipModuleUnload(static_cast<hipModule_t>(module)));
}

absl::StatusOr<void*> FindFunction(void* module, const std::string& symbol) {
  hipFunction_t function = nullptr;
  RETURN_IF_ERROR(
      ToStatus(hipModuleGetFunction(&function, static_cast<hipModule_t>(module), symbol.c_str()),
               absl::StrCat("find the kernel ", symbol)));
  return function;
}

}  // namespace onnxopt::hip
