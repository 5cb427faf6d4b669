// Changes of element type.
#include <array>
#include <charconv>
#include <cmath>
#include <cstring>
#include <string>

#include "absl/strings/numbers.h"
#include "ir/text.h"
#include "runtime/cpu/convert.h"
#include "runtime/cpu/registry.h"

namespace onnxopt::cpu {
namespace {

// The shortest text that reads back as `value`.
template <typename T>
std::string Format(T value) {
  if constexpr (std::is_floating_point_v<T>) {
    if (std::isnan(value)) return "NaN";
    if (std::isinf(value)) return value < 0 ? "-INF" : "INF";
  }
  std::array<char, 32> text;
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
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

constexpr Operator kCastOperators[] = {
    {"BitCast", RunBitCast, kTensors & ~kStrings},
    {"Cast", RunCast, kTensors & ~kComplex, 1, PrepareCast},
    {"CastLike", RunCast, kTensors & ~kComplex, 2, PrepareCast},
};

}  // namespace

Operators CastOperators() { return kCastOperators; }

}  // namespace onnxopt::cpu
