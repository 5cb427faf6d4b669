#include "ir/core/npy.h"

#include <cstring>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "ir/support/text.h"
#include "ir/support/utf8.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr std::pair<std::string_view, DType> kCodes[] = {
    {"b1", DType::kBool},      {"i1", DType::kInt8},       {"i2", DType::kInt16},
    {"i4", DType::kInt32},     {"i8", DType::kInt64},      {"u1", DType::kUint8},
    {"u2", DType::kUint16},    {"u4", DType::kUint32},     {"u8", DType::kUint64},
    {"f2", DType::kFloat16},   {"f4", DType::kFloat32},    {"f8", DType::kFloat64},
    {"c8", DType::kComplex64}, {"c16", DType::kComplex128}};

struct Header {
  DType dtype = DType::kUndefined;
  int64_t width = 0;  // Bytes an element.
  int64_t unit = 0;   // Bytes of which the order matters: a number, half a complex, a character.
  bool big_endian = false;
  bool fortran_order = false;
  Dims dims;
};

// What follows "'key':" in the header's Python dictionary.
std::string_view After(std::string_view dictionary, std::string_view key) {
  const size_t colon = dictionary.find(':', dictionary.find(key));
  if (colon == std::string_view::npos) return "";
  return absl::StripLeadingAsciiWhitespace(dictionary.substr(colon + 1));
}

absl::Status ParseElementType(std::string_view text, Header& header) {
  if (text.size() < 4 || (text[0] != '\'' && text[0] != '"')) {
    return Invalid("its header names no plain element type");
  }
  const std::string_view descriptor = text.substr(1, text.find(text[0], 1) - 1);
  const std::string_view code = descriptor.substr(std::min<size_t>(1, descriptor.size()));
  header.big_endian = descriptor.starts_with('>');
  for (const auto& [name, dtype] : kCodes) {
    if (name != code) continue;
    header.dtype = dtype;
    header.width = BitWidth(dtype) / 8;
    header.unit = code[0] == 'c' ? header.width / 2 : header.width;
    return absl::OkStatus();
  }
  int32_t length = 0;
  if ((code.starts_with('U') || code.starts_with('S')) &&
      absl::SimpleAtoi(code.substr(1), &length) && length > 0) {
    header.dtype = DType::kString;
    header.unit = code[0] == 'U' ? 4 : 1;
    header.width = header.unit * length;
    return absl::OkStatus();
  }
  return Invalid("its element type '", Printable(descriptor.substr(0, 40)),
                 "' is not one of ONNX's; convert the array with astype");
}

absl::StatusOr<Header> ParseHeader(std::string_view dictionary) {
  Header header;
  RETURN_IF_ERROR(ParseElementType(After(dictionary, "descr"), header));
  header.fortran_order = After(dictionary, "fortran_order").starts_with("True");
  const std::string_view shape = After(dictionary, "shape");
  const size_t end = shape.find(')');
  if (!shape.starts_with('(') || end == std::string_view::npos) {
    return Invalid("its header has no shape");
  }
  for (const std::string_view size :
       absl::StrSplit(shape.substr(1, end - 1), absl::ByAnyChar(", L"), absl::SkipEmpty())) {
    if (!absl::SimpleAtoi(size, &header.dims.emplace_back()) || header.dims.size() > 64) {
      return Invalid("its header's shape is damaged");
    }
  }
  return header;
}

// From fixed-width bytes or UTF-32, padded with zeros.
absl::StatusOr<std::string> DecodeString(std::string_view element, int64_t unit) {
  std::string text(unit == 1 ? element : "");
  for (size_t at = 0; unit > 1 && at < element.size(); at += unit) {
    uint32_t code = 0;
    std::memcpy(&code, element.data() + at, sizeof(code));
    if (!AppendUtf8(code, text)) {
      return Invalid("a string holds 0x", absl::Hex(code), ", which is no Unicode character");
    }
  }
  text.erase(text.find_last_not_of('\0') + 1);
  return text;
}

