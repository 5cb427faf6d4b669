// Single elements: the narrow floating-point formats, packed types, and the one mapping from a
// DType to a C++ type.
#ifndef ONNXOPT_ELEMENTS_H_
#define ONNXOPT_ELEMENTS_H_

#include <bit>
#include <cstdint>
#include <string>
#include <type_traits>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "onnxopt/tensor.h"
#include "onnxopt/type.h"

namespace onnxopt {

// All conversions round to nearest, ties to even.
inline float HalfToFloat(uint16_t bits) {
  const uint32_t sign = static_cast<uint32_t>(bits & 0x8000U) << 16;
  const uint32_t shifted = static_cast<uint32_t>(bits & 0x7fffU) << 13;
  // Multiplying by 2^112 moves the exponent's bias, and normalises a subnormal.
  const uint32_t finite = std::bit_cast<uint32_t>(std::bit_cast<float>(shifted) * 0x1p112F);
  return std::bit_cast<float>(sign | (shifted >= 0x0f800000U ? shifted | 0x7f800000U : finite));
}

inline uint16_t FloatToHalf(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffffffU;
  uint32_t result = 0;
  if (magnitude >= 0x47800000U) {
    result = magnitude > 0x7f800000U ? 0x7e00U : 0x7c00U;
  } else if (magnitude < 0x38800000U) {
    // Floats near 0.5 are spaced as subnormal halves are, so the addition does the rounding.
    result = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3f000000U;
  } else {
    result = (magnitude - 0x38000000U + 0xfffU + ((magnitude >> 13) & 1U)) >> 13;
  }
  return static_cast<uint16_t>(((bits >> 16) & 0x8000U) | result);
}

inline float BFloat16ToFloat(uint16_t bits) {
  return std::bit_cast<float>(static_cast<uint32_t>(bits) << 16);
}

inline uint16_t FloatToBFloat16(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7fffffffU) > 0x7f800000U) return static_cast<uint16_t>((bits >> 16) | 0x40U);
  return static_cast<uint16_t>((bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16);
}

// Storage types: they convert to float, in which all arithmetic is done.
struct Half {
  Half() = default;
  explicit Half(float value) : bits(FloatToHalf(value)) {}
  operator float() const { return HalfToFloat(bits); }  // NOLINT(google-explicit-constructor)
  uint16_t bits;
};

struct BFloat16 {
  BFloat16() = default;
  explicit BFloat16(float value) : bits(FloatToBFloat16(value)) {}
  operator float() const { return BFloat16ToFloat(bits); }  // NOLINT(google-explicit-constructor)
  uint16_t bits;
};

// The 8-bit and 4-bit floating-point types, by the rules of ONNX's Cast.
enum class RoundMode : uint8_t { kUp, kDown, kNearest };  // For kFloat8E8M0 alone.
float DecodeSmallFloat(DType dtype, uint8_t bits);
uint8_t EncodeSmallFloat(DType dtype, double value, bool saturate = true,
                         RoundMode mode = RoundMode::kUp);

// The bits of element `index` of a type that is `width` bits wide: 2, 4 or 8. Two threads must not
// store into one byte.
inline uint8_t LoadPacked(const void* data, int width, int64_t index) {
  const int64_t bit = index * width;
  return (static_cast<const uint8_t*>(data)[bit / 8] >> (bit % 8)) & ((1U << width) - 1);
}
inline void StorePacked(void* data, int width, int64_t index, uint8_t bits) {
  const int64_t bit = index * width;
  const unsigned mask = ((1U << width) - 1) << (bit % 8);
  uint8_t& byte = static_cast<uint8_t*>(data)[bit / 8];
  byte = static_cast<uint8_t>((byte & ~mask) | ((bits << (bit % 8)) & mask));
}

// Arithmetic in these types would round at every step, where a kernel rounds once.
inline bool IsHalf(DType dtype) { return dtype == DType::kFloat16 || dtype == DType::kBFloat16; }
// A float, an integer or a boolean: what the functions below take.
bool IsNumeric(DType dtype);

// One element of any numeric type, at any alignment. A real number becomes an integer by
// truncation, clamped to 64 bits, with NaN as zero; an integer becomes a narrower one by wrapping.
int64_t LoadInt64(DType dtype, const void* data, int64_t index);
double LoadDouble(DType dtype, const void* data, int64_t index);
void StoreInt64(DType dtype, void* data, int64_t index, int64_t value);
void StoreDouble(DType dtype, void* data, int64_t index, double value);

// Fail unless the tensor is numeric and has its data in host memory.
absl::StatusOr<std::vector<int64_t>> ReadInt64s(const Tensor& tensor);
absl::StatusOr<std::vector<double>> ReadDoubles(const Tensor& tensor);

template <typename T>
inline constexpr DType kDTypeOf = DType::kUndefined;
#define ONNXOPT_DTYPE_OF(T, dtype) \
  template <>                      \
  inline constexpr DType kDTypeOf<T> = DType::dtype
ONNXOPT_DTYPE_OF(float, kFloat32);
ONNXOPT_DTYPE_OF(double, kFloat64);
ONNXOPT_DTYPE_OF(Half, kFloat16);
ONNXOPT_DTYPE_OF(BFloat16, kBFloat16);
ONNXOPT_DTYPE_OF(int8_t, kInt8);
ONNXOPT_DTYPE_OF(int16_t, kInt16);
ONNXOPT_DTYPE_OF(int32_t, kInt32);
ONNXOPT_DTYPE_OF(int64_t, kInt64);
ONNXOPT_DTYPE_OF(uint8_t, kUint8);
ONNXOPT_DTYPE_OF(uint16_t, kUint16);
ONNXOPT_DTYPE_OF(uint32_t, kUint32);
ONNXOPT_DTYPE_OF(uint64_t, kUint64);
ONNXOPT_DTYPE_OF(bool, kBool);
ONNXOPT_DTYPE_OF(std::string, kString);
#undef ONNXOPT_DTYPE_OF

// The type in which arithmetic on T is done.
template <typename T>
using Widened =
    std::conditional_t<std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>, float, T>;

template <typename... Ts>
struct Types {
  static constexpr bool Has(DType dtype) { return ((dtype == kDTypeOf<Ts>) || ...); }
};
template <typename... As, typename... Bs>
constexpr Types<As..., Bs...> operator+(Types<As...> /*a*/, Types<Bs...> /*b*/) {
  return {};
}
inline constexpr Types<float, double, Half, BFloat16> kFloatTypes;
inline constexpr Types<int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t>
    kIntegerTypes;
inline constexpr auto kNumberTypes = kFloatTypes + kIntegerTypes;

absl::Status UnsupportedDType(DType dtype);

// Calls `visit.operator()<T>()`, which returns a status or nothing, for the T among `Ts` that is
// `dtype`. Unimplemented when none is.
//
//   return Dispatch(kFloatTypes, x.dtype(), [&]<typename T>() { Run(x.data<T>()); });
template <typename... Ts, typename Visit>
absl::Status Dispatch(Types<Ts...> /*types*/, DType dtype, Visit&& visit) {
  absl::Status status;
  const auto call = [&]<typename T>() {
    if constexpr (std::is_void_v<decltype(visit.template operator()<T>())>) {
      visit.template operator()<T>();
    } else {
      status = visit.template operator()<T>();
    }
    return true;
  };
  const bool found = ((dtype == kDTypeOf<Ts> && call.template operator()<Ts>()) || ...);
  return found ? status : UnsupportedDType(dtype);
}

}  // namespace onnxopt

#endif  // ONNXOPT_ELEMENTS_H_
