#include "runtime/cpu/convert.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <type_traits>

#include "ir/support/parts.h"
#include "onnxopt/elements.h"
#include "runtime/cpu/call.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/vector_math.h"

namespace onnxopt::cpu {
namespace {

// A whole number of bytes in every type.
constexpr int64_t kChunk = 512;

// The types that C++ has. The 8-bit floats and the packed types go an element at a time.
constexpr auto kNative = kNumberTypes + Types<bool>{};

template <typename T>
using Stored = std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>;

// C++ leaves a real number that is out of range undefined. Here it is clamped, then wraps.
template <typename To, typename Real>
To Truncate(Real value) {
  if constexpr (sizeof(To) < 4) {
    const Real clamped = Select(value > Real{-1e9}, Smaller(value, Real{1e9}), Real{0});
    return static_cast<To>(static_cast<int32_t>(clamped));
  } else {
    constexpr Real kLimit = 0x1p63;
    if (value >= -kLimit && value < kLimit) return static_cast<To>(static_cast<int64_t>(value));
    if (std::is_same_v<To, uint64_t> && value > 0) {
      return static_cast<To>(value < 2 * kLimit ? static_cast<uint64_t>(value) : UINT64_MAX);
    }
    return static_cast<To>(value > 0 ? INT64_MAX : value < 0 ? INT64_MIN : 0);
  }
}

template <typename From, typename To>
void ConvertRun(const void* from, void* to, int64_t count) {
  using Wide = Widened<From>;
  constexpr bool kHot = std::is_same_v<From, float> || std::is_same_v<To, float>;
  VectorizedFor<std::conditional_t<kHot, float, void>>([=] {
    const auto* in = static_cast<const Stored<From>*>(from);
    auto* out = static_cast<Stored<To>*>(to);
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) {
      const auto value = static_cast<Wide>(in[i]);
      if constexpr (std::is_same_v<To, bool>) {
        out[i] = value != 0;
      } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<Wide>) {
        out[i] = Truncate<To>(value);
      } else {
        out[i] = static_cast<To>(static_cast<Widened<To>>(value));
      }
    }
  });
}

using Run = void (*)(const void*, void*, int64_t);

template <typename... Ts, typename Pick>
Run Choose(Types<Ts...> /*types*/, DType dtype, Pick pick) {
  Run run = nullptr;
  ((run = dtype == kDTypeOf<Ts> ? pick(Ts{}) : run), ...);
  return run;
}

// Null unless both types are native and one step joins them: from a compute type, to float, or from
// an integer to int64.
Run FindRun(DType from, DType to) {
  if (from == ComputeType(from)) {
    return WithNumber(from, [&]<typename From>(From) {
      return Choose(kNative, to, []<typename To>(To) { return &ConvertRun<From, To>; });
    });
  }
  if (to == DType::kFloat32) {
    return Choose(kNative, from, []<typename From>(From) { return &ConvertRun<From, float>; });
  }
  if (to != DType::kInt64) return nullptr;
  return Choose(kIntegerTypes + Types<bool>{}, from,
                []<typename From>(From) { return &ConvertRun<From, int64_t>; });
}

void ConvertChunk(const void* from, DType from_type, void* to, DType to_type, int64_t count) {
  if (const Run run = FindRun(from_type, to_type)) return run(from, to, count);
  if (!kNative.Has(to_type)) {
    if (BitWidth(to_type) < 8) std::memset(to, 0, (count * BitWidth(to_type) + 7) / 8);
    for (int64_t i = 0; i < count; ++i) {
      if (IsFloat(from_type)) {
        StoreDouble(to_type, to, i, LoadDouble(from_type, from, i));
      } else {
        StoreInt64(to_type, to, i, LoadInt64(from_type, from, i));
      }
    }
    return;
  }
  if (kNative.Has(from_type)) {
    alignas(64) std::array<std::byte, kChunk * 8> wide;
    FindRun(from_type, ComputeType(from_type))(from, wide.data(), count);
    return FindRun(ComputeType(from_type), to_type)(wide.data(), to, count);
  }
  // Float holds every value of the other types.
  std::array<float, kChunk> wide;
  const int bits = BitWidth(from_type);
  if (bits == 8) {
    for (int64_t i = 0; i < count; ++i)
      wide[i] = static_cast<float>(LoadDouble(from_type, from, i));
  } else {
    std::array<float, 16> values;
    for (uint8_t code = 0; code < 16; ++code) {
      values[code] = static_cast<float>(LoadDouble(from_type, &code, 0));
    }
    for (int64_t i = 0; i < count; ++i) wide[i] = values[LoadPacked(from, bits, i)];
  }
  FindRun(DType::kFloat32, to_type)(wide.data(), to, count);
}

}  // namespace

void Convert(const void* from, DType from_type, void* to, DType to_type, int64_t count) {
  const int from_bits = BitWidth(from_type);
  const int to_bits = BitWidth(to_type);
  if (from_type == to_type) {
    if (count > 0 && from != to) std::memcpy(to, from, (count * to_bits + 7) / 8);
    return;
  }
  for (int64_t done = 0; done < count; done += kChunk) {
    ConvertChunk(static_cast<const std::byte*>(from) + done / 8 * from_bits, from_type,
                 static_cast<std::byte*>(to) + done / 8 * to_bits, to_type,
                 std::min(kChunk, count - done));
  }
}

void Convert(const Tensor& from, Tensor& to) {
  ParallelFor(PartsOf(to.size(), kChunk), kChunk, [&](int64_t first, int64_t last) {
    const int64_t begin = first * kChunk;
    Convert(from.data<std::byte>() + begin / 8 * BitWidth(from.dtype()), from.dtype(),
            to.mutable_data<std::byte>() + begin / 8 * BitWidth(to.dtype()), to.dtype(),
            std::min(last * kChunk, to.size()) - begin);
  });
}

std::pair<int64_t, int64_t> IntegerRange(DType dtype) {
  if (dtype == DType::kBool) return {0, 1};
  const uint64_t ones = UINT64_MAX >> (64 - BitWidth(dtype));
  if (LoadDouble(dtype, &ones, 0) > 0) return {0, static_cast<int64_t>(ones)};
  const auto greatest = static_cast<int64_t>(ones >> 1);
  return {-greatest - 1, greatest};
}

}  // namespace onnxopt::cpu
