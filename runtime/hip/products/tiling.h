// The compiled forms of tiles.hip, and the choice among them by a rough model of their cost.
#ifndef ONNXOPT_RUNTIME_HIP_PRODUCTS_TILING_H_
#define ONNXOPT_RUNTIME_HIP_PRODUCTS_TILING_H_

#include <string>
#include <vector>

#include "runtime/hip/products/method.h"

namespace onnxopt::hip {

// What a node's kernels depend on. None of it varies with the input's sizes.
struct ProductForm {
  DType dtype = DType::kUndefined;
  int depth_axes = kMinDepthAxes;
  bool transposed = false;  // A transposed convolution.
  bool packed = false;      // The right operand is, by PackWeights.
  bool contiguous = false;  // The left operand is expected to suit the loader of that name.
  // For operands that are stored in fewer bits than `dtype`, which only these loaders can read.
  std::string left_loader = {};
  std::string right_loader = {};

  bool grouped = false;  // A convolution of several groups, which have few columns each.
  bool finite = false;   // The packed weights are, so that zeros may meet any of them.

  int chunk_width() const { return kChunkBytes * 8 / BitWidth(dtype); }
};

class Tilings {
 public:
  // Requires every kernel that any sizes may need.
  static absl::StatusOr<Tilings> Create(Gpu& gpu, const ProductForm& form);

  // At least one method, the most promising first. `contiguous` says whether this left operand
  // does suit that loader.
  std::vector<ProductMethod> Methods(const ProductParams& problem, bool contiguous,
                                     int64_t workspace_bytes) const;

  struct Tile {
    int rows;
    int columns;
    int threads;
    int stages;  // Steps in shared memory at once.
    int blocks;  // That one multiprocessor should have registers for.
  };

 private:
  enum class Loading : uint8_t { kGathered, kContiguous, kMapped, kPersistent };
  struct Variant {
    Tile tile;
    Loading loading;
    const DeviceFunction* function;
  };

  const VendorFeatures& features() const { return properties_->architecture.features; }
  int64_t SumsBytes(const Tile& tile) const;
  MappedParams Mapped(const ProductParams& problem) const;
  bool SuitsPersistence(const ProductParams& problem, const Tile& tile) const;
  Loading BestLoading(const ProductParams& problem, bool contiguous) const;
  absl::Status Launch(const Variant& variant, int splits, const ProductParams& problem,
                      const LaunchPlace& place) const;
  double Estimate(const Tile& tile, int64_t tiles, int64_t steps, int splits) const;

  const GpuProperties* properties_ = nullptr;
  DType dtype_ = DType::kUndefined;
  const MatrixInstruction* instruction_ = nullptr;
  int depth_axes_ = kMinDepthAxes;
  bool finite_ = false;
  int sum_bytes_ = 4;
  std::vector<Variant> variants_;
};

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_PRODUCTS_TILING_H_
