// Changes of element type.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <string>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "ir/support/text.h"
#include "runtime/cpu/convert.h"
#include "runtime/cpu/registry.h"
#include "runtime/cpu/tables.h"

namespace onnxopt::cpu {
namespace {

// Eight digits, as in ONNX Runtime.
template <typename T>
std::string Format(T value) {
  if constexpr (std::is_floating_point_v<T>) {
    if (std::isnan(value)) return "NaN";
    if (std::isinf(value)) return value < 0 ? "-INF" : "INF";
    return absl::StrFormat("%.8g", value);
  } else {
    return absl::StrCat(value);
  }
}

absl::Status Parse(const Tensor& from, Tensor& to) {
  if (BitWidth(to.dtype()) < 8) std::memset(to.mutable_data(), 0, to.byte_size());
  for (int64_t i = 0; i < from.size(); ++i) {
    const std::string& text = from.data<std::string>()[i];
    int64_t integer = 0;
    uint64_t natural = 0;
    double real = 0;
    if (!IsFloat(to.dtype()) && absl::SimpleAtoi(text, &integer)) {
      StoreInt64(to.dtype(), to.mutable_data(), i, integer);
    } else if (!IsFloat(to.dtype()) && absl::SimpleAtoi(text, &natural)) {
      StoreInt64(to.dtype(), to.mutable_data(), i, static_cast<int64_t>(natural));
    } else if (absl::SimpleAtod(text, &real)) {
      StoreDouble(to.dtype(), to.mutable_data(), i, real);
    } else {
      return Invalid("'", Printable(text), "' is not a number");
    }
  }
  return absl::OkStatus();
}

// Convert() knows only the default saturation and rounding.
void EncodeFloat8(Call& call, Tensor& to) {
  const bool saturate = call.node().GetInt("saturate", 1) != 0;
  const std::string_view name = call.node().GetString("round_mode", "up");
  const RoundMode mode = name == "up"     ? RoundMode::kUp
                         : name == "down" ? RoundMode::kDown
                                          : RoundMode::kNearest;
  const double* values = call.Read<double>(0);
  for (int64_t i = 0; i < to.size(); ++i) {
    to.mutable_data<uint8_t>()[i] = EncodeSmallFloat(to.dtype(), values[i], saturate, mode);
  }
}

absl::Status RunCast(Call& call) {
  const Tensor& from = call.input(0);
  Tensor& to = call.output();
  if (to.dtype() == DType::kString) {
    auto* texts = to.mutable_data<std::string>();
    if (from.dtype() == DType::kString) {
      std::copy_n(from.data<std::string>(), to.size(), texts);
      return absl::OkStatus();
    }
    WithNumber(from.dtype(), [&]<typename T>(T) {
      const T* values = call.Read<T>(0);
      for (int64_t i = 0; i < to.size(); ++i) texts[i] = Format(values[i]);
    });
    return absl::OkStatus();
  }
  if (!IsNumeric(to.dtype())) return Unsupported("it cannot cast to ", DTypeName(to.dtype()));
  if (from.dtype() == DType::kString) return Parse(from, to);
  if (IsFloat(to.dtype()) && BitWidth(to.dtype()) == 8 && from.dtype() != to.dtype()) {
    EncodeFloat8(call, to);
  } else if (IsFloat(from.dtype()) && IsInteger(to.dtype()) && BitWidth(to.dtype()) < 8) {
    // ONNX Runtime rounds to these types, though it truncates to all others.
    const double* values = call.Read<double>(0);
    std::transform(values, values + to.size(), call.Write<double>(),
                   [](double value) { return std::round(value); });
  } else {
    Convert(from, to);
  }
  return absl::OkStatus();
}

Prepared PrepareCast(const Node& node, const Shapes& /*shapes*/) {
  RETURN_IF_ERROR(CheckChoice(node, "round_mode", {"up", "down", "nearest"}));
  const auto to = static_cast<DType>(node.GetInt("to", 1));
  if (IsNumeric(to) || to == DType::kString) return nullptr;
  return Unsupported("the CPU kernel of Cast cannot cast to ", DTypeName(to));
}

absl::Status RunBitCast(Call& call) {
  const Tensor& from = call.input(0);
  Tensor& to = call.output();
  if (BitWidth(from.dtype()) != BitWidth(to.dtype())) {
    return Invalid(DTypeName(from.dtype()), " and ", DTypeName(to.dtype()), " differ in width");
  }
  std::memmove(to.mutable_data(), from.data(), to.byte_size());
  return absl::OkStatus();
}

absl::Status CastMapValue(const Tensor& value, Tensor& to, int64_t position) {
  const bool from_text = value.dtype() == DType::kString;
  if (from_text == (to.dtype() == DType::kString)) return CopyElement(value, 0, to, position);
  if (from_text) {
    Tensor number(to.dtype(), {}, to.mutable_data<std::byte>() + position * Width(to));
    return Parse(value, number);
  }
  to.mutable_data<std::string>()[position] =
      absl::StrFormat("%f", LoadDouble(value.dtype(), value.data(), 0));
  return absl::OkStatus();
}

// The values in the order of their keys, or in the sparse form at the positions that those name.
absl::Status RunCastMap(Call& call) {
  const Datum& map = call.context().datum(0);
  RETURN_IF_ERROR(CheckMap(map));
  if (!map.items.empty() && map.tensor.dtype() != DType::kInt64) {
    return Invalid("the keys of its map must be int64");
  }
  std::map<int64_t, const Tensor*> values;
  for (size_t i = 0; i < map.items.size(); ++i) {
    values[map.tensor.data<int64_t>()[i]] = &map.items[i].tensor;
  }
  const Node& node = call.node();
  const bool sparse = node.GetString("map_form", "DENSE") == "SPARSE";
  const std::string_view name = node.GetString("cast_to", "TO_FLOAT");
  const DType dtype = name == "TO_STRING"  ? DType::kString
                      : name == "TO_INT64" ? DType::kInt64
                                           : DType::kFloat32;
  const int64_t size = sparse ? node.GetInt("max_map", 1) : std::ssize(values);
  ASSIGN_OR_RETURN(Tensor result, Tensor::Allocate(dtype, {1, size}));
  if (dtype == DType::kString) {
    std::fill_n(result.mutable_data<std::string>(), size, "0.f");  // ONNX Runtime's zero.
  } else {
    std::fill_n(result.mutable_data<char>(), result.byte_size(), 0);
  }
  int64_t next = 0;
  for (const auto& [key, value] : values) {
    const int64_t position = sparse ? key : next++;
    if (position < 0) return Invalid("key ", key, " is negative");
    if (position < size) RETURN_IF_ERROR(CastMapValue(*value, result, position));
  }
  return call.context().SetOutput(0, std::move(result));
}

Prepared PrepareCastMap(const Node& node, const Shapes& /*shapes*/) {
  RETURN_IF_ERROR(CheckChoice(node, "cast_to", {"TO_FLOAT", "TO_STRING", "TO_INT64"}));
  RETURN_IF_ERROR(CheckChoice(node, "map_form", {"DENSE", "SPARSE"}));
  return nullptr;
}

constexpr Operator kCastOperators[] = {
    {"BitCast", RunBitCast, kTensors & ~kStrings},
    {"Cast", RunCast, kTensors & ~kComplex, 1, PrepareCast},
    {"CastLike", RunCast, kTensors & ~kComplex, 2, PrepareCast},
    {"ai.onnx.ml::CastMap", RunCastMap, kContainers | kOwnOutputs, 1, PrepareCastMap},
};

}  // namespace

Operators CastOperators() { return kCastOperators; }

}  // namespace onnxopt::cpu
