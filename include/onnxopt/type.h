// Element types and the types that a model declares for its values.
#ifndef ONNXOPT_TYPE_H_
#define ONNXOPT_TYPE_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"

namespace onnxopt {

// The numbers are ONNX's TensorProto.DataType.
enum class DType : int32_t {
  kUndefined = 0,
  kFloat32 = 1,
  kUint8 = 2,
  kInt8 = 3,
  kUint16 = 4,
  kInt16 = 5,
  kInt32 = 6,
  kInt64 = 7,
  kString = 8,
  kBool = 9,
  kFloat16 = 10,
  kFloat64 = 11,
  kUint32 = 12,
  kUint64 = 13,
  kComplex64 = 14,
  kComplex128 = 15,
  kBFloat16 = 16,
  kFloat8E4M3FN = 17,
  kFloat8E4M3FNUZ = 18,
  kFloat8E5M2 = 19,
  kFloat8E5M2FNUZ = 20,
  kUint4 = 21,
  kInt4 = 22,
  kFloat4E2M1 = 23,
  kFloat8E8M0 = 24,
  kUint2 = 25,
  kInt2 = 26,
};

// The name in ONNX's text syntax: "float", "int64", "float16".
std::string_view DTypeName(DType dtype);
std::optional<DType> ParseDType(std::string_view name);
// Zero for strings and for undefined or unknown types.
int BitWidth(DType dtype);
bool IsFloat(DType dtype);
bool IsInteger(DType dtype);

using Dims = absl::InlinedVector<int64_t, 6>;

// Both are empty when a size is negative or the product overflows. Sub-byte types are packed, and
// strings count as zero bytes.
std::optional<int64_t> ElementCount(absl::Span<const int64_t> dims);
std::optional<int64_t> ByteSize(DType dtype, absl::Span<const int64_t> dims);
// "float[1,3,224,224]"
std::string FormatTensorType(DType dtype, absl::Span<const int64_t> dims);

enum class TypeKind : uint8_t {
  kUnknown,
  kTensor,
  kSparseTensor,
  kSequence,
  kMap,
  kOptional,
  kOpaque,
};

// One axis as a file states it. It is dynamic unless it has a size of zero or more.
struct Axis {
  std::optional<int64_t> size;
  std::optional<std::string> name;
  std::string denotation;

  bool is_static() const { return size.has_value() && *size >= 0; }
};

// A type as a file states it. Only those of the main graph's inputs are taken as facts.
struct Type {
  TypeKind kind = TypeKind::kUnknown;
  DType dtype = DType::kUndefined;         // A tensor's elements or a map's keys.
  std::optional<std::vector<Axis>> shape;  // Empty when the rank is unknown.
  std::shared_ptr<const Type> element;     // Of a sequence or an optional; a map's values.
  std::string denotation;
  std::string opaque_domain;
  std::string opaque_name;

  // A negative size makes a dynamic axis.
  static Type TensorOf(DType dtype, absl::Span<const int64_t> dims);
  // "float[batch,3,?]", "seq(int64[])"
  std::string ToString() const;
};

}  // namespace onnxopt

#endif  // ONNXOPT_TYPE_H_