// Where the element at `index` in row-major order stands in column-major order.
int64_t ColumnMajor(int64_t index, const Dims& dims) {
  int64_t position = 0;
  for (auto size = dims.rbegin(); size != dims.rend(); ++size) {
    position = position * *size + index % *size;
    index /= *size;
  }
  return position;
}

}  // namespace

absl::StatusOr<Tensor> DecodeNpy(std::string_view bytes) {
  if (!bytes.starts_with(kMagic)) return Invalid("it is not a .npy file; write it with numpy.save");
  if (bytes.size() < 12) return Invalid("it is cut off in its header");
  const size_t length_bytes = bytes[kMagic.size()] == 1 ? 2 : 4;
  size_t length = 0;
  std::memcpy(&length, bytes.data() + 8, length_bytes);
  bytes.remove_prefix(8 + length_bytes);
  if (length > bytes.size()) return Invalid("it is cut off in its header");
  ASSIGN_OR_RETURN(const Header header, ParseHeader(bytes.substr(0, length)));
  bytes.remove_prefix(length);

  const std::optional<int64_t> count = ElementCount(header.dims);
  if (!count || std::ssize(bytes) % header.width != 0 ||
      std::ssize(bytes) / header.width != *count) {
    return Invalid("its ", bytes.size(), " bytes do not match its shape ",
                   FormatTensorType(header.dtype, header.dims), ": it is cut off or damaged");
  }
  ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(header.dtype, header.dims));
  if (!header.big_endian && !header.fortran_order && header.dtype != DType::kString) {
    bytes.copy(tensor.mutable_data<char>(), bytes.size());
    return tensor;
  }
  for (int64_t i = 0; i < *count; ++i) {
    const int64_t from = header.fortran_order ? ColumnMajor(i, header.dims) : i;
    std::string element(bytes.substr(from * header.width, header.width));
    for (auto unit = element.begin(); header.big_endian && unit != element.end();
         unit += header.unit) {
      std::reverse(unit, unit + header.unit);
    }
    if (header.dtype == DType::kString) {
      ASSIGN_OR_RETURN(tensor.mutable_data<std::string>()[i], DecodeString(element, header.unit));
    } else {
      element.copy(tensor.mutable_data<char>() + i * header.width, header.width);
    }
  }
  return tensor;
}

absl::StatusOr<std::string> EncodeNpy(const Tensor& tensor) {
  std::string code;
  std::string elements;
  for (const auto& [name, dtype] : kCodes) {
    if (dtype == tensor.dtype()) code = absl::StrCat(BitWidth(dtype) == 8 ? "|" : "<", name);
  }
  if (tensor.dtype() == DType::kString) {
    const auto strings = absl::MakeConstSpan(tensor.data<std::string>(), tensor.size());
    size_t width = 1;
    for (const std::string& text : strings) {
      if (text.ends_with('\0')) {
        return Unsupported("NumPy drops the zero bytes at the end of a string; write a .pb file");
      }
      width = std::max(width, text.size());
    }
    for (const std::string& text : strings) elements.append(text).append(width - text.size(), '\0');
    code = absl::StrCat("|S", width);
  } else if (code.empty()) {
    return Unsupported("NumPy has no type ", DTypeName(tensor.dtype()), "; write a .pb file");
  } else if (tensor.size() > 0) {
    elements.assign(tensor.data<char>(), tensor.byte_size());
  }
  std::string header =
      absl::StrCat("{'descr': '", code, "', 'fortran_order': False, 'shape': (",
                   absl::StrJoin(tensor.dims(), ", "), tensor.rank() == 1 ? "," : "", "), }");
  header.append(63 - (header.size() + 10) % 64, ' ') += '\n';  // The elements start aligned.
  const char version_and_length[] = {1, 0, static_cast<char>(header.size()),
                                     static_cast<char>(header.size() >> 8)};
  return absl::StrCat(kMagic, std::string_view(version_and_length, 4), header, elements);
}

}  // namespace onnxopt
