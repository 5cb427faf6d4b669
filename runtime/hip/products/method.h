// The ways to compute a product: this project's tiles, and the vendor's libraries.
#ifndef ONNXOPT_RUNTIME_HIP_PRODUCTS_METHOD_H_
#define ONNXOPT_RUNTIME_HIP_PRODUCTS_METHOD_H_

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "onnxopt/kernel.h"
#include "runtime/hip/gpu.h"
#include "runtime/hip/products/problem.hip"

namespace onnxopt::hip {

// Where a product is queued, and the scratch memory that it may use there.
struct LaunchPlace {
  void* stream;
  absl::Span<std::byte> workspace;
};

// It serves the sizes that it was made for, at any addresses of the same alignment.
struct ProductMethod {
  std::string name;  // The same in every process.
  std::function<absl::Status(const ProductParams&, const LaunchPlace&)> launch;
};

inline Index BatchCount(const ProductParams& problem) {
  Index count = 1;
  for (int i = 0; i < problem.batch_rank; ++i) count *= problem.batch[i].size.value;
  return count;
}

// A library's method computes one segment of a problem of three depth axes that has vector stores
// and aligned operands. It stores alpha times the sums, unless it `finishes`.
struct LibraryMethod {
  ProductMethod method;
  bool finishes = false;  // It applies the whole epilogue.
};

struct LibraryRequest {
  Gpu& gpu;
  DType dtype;
  const ProductParams& problem;
  int64_t workspace_bytes;
};

// Each plug-in defines it. A library is loaded by the first request that it could serve; where it
// is absent, there are no methods.
std::vector<LibraryMethod> LibraryMethods(const LibraryRequest& request);

// How the rows of an operand of three depth axes are spaced, if they are evenly so and have one
// tap: a matrix, or the pixels of channels-last images under a 1x1 filter.
inline std::optional<Index> RowStep(const ProductParams& problem, const ProductOperand& operand) {
  for (const int i : {0, 1}) {
    const OperandAxis& axis = operand.axes[i];
    if (problem.taps[i].value != 1 || axis.positions.value != axis.extent || axis.stride != 1 ||
        axis.pad != 0) {
      return std::nullopt;
    }
  }
  const Index pixels = Index{operand.axes[0].extent} * operand.axes[1].extent;
  if (pixels == 1) return operand.image_step;
  if (operand.image_step != pixels * operand.axes[1].step) return std::nullopt;
  return operand.axes[1].step;
}

// Describes packed weights and a left operand that suits the loader Contiguous to Hopper's copy
// engine, for tiles of these sizes. False where it cannot take them. Each plug-in defines it.
struct MappedParams;
bool MapOperands(DType dtype, int tile_rows, int tile_columns, MappedParams& params);

// What is left to the libraries' epilogues: a bias, then a residual. Their Relu need not keep a
// NaN.
inline bool IsSimple(const Epilogue& epilogue) {
  return epilogue.curve.family == Curve::kIdentity && !epilogue.residual_last && epilogue.beta == 1;
}

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_PRODUCTS_METHOD_H_
