// HIP's functions as pointers, which hide the declarations of the same names. No library is linked.
#ifndef ONNXOPT_RUNTIME_HIP_API_HIP_ON_ROCM_H_
#define ONNXOPT_RUNTIME_HIP_API_HIP_ON_ROCM_H_

#include <dlfcn.h>

#include "runtime/hip/api/rocm_abi.h"

namespace onnxopt::hip {

#define ONNXOPT_POINTER(Result, name, ...) inline decltype(&::name) name = nullptr;
ONNXOPT_HIP_FUNCTIONS(ONNXOPT_POINTER)
ONNXOPT_HIPRTC_FUNCTIONS(ONNXOPT_POINTER)
#undef ONNXOPT_POINTER

// Sets them from two handles of dlopen(). Returns the name of one that is missing, or null.
inline const char* ImportHip(void* runtime, void* compiler) {
  void* library = runtime;
#define ONNXOPT_FIND(Result, name, ...)                           \
  name = reinterpret_cast<decltype(name)>(dlsym(library, #name)); \
  if (name == nullptr) return #name;
  ONNXOPT_HIP_FUNCTIONS(ONNXOPT_FIND)
  library = compiler;
  ONNXOPT_HIPRTC_FUNCTIONS(ONNXOPT_FIND)
#undef ONNXOPT_FIND
  return nullptr;
}

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_API_HIP_ON_ROCM_H_
