#include "onnxopt/type.h"

#include <algorithm>
#include <iterator>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace onnxopt {
namespace {

enum class Family : uint8_t { kOther, kFloat, kInteger };

struct DTypeEntry {
  std::string_view name;
  int bits;
  Family family;
};

// By DType.
constexpr DTypeEntry kDTypes[] = {
    {"undefined", 0, Family::kOther},      {"float", 32, Family::kFloat},
    {"uint8", 8, Family::kInteger},        {"int8", 8, Family::kInteger},
    {"uint16", 16, Family::kInteger},      {"int16", 16, Family::kInteger},
    {"int32", 32, Family::kInteger},       {"int64", 64, Family::kInteger},
    {"string", 0, Family::kOther},         {"bool", 8, Family::kOther},
    {"float16", 16, Family::kFloat},       {"double", 64, Family::kFloat},
    {"uint32", 32, Family::kInteger},      {"uint64", 64, Family::kInteger},
    {"complex64", 64, Family::kOther},     {"complex128", 128, Family::kOther},
    {"bfloat16", 16, Family::kFloat},      {"float8e4m3fn", 8, Family::kFloat},
    {"float8e4m3fnuz", 8, Family::kFloat}, {"float8e5m2", 8, Family::kFloat},
    {"float8e5m2fnuz", 8, Family::kFloat}, {"uint4", 4, Family::kInteger},
    {"int4", 4, Family::kInteger},         {"float4e2m1", 4, Family::kFloat},
    {"float8e8m0", 8, Family::kFloat},     {"uint2", 2, Family::kInteger},
    {"int2", 2, Family::kInteger},
};

const DTypeEntry& EntryOf(DType dtype) {
  const auto index = static_cast<size_t>(dtype);
  return kDTypes[index < std::size(kDTypes) ? index : 0];
}

std::string FormatTensor(const Type& type) {
  if (!type.shape) return absl::StrCat(DTypeName(type.dtype), "[*]");
  const auto format_axis = [](std::string* out, const Axis& axis) {
    if (axis.is_static()) {
      absl::StrAppend(out, *axis.size);
    } else {
      absl::StrAppend(out, axis.name && !axis.name->empty() ? *axis.name : "?");
    }
  };
  return absl::StrCat(DTypeName(type.dtype), "[", absl::StrJoin(*type.shape, ",", format_axis),
                      "]");
}

}  // namespace

std::string_view DTypeName(DType dtype) { return EntryOf(dtype).name; }
int BitWidth(DType dtype) { return EntryOf(dtype).bits; }
bool IsFloat(DType dtype) { return EntryOf(dtype).family == Family::kFloat; }
bool IsInteger(DType dtype) { return EntryOf(dtype).family == Family::kInteger; }

std::optional<DType> ParseDType(std::string_view name) {
  for (size_t index = 1; index < std::size(kDTypes); ++index) {
    if (kDTypes[index].name == name) return static_cast<DType>(index);
  }
  return std::nullopt;
}

std::optional<int64_t> ElementCount(absl::Span<const int64_t> dims) {
  int64_t count = 1;
  bool overflow = false;
  bool empty = false;
  for (const int64_t size : dims) {
    if (size < 0) return std::nullopt;
    empty |= size == 0;
    overflow |= __builtin_mul_overflow(count, size, &count);
  }
  if (empty) return 0;
  return overflow ? std::nullopt : std::optional(count);
}

std::optional<int64_t> ByteSize(DType dtype, absl::Span<const int64_t> dims) {
  const std::optional<int64_t> count = ElementCount(dims);
  int64_t bits = 0;
  if (!count || __builtin_mul_overflow(*count, BitWidth(dtype), &bits)) return std::nullopt;
  return bits / 8 + (bits % 8 != 0 ? 1 : 0);
}

std::string FormatTensorType(DType dtype, absl::Span<const int64_t> dims) {
  return absl::StrCat(DTypeName(dtype), "[", absl::StrJoin(dims, ","), "]");
}

Type Type::TensorOf(DType dtype, absl::Span<const int64_t> dims) {
  Type type{.kind = TypeKind::kTensor, .dtype = dtype, .shape = std::vector<Axis>(dims.size())};
  for (size_t axis = 0; axis < dims.size(); ++axis) {
    if (dims[axis] >= 0) (*type.shape)[axis].size = dims[axis];
  }
  return type;
}

std::string Type::ToString() const {
  const std::string inner = element != nullptr ? element->ToString() : "?";
  switch (kind) {
    case TypeKind::kTensor:
      return FormatTensor(*this);
    case TypeKind::kSparseTensor:
      return absl::StrCat("sparse_tensor(", FormatTensor(*this), ")");
    case TypeKind::kSequence:
      return absl::StrCat("seq(", inner, ")");
    case TypeKind::kMap:
      return absl::StrCat("map(", DTypeName(dtype), ",", inner, ")");
    case TypeKind::kOptional:
      return absl::StrCat("optional(", inner, ")");
    case TypeKind::kOpaque:
      return absl::StrCat("opaque(", opaque_domain, ",", opaque_name, ")");
    case TypeKind::kUnknown:
      break;
  }
  return "?";
}

}  // namespace onnxopt
