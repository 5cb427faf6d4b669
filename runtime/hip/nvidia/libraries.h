// cuBLASLt and cuDNN. Each is optional twice: its header when the plug-in is built, and its library
// when a product is first worth timing with it.
#ifndef ONNXOPT_RUNTIME_HIP_NVIDIA_LIBRARIES_H_
#define ONNXOPT_RUNTIME_HIP_NVIDIA_LIBRARIES_H_

#include <dlfcn.h>

#include <string>
#include <vector>

#include "runtime/hip/products/method.h"

namespace onnxopt::hip {

// Each returns nothing for a problem that its library does not take.
std::vector<LibraryMethod> CublasMethods(const LibraryRequest& request);
std::vector<LibraryMethod> CudnnMethods(const LibraryRequest& request);

// A library that stays loaded: NVIDIA's own hooks for the process's exit point into it.
class OptionalLibrary {
 public:
  explicit OptionalLibrary(const std::string& file)
      : handle_(dlopen(file.c_str(), RTLD_LAZY | RTLD_LOCAL)), complete_(handle_ != nullptr) {}

  void* Find(const char* symbol) {
    void* address = handle_ != nullptr ? dlsym(handle_, symbol) : nullptr;
    complete_ = complete_ && address != nullptr;
    return address;
  }
  // Whether it was found, with every symbol that was asked for.
  bool complete() const { return complete_; }

 private:
  void* handle_;
  bool complete_;
};

// A member that holds the function `name` of the member `library`.
// NOLINTBEGIN(bugprone-macro-parentheses): it declares `name`.
#define ONNXOPT_IMPORT(name) \
  decltype(&::name) name = reinterpret_cast<decltype(&::name)>(library.Find(#name))
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_NVIDIA_LIBRARIES_H_
