// Tensors: a model's weights, and the data that goes into and out of a run.
#ifndef ONNXOPT_TENSOR_H_
#define ONNXOPT_TENSOR_H_

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "onnxopt/type.h"

namespace onnxopt {

enum class Space : uint8_t {
  kHost,
  kPinned,  // Host memory that a GPU copies to and from without the host's help.
  kGpu,
};

// What a file said of a tensor beyond its type and bytes. Only import and export look inside.
struct TensorOrigin;

// A dense row-major tensor. Copies are shallow: they share the bytes.
//
// The elements of a string tensor are std::string objects. Types under eight bits are packed as in
// ONNX, low bits first. A weight may be a read-only view of a mapped file, at any alignment, and
// has no data at all when its file is absent.
class Tensor {
 public:
  Tensor() = default;
  // A view of `data`, which `owner` keeps alive; without an owner, the caller does.
  Tensor(DType dtype, absl::Span<const int64_t> dims, void* data, Space space = Space::kHost,
         std::shared_ptr<const void> owner = nullptr);

  // Uninitialised host memory, aligned to 64 bytes.
  static absl::StatusOr<Tensor> Allocate(DType dtype, absl::Span<const int64_t> dims);
  // A copy of `values`, whose count and width must match `dims` and `dtype`.
  template <typename T>
  static Tensor Of(DType dtype, absl::Span<const int64_t> dims, std::vector<T> values) {
    auto owner = std::make_shared<std::vector<T>>(std::move(values));
    return Tensor(dtype, dims, owner->data(), Space::kHost, owner);
  }

  DType dtype() const { return dtype_; }
  const Dims& dims() const { return dims_; }
  int rank() const { return static_cast<int>(dims_.size()); }
  int64_t size() const { return size_; }
  int64_t byte_size() const;
  Space space() const { return space_; }

  bool has_data() const { return data_ != nullptr || size_ == 0; }
  template <typename T = void>
  const T* data() const {
    return static_cast<const T*>(data_);
  }
  template <typename T = void>
  T* mutable_data() {
    return static_cast<T*>(data_);
  }
  const std::shared_ptr<const void>& owner() const { return owner_; }

  // The same bytes under other dimensions.
  Tensor Reshaped(absl::Span<const int64_t> dims) const;
  // A deep copy of a host tensor.
  absl::StatusOr<Tensor> Clone() const;

  const std::shared_ptr<const TensorOrigin>& origin() const { return origin_; }
  void set_origin(std::shared_ptr<const TensorOrigin> origin) { origin_ = std::move(origin); }

 private:
  DType dtype_ = DType::kUndefined;
  Space space_ = Space::kHost;
  Dims dims_;
  int64_t size_ = 0;
  void* data_ = nullptr;
  std::shared_ptr<const void> owner_;
  std::shared_ptr<const TensorOrigin> origin_;
};

// Whether the two have a byte in common.
bool Overlap(const Tensor& a, const Tensor& b);

// ONNX's coordinate format: `indices` is [count] linear or [count, rank].
struct SparseTensor {
  Tensor values;
  Tensor indices;
  Dims dims;

  absl::StatusOr<Tensor> ToDense() const;
};

// Anything that a value can hold in a run. All but tensors live on the host.
struct Datum {
  TypeKind kind = TypeKind::kUnknown;
  Tensor tensor;             // The tensor, or a map's keys.
  std::vector<Datum> items;  // A sequence's items, an optional's one or none, a map's values.

  Datum() = default;
  Datum(Tensor value)  // NOLINT(google-explicit-constructor): a tensor is a datum.
      : kind(TypeKind::kTensor), tensor(std::move(value)) {}
  Datum(TypeKind container, std::vector<Datum> contents)
      : kind(container), items(std::move(contents)) {}

  bool is_tensor() const { return kind == TypeKind::kTensor; }
};

}  // namespace onnxopt

#endif  // ONNXOPT_TENSOR_H_
