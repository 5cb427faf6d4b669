#include "runtime/hip/nvidia/libraries.h"

namespace onnxopt::hip {

std::vector<LibraryMethod> LibraryMethods(const LibraryRequest& request) {
  std::vector<LibraryMethod> methods = CublasMethods(request);
  return methods.empty() ? CudnnMethods(request) : methods;
}

}  // namespace onnxopt::hip
