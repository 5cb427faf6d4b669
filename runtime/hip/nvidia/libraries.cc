#include "runtime/hip/nvidia/libraries.h"

#include "runtime/hip/driver.h"

namespace onnxopt::hip {

bool HasLibraries() { return true; }

std::vector<LibraryMethod> LibraryMethods(const LibraryRequest& request) {
  std::vector<LibraryMethod> methods = CublasMethods(request);
  return methods.empty() ? CudnnMethods(request) : methods;
}

}  // namespace onnxopt::hip
