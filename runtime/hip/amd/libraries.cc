#include "runtime/hip/products/method.h"

namespace onnxopt::hip {

// Products on AMD GPUs run on this project's kernels alone.
std::vector<LibraryMethod> LibraryMethods(const LibraryRequest& /*request*/) { return {}; }

bool MapOperands(DType /*dtype*/, int /*tile_rows*/, int /*tile_columns*/,
                 MappedParams& /*params*/) {
  return false;
}

}  // namespace onnxopt::hip
