#include "onnxopt/elements.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "onnxopt/status.h"

namespace onnxopt {
namespace {

constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

struct SmallFormat {
  int mantissa_bits;
  int bias;
  unsigned sign;
  unsigned largest;    // The bits of the largest finite magnitude.
  unsigned nan;        // What NaN becomes.
  unsigned too_large;  // What a larger magnitude becomes without saturation.
  bool signed_zero;
};

SmallFormat FormatOf(DType dtype) {
  switch (dtype) {
    case DType::kFloat8E4M3FN:
      return {3, 7, 0x80, 0x7e, 0x7f, 0x7f, true};
    case DType::kFloat8E4M3FNUZ:
      return {3, 8, 0x80, 0x7f, 0x80, 0x80, false};
    case DType::kFloat8E5M2:
      return {2, 15, 0x80, 0x7b, 0x7e, 0x7c, true};
    case DType::kFloat8E5M2FNUZ:
      return {2, 16, 0x80, 0x7f, 0x80, 0x80, false};
    default:
      return {1, 1, 0x8, 0x7, 0x8, 0x7, true};
  }
}

uint8_t EncodeE8M0(double value, bool saturate, RoundMode mode) {
  if (std::isnan(value)) return 0xff;
  if (std::isinf(value)) return saturate ? 0xfe : 0xff;
  if (value == 0) return saturate ? 0 : 0xff;
  int exponent = 0;
  const double fraction = std::frexp(std::fabs(value), &exponent);  // In [0.5, 1).
  const bool up =
      mode == RoundMode::kUp ? fraction > 0.5 : mode != RoundMode::kDown && fraction >= 0.75;
  const int biased = exponent + 126 + (up ? 1 : 0);
  if (!saturate && (biased < 0 || biased > 0xfe)) return 0xff;
  return static_cast<uint8_t>(std::clamp(biased, 0, 0xfe));
}

template <typename T>
T Load(const void* data, int64_t index) {
  T value;
  std::memcpy(&value, static_cast<const char*>(data) + index * sizeof(T), sizeof(T));
  return value;
}

template <typename T>
void Store(void* data, int64_t index, T value) {
  std::memcpy(static_cast<char*>(data) + index * sizeof(T), &value, sizeof(T));
}

int64_t Truncate(double value) {
  if (std::isnan(value)) return 0;
  if (value >= 0x1p63) return std::numeric_limits<int64_t>::max();
  return static_cast<int64_t>(std::max(value, -0x1p63));
}

template <typename T, typename Loader>
absl::StatusOr<std::vector<T>> ReadAll(const Tensor& tensor, Loader load) {
  if (!IsNumeric(tensor.dtype()))
    return Invalid("expected numbers, not ", DTypeName(tensor.dtype()));
  if (!tensor.has_data() || tensor.space() == Space::kGpu) {
    return Invalid("the elements of ", FormatTensorType(tensor.dtype(), tensor.dims()),
                   " are not in host memory");
  }
  std::vector<T> values(tensor.size());
  for (int64_t i = 0; i < tensor.size(); ++i) values[i] = load(tensor.dtype(), tensor.data(), i);
  return values;
}

}  // namespace

float DecodeSmallFloat(DType dtype, uint8_t bits) {
  if (dtype == DType::kFloat8E8M0) return bits == 0xff ? kNaN : std::ldexp(1.0F, bits - 127);
  const SmallFormat format = FormatOf(dtype);
  if (!format.signed_zero && bits == format.sign) return kNaN;
  const unsigned magnitude = bits & (format.sign - 1);
  const int exponent = static_cast<int>(magnitude >> format.mantissa_bits);
  const unsigned one = 1U << format.mantissa_bits;
  float value = std::ldexp(static_cast<float>((magnitude & (one - 1)) | (exponent > 0 ? one : 0)),
                           std::max(exponent, 1) - format.bias - format.mantissa_bits);
  if (magnitude > format.largest) {
    value = magnitude == 0x7c ? std::numeric_limits<float>::infinity() : kNaN;
  }
  return (bits & format.sign) != 0 ? -value : value;
}

uint8_t EncodeSmallFloat(DType dtype, double value, bool saturate, RoundMode mode) {
  if (dtype == DType::kFloat8E8M0) return EncodeE8M0(value, saturate, mode);
  const SmallFormat format = FormatOf(dtype);
  const unsigned sign = std::signbit(value) ? format.sign : 0;
  if (std::isnan(value)) return static_cast<uint8_t>(format.nan | sign);
  // Counted in units of the last place, a carry out of the mantissa raises the exponent by itself.
  const double magnitude = std::min(std::fabs(value), 0x1p30);
  const int exponent = std::max(magnitude == 0 ? -64 : std::ilogb(magnitude), 1 - format.bias);
  const double units = std::nearbyint(std::ldexp(magnitude, format.mantissa_bits - exponent));
  unsigned bits = static_cast<unsigned>((exponent + format.bias - 1) << format.mantissa_bits) +
                  static_cast<unsigned>(units);
  if (bits > format.largest) bits = saturate ? format.largest : format.too_large;
  return static_cast<uint8_t>(bits == 0 && !format.signed_zero ? 0 : bits | sign);
}

bool IsNumeric(DType dtype) {
  return BitWidth(dtype) > 0 && dtype != DType::kComplex64 && dtype != DType::kComplex128;
}

int64_t LoadInt64(DType dtype, const void* data, int64_t index) {
  switch (dtype) {
    case DType::kInt64:
    case DType::kUint64:
      return Load<int64_t>(data, index);
    case DType::kInt32:
      return Load<int32_t>(data, index);
    case DType::kUint32:
      return Load<uint32_t>(data, index);
    case DType::kInt16:
      return Load<int16_t>(data, index);
    case DType::kUint16:
      return Load<uint16_t>(data, index);
    case DType::kInt8:
      return Load<int8_t>(data, index);
    case DType::kUint8:
      return Load<uint8_t>(data, index);
    case DType::kBool:
      return Load<uint8_t>(data, index) != 0 ? 1 : 0;
    case DType::kUint4:
      return LoadPacked(data, 4, index);
    case DType::kInt4:
      return (LoadPacked(data, 4, index) ^ 8) - 8;
    case DType::kUint2:
      return LoadPacked(data, 2, index);
    case DType::kInt2:
      return (LoadPacked(data, 2, index) ^ 2) - 2;
    default:
      return IsFloat(dtype) ? Truncate(LoadDouble(dtype, data, index)) : 0;
  }
}

double LoadDouble(DType dtype, const void* data, int64_t index) {
  switch (dtype) {
    case DType::kFloat32:
      return Load<float>(data, index);
    case DType::kFloat64:
      return Load<double>(data, index);
    case DType::kFloat16:
      return HalfToFloat(Load<uint16_t>(data, index));
    case DType::kBFloat16:
      return BFloat16ToFloat(Load<uint16_t>(data, index));
    case DType::kUint64:
      return static_cast<double>(Load<uint64_t>(data, index));
    default:
      if (IsFloat(dtype)) return DecodeSmallFloat(dtype, LoadPacked(data, BitWidth(dtype), index));
      return static_cast<double>(LoadInt64(dtype, data, index));
  }
}

void StoreInt64(DType dtype, void* data, int64_t index, int64_t value) {
  if (dtype == DType::kFloat32) return Store(data, index, static_cast<float>(value));
  if (IsFloat(dtype)) return StoreDouble(dtype, data, index, static_cast<double>(value));
  if (dtype == DType::kBool) return Store(data, index, value != 0);
  switch (const int width = IsNumeric(dtype) ? BitWidth(dtype) : 0; width) {
    case 64:
      return Store(data, index, value);
    case 32:
      return Store(data, index, static_cast<uint32_t>(value));
    case 16:
      return Store(data, index, static_cast<uint16_t>(value));
    case 0:
      return;
    default:
      return StorePacked(data, width, index, static_cast<uint8_t>(value));
  }
}

void StoreDouble(DType dtype, void* data, int64_t index, double value) {
  switch (dtype) {
    case DType::kFloat32:
      return Store(data, index, static_cast<float>(value));
    case DType::kFloat64:
      return Store(data, index, value);
    case DType::kFloat16:
      return Store(data, index, FloatToHalf(static_cast<float>(value)));
    case DType::kBFloat16:
      return Store(data, index, FloatToBFloat16(static_cast<float>(value)));
    case DType::kBool:
      return Store(data, index, value != 0);
    default:
      if (IsFloat(dtype)) {
        return StorePacked(data, BitWidth(dtype), index, EncodeSmallFloat(dtype, value));
      }
      if (dtype == DType::kUint64 && value >= 0x1p63 && value < 0x1p64) {
        return Store(data, index, static_cast<uint64_t>(value));
      }
      return StoreInt64(dtype, data, index, Truncate(value));
  }
}

absl::StatusOr<std::vector<int64_t>> ReadInt64s(const Tensor& tensor) {
  return ReadAll<int64_t>(tensor, LoadInt64);
}

absl::StatusOr<std::vector<double>> ReadDoubles(const Tensor& tensor) {
  return ReadAll<double>(tensor, LoadDouble);
}

absl::Status UnsupportedDType(DType dtype) {
  return Unsupported("no kernel for elements of type ", DTypeName(dtype));
}

}  // namespace onnxopt
