#include "onnxopt/tensor.h"

#include <cstdlib>
#include <cstring>
#include <new>

#include "ir/support/text.h"
#include "onnxopt/elements.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

constexpr size_t kHostAlignment = 64;

void CopyElement(const Tensor& from, int64_t from_index, Tensor& to, int64_t to_index) {
  const int bits = BitWidth(from.dtype());
  if (from.dtype() == DType::kString) {
    to.mutable_data<std::string>()[to_index] = from.data<std::string>()[from_index];
  } else if (bits >= 8) {
    std::memcpy(to.mutable_data<char>() + to_index * (bits / 8),
                from.data<char>() + from_index * (bits / 8), bits / 8);
  } else {
    const int per_byte = 8 / bits;
    const int element =
        (from.data<uint8_t>()[from_index / per_byte] >> (from_index % per_byte * bits)) &
        ((1 << bits) - 1);
    to.mutable_data<uint8_t>()[to_index / per_byte] |= element << (to_index % per_byte * bits);
  }
}

}  // namespace

Tensor::Tensor(DType dtype, absl::Span<const int64_t> dims, void* data, Space space,
               std::shared_ptr<const void> owner)
    : dtype_(dtype),
      space_(space),
      dims_(dims.begin(), dims.end()),
      size_(ElementCount(dims).value_or(0)),
      data_(data),
      owner_(std::move(owner)) {}

int64_t Tensor::byte_size() const { return (size_ * BitWidth(dtype_) + 7) / 8; }

absl::StatusOr<Tensor> Tensor::Allocate(DType dtype, absl::Span<const int64_t> dims) {
  // Strings are sized as the widest type here, which rules out counts that overflow.
  const std::optional<int64_t> bytes =
      ByteSize(dtype == DType::kString ? DType::kComplex128 : dtype, dims);
  if (!bytes) return Invalid(FormatTensorType(dtype, dims), " has a negative or overflowing size");
  std::shared_ptr<void> owner;
  void* data = nullptr;
  if (dtype == DType::kString) {
    data = new (std::nothrow) std::string[*ElementCount(dims)];
    owner.reset(static_cast<std::string*>(data), std::default_delete<std::string[]>());
  } else {
    // Plain malloc reuses freed blocks far better than its aligned form does.
    size_t room = *bytes + kHostAlignment;
    data = std::malloc(room);
    owner.reset(data, std::free);
    if (data != nullptr) std::align(kHostAlignment, *bytes, data, room);
  }
  if (data == nullptr) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "out of host memory for ", FormatTensorType(dtype, dims), " (", FormatBytes(*bytes), ")"));
  }
  return Tensor(dtype, dims, data, Space::kHost, std::move(owner));
}

Tensor Tensor::Reshaped(absl::Span<const int64_t> dims) const {
  return Tensor(dtype_, dims, data_, space_, owner_);
}

absl::StatusOr<Tensor> Tensor::Clone() const {
  if (space_ == Space::kGpu || !has_data()) return Invalid("the tensor has no data on the host");
  ASSIGN_OR_RETURN(Tensor copy, Allocate(dtype_, dims_));
  if (dtype_ == DType::kString) {
    std::copy_n(data<std::string>(), size_, copy.mutable_data<std::string>());
  } else if (size_ > 0) {
    std::memcpy(copy.data_, data_, byte_size());
  }
  return copy;
}

absl::StatusOr<Tensor> SparseTensor::ToDense() const {
  const int64_t count = values.size();
  const int64_t width = indices.rank() == 2 ? static_cast<int64_t>(dims.size()) : 1;
  if (!values.has_data() || !indices.has_data()) return Invalid("a sparse tensor has no data");
  if (count > 0 && (!IsInteger(indices.dtype()) || indices.size() != count * width)) {
    return Invalid("a sparse tensor has ", count, " values, but its indices are ",
                   FormatTensorType(indices.dtype(), indices.dims()));
  }
  ASSIGN_OR_RETURN(Tensor dense, Tensor::Allocate(values.dtype(), dims));
  std::memset(dense.mutable_data(), 0, dense.byte_size());
  if (count == 0) return dense;
  ASSIGN_OR_RETURN(const Tensor positions, indices.Clone());  // A file's may be unaligned.
  for (int64_t entry = 0; entry < count; ++entry) {
    int64_t position = 0;
    for (int64_t axis = 0; axis < width; ++axis) {
      const int64_t index = LoadInt64(indices.dtype(), positions.data(), entry * width + axis);
      const int64_t limit = indices.rank() == 2 ? dims[axis] : dense.size();
      if (index < 0 || index >= limit) {
        return Invalid("index ", index, " is outside the sparse tensor ",
                       FormatTensorType(values.dtype(), dims));
      }
      position = position * limit + index;
    }
    CopyElement(values, entry, dense, position);
  }
  return dense;
}

bool Overlap(const Tensor& a, const Tensor& b) {
  const auto start = [](const Tensor& t) { return reinterpret_cast<uintptr_t>(t.data()); };
  return std::max(start(a), start(b)) <
         std::min(start(a) + a.byte_size(), start(b) + b.byte_size());
}

}  // namespace onnxopt
