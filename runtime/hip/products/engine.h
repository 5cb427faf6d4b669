// Runs one node's products by the quickest method for their sizes.
#ifndef ONNXOPT_RUNTIME_HIP_PRODUCTS_ENGINE_H_
#define ONNXOPT_RUNTIME_HIP_PRODUCTS_ENGINE_H_

#include <string>
#include <vector>

#include "runtime/hip/products/tiling.h"

namespace onnxopt::hip {

// `size`, if the kernels' 32-bit coordinates can hold it with a tile to spare.
absl::StatusOr<int> Coordinate(int64_t size);

// Whether one launch takes a batch of results of these sizes. A larger product is cut into parts.
bool FitsOneLaunch(int64_t batch, int64_t rows, int64_t columns);

// Sets the problem's depth from the sizes of its axes.
absl::Status SetDepth(ProductParams& problem, absl::Span<const int64_t> taps, int chunk_width);

// For a kernel that runs `count` problems: a state for each, kept in the context's.
absl::Span<std::unique_ptr<KernelState>> StatesOfParts(KernelContext& context, size_t count);

class ProductEngine {
 public:
  static absl::StatusOr<ProductEngine> Create(Gpu& gpu, const ProductForm& form);

  const ProductForm& form() const { return form_; }

  // Keeps its choice in `state`. The first run of new sizes may time the methods,
  // which waits for the stream.
  absl::Status Run(ProductParams problem, std::unique_ptr<KernelState>& state,
                   KernelContext& context) const;
  // For one of several problems of an execution, whose sizes may differ. It times nothing.
  absl::Status RunPart(ProductParams problem, KernelContext& context) const;

 private:
  // What the methods demand of a problem beyond its sizes.
  struct Alignment {
    bool contiguous = false;
    bool libraries = false;
    bool operator==(const Alignment&) const = default;
  };
  struct Choice;

  void DescribeStores(ProductParams& problem) const;
  Alignment AlignmentOf(const ProductParams& problem) const;
  std::string KeyOf(const ProductParams& problem, Alignment alignment) const;
  std::vector<ProductMethod> VendorMethods(const ProductParams& problem,
                                           int64_t workspace_bytes) const;
  std::string Search(const ProductParams& problem, Alignment alignment,
                     const std::vector<ProductMethod>& own, const LaunchPlace& place) const;
  absl::StatusOr<ProductMethod> Choose(const ProductParams& problem, Alignment alignment,
                                       const LaunchPlace& place) const;

  Gpu* gpu_ = nullptr;
  ProductForm form_;
  Tilings tilings_;
  const DeviceFunction* finish_ = nullptr;  // Null unless libraries may be used.
};

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_PRODUCTS_ENGINE_H_
