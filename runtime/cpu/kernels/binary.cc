// Elementwise operators of two or more operands, which broadcast.
#include <algorithm>
#include <array>
#include <cmath>
#include <string>
#include <type_traits>

#include "ir/ops/elementwise.h"
#include "runtime/cpu/activations.h"
#include "runtime/cpu/map.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/registry.h"
#include "runtime/cpu/strided.h"
#include "runtime/cpu/vector_math.h"

namespace onnxopt::cpu {
namespace {

template <typename T, auto kOp, bool kVector = std::is_same_v<T, float>>
void BinaryLoop(const Block& block) {
  using Out = std::conditional_t<std::is_same_v<decltype(kOp(T{}, T{})), bool>, uint8_t, T>;
  const T* a = static_cast<const T*>(block.in[0]);
  const T* b = static_cast<const T*>(block.in[1]);
  Out* out = static_cast<Out*>(block.out);
  const int64_t count = block.count;
  if constexpr (kVector) {
    Vectorized([=] {
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) out[i] = kOp(a[i], b[i]);
    });
  } else {
    for (int64_t i = 0; i < count; ++i) out[i] = kOp(a[i], b[i]);
  }
}

template <auto kOp>
Loop NumberLoop(DType dtype) {
  return WithNumber(dtype, []<typename T>(T) -> Loop { return BinaryLoop<T, kOp>; });
}

absl::Status Apply(Call& call, Loop loop, DType as) {
  Tensor& result = call.output();
  Map(loop, {{&call.input(0), as}, {&call.input(1), as}}, result,
      result.dtype() == DType::kBool ? DType::kBool : as);
  return absl::OkStatus();
}

template <auto kOp>
absl::Status RunNumber(Call& call) {
  const DType dtype = call.input(0).dtype();
  return Apply(call, NumberLoop<kOp>(dtype), ComputeType(dtype));
}

template <auto kOp>
absl::Status RunBits(Call& call) {
  return Apply(call, BinaryLoop<uint64_t, kOp>, DType::kUint64);
}

template <auto kOp>
absl::Status RunLogic(Call& call) {
  return Apply(call, BinaryLoop<uint8_t, kOp, true>, DType::kBool);
}

constexpr auto kAdd = [](auto a, auto b) { return Plus(a, b); };
constexpr auto kMax = [](auto a, auto b) { return Larger(a, b); };
constexpr auto kMin = [](auto a, auto b) { return Smaller(a, b); };
// The least integer over -1 would trap.
constexpr auto kDiv = []<typename T>(T a, T b) {
  if (std::is_same_v<T, int64_t> && b == static_cast<T>(-1)) return Minus(T{0}, a);
  return a / b;
};
constexpr auto kRemainder = []<typename T>(T a, T b) -> T {
  if constexpr (std::is_integral_v<T>) {
    return std::is_signed_v<T> && b == static_cast<T>(-1) ? 0 : a % b;
  } else {
    return std::fmod(a, b);
  }
};
constexpr auto kModulo = []<typename T>(T a, T b) -> T {
  const T rest = kRemainder(a, b);
  return rest != 0 && (rest > 0) != (b > 0) ? rest + b : rest;
};
constexpr auto kPow = []<typename T>(T base, T exponent) -> T {
  if constexpr (std::is_integral_v<T>) {
    if (exponent < 0 && Magnitude(base) != 1) return 0;
    T result = 1;
    for (auto bits = static_cast<uint64_t>(exponent); bits != 0; bits >>= 1) {
      if (bits & 1) result = Times(result, base);
      base = Times(base, base);
    }
    return result;
  } else {
    return std::pow(base, exponent);
  }
};
constexpr auto kPRelu = []<typename T>(T x, T slope) {
  return Select(x < T{0}, Times(x, slope), x);
};

absl::Status CheckDivisor(Call& call) {
  if (IsFloat(call.input(0).dtype())) return absl::OkStatus();
  const Ints divisors(call.Read<int64_t>(1), call.input(1).size());
  if (std::ranges::find(divisors, 0) != divisors.end()) return Invalid("integer division by zero");
  return absl::OkStatus();
}

absl::Status RunDiv(Call& call) {
  RETURN_IF_ERROR(CheckDivisor(call));
  return RunNumber<kDiv>(call);
}

absl::Status RunMod(Call& call) {
  RETURN_IF_ERROR(CheckDivisor(call));
  return call.node().GetInt("fmod", 0) != 0 ? RunNumber<kRemainder>(call)
                                            : RunNumber<kModulo>(call);
}

absl::Status RunPow(Call& call) {
  const DType base = ComputeType(call.input(0).dtype());
  const double exponent = call.input(1).size() == 1 ? call.Scalar<double>(1, 0) : 0;
  if (!IsFloat(base) && (!IsFloat(call.input(1).dtype()) || exponent == 2 || exponent == 3)) {
    return Apply(call, BinaryLoop<int64_t, kPow>, DType::kInt64);
  }
  if (base != DType::kFloat32) return Apply(call, BinaryLoop<double, kPow>, DType::kFloat64);
  // Norms square and GELU cubes, and std::pow takes fifty times as long.
  if (exponent == 2)
    return Apply(call, BinaryLoop<float, [](float x, float) { return x * x; }>, base);
  if (exponent == 3) {
    return Apply(call, BinaryLoop<float, [](float x, float) { return x * x * x; }>, base);
  }
  // In float, a large integer would lose its parity and a double its fraction.
  return ComputeType(call.input(1).dtype()) == base
             ? Apply(call, BinaryLoop<float, kPow, false>, base)
             : Apply(call, BinaryLoop<double, kPow>, DType::kFloat64);
}

absl::Status RunBitShift(Call& call) {
  constexpr auto kLeft = [](uint64_t x, uint64_t by) { return by < 64 ? x << by : 0; };
  constexpr auto kRight = [](uint64_t x, uint64_t by) { return by < 64 ? x >> by : 0; };
  return call.node().GetString("direction", "") == "LEFT" ? RunBits<kLeft>(call)
                                                          : RunBits<kRight>(call);
}

Prepared PrepareBitShift(const Node& node, const Shapes& /*shapes*/) {
  RETURN_IF_ERROR(CheckChoice(node, "direction", {"LEFT", "RIGHT"}));
  return nullptr;
}

// Before opset 7, `axis` could align the second operand elsewhere than at the end.
Prepared RefuseLegacyAxis(const Node& node, const Shapes& /*shapes*/) {
  if (node.FindAttribute("axis") == nullptr) return nullptr;
  return Unsupported(node.op, " with the attribute 'axis' dates from before opset 7");
}

absl::Status RunEqual(Call& call) {
  const bool strings = call.input(0).dtype() == DType::kString;
  if (strings != (call.input(1).dtype() == DType::kString)) {
    return Invalid("it compares strings with numbers");
  }
  if (!strings) return RunNumber<[](auto a, auto b) { return a == b; }>(call);
  Tensor& result = call.output();
  const Walk walk{result.dims(), BroadcastStrides(call.input(0).dims(), result.dims()),
                  BroadcastStrides(call.input(1).dims(), result.dims())};
  Cursor cursor(walk);
  for (int64_t i = 0; i < result.size(); ++i, cursor.Next()) {
    result.mutable_data<uint8_t>()[i] = call.input(0).data<std::string>()[cursor.from()] ==
                                        call.input(1).data<std::string>()[cursor.to()];
  }
  return absl::OkStatus();
}

// Combines all inputs from the left into `result`. Partial results stay apart from it, as it may be
// an input that is yet to be read.
void Fold(Call& call, Loop loop, Tensor& result) {
  const DType as = ComputeType(result.dtype());
  const int count = call.node().num_inputs();
  if (count == 1) return CopyAll(call.ReadAs(0, result.dtype()), result);
  Tensor* partial = count > 2 ? &call.Temporary(as, result.dims()) : nullptr;
  const Tensor* left = &call.input(0);
  for (int slot = 1; slot < count; ++slot) {
    Tensor* target = slot + 1 == count ? &result : partial;
    Map(loop, {{left, as}, {&call.input(slot), as}}, *target, as);
    left = target;
  }
}

template <auto kOp>
absl::Status RunFold(Call& call) {
  Fold(call, NumberLoop<kOp>(call.output().dtype()), call.output());
  return absl::OkStatus();
}

absl::Status RunMean(Call& call) {
  const DType as = ComputeType(call.output().dtype());
  Tensor& sum = call.WriteAs(0, as);
  Fold(call, NumberLoop<kAdd>(as), sum);
  int64_t count = call.node().num_inputs();
  const Tensor divisor(DType::kInt64, {}, &count);
  Map(NumberLoop<kDiv>(as), {{&sum, as}, {&divisor, as}}, sum, as);
  return absl::OkStatus();
}

template <typename T>
void ClipLoop(const Block& block) {
  VectorizedFor<T>([x = static_cast<const T*>(block.in[0]),
                    low = *static_cast<const T*>(block.in[1]),
                    high = *static_cast<const T*>(block.in[2]), out = static_cast<T*>(block.out),
                    count = block.count] {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) out[i] = kClip(x[i], low, high);
  });
}

absl::Status RunClip(Call& call) {
  const ClipBounds bounds = ReadClip(call.node());
  return WithNumber(call.input(0).dtype(), [&]<typename T>(T) {
    using Limits = std::numeric_limits<T>;
    const auto read = [&](const ClipBound& bound, T open) {
      if (bound.slot) return call.Scalar<T>(*bound.slot, open);
      return bound.value && Limits::has_infinity ? static_cast<T>(*bound.value) : open;
    };
    const T most = Limits::has_infinity
                       ? static_cast<T>(ClipLimit(call.node(), call.input(0).dtype()))
                       : Limits::max();
    T low = read(bounds.low, Limits::has_infinity ? -most : Limits::lowest());
    T high = read(bounds.high, most);
    constexpr DType kAs = kDTypeOf<T>;
    const Tensor lows(kAs, {}, &low);
    const Tensor highs(kAs, {}, &high);
    Map(ClipLoop<T>, {{&call.input(0), kAs}, {&lows, kAs}, {&highs, kAs}}, call.output(), kAs);
    return absl::OkStatus();
  });
}

template <typename Cell>
void WhereLoop(const Block& block) {
  Vectorized([condition = static_cast<const uint8_t*>(block.in[0]),
              a = static_cast<const Cell*>(block.in[1]), b = static_cast<const Cell*>(block.in[2]),
              out = static_cast<Cell*>(block.out), count = block.count] {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) {
      const Cell yes = a[i];
      const Cell no = b[i];
      out[i] = condition[i] != 0 ? yes : no;
    }
  });
}

absl::Status RunWhere(Call& call) {
  // By the logarithm of the width.
  constexpr std::array<Loop, 5> kLoops = {WhereLoop<uint8_t>, WhereLoop<uint16_t>,
                                          WhereLoop<uint32_t>, WhereLoop<uint64_t>,
                                          WhereLoop<std::array<uint64_t, 2>>};
  const Tensor& condition = call.ReadAs(0, DType::kBool);
  Tensor& result = call.WriteCells();
  const DType as = result.dtype();
  Map(kLoops[std::countr_zero(static_cast<unsigned>(Width(result)))],
      {{&condition, DType::kBool}, {&call.ReadCells(1), as}, {&call.ReadCells(2), as}}, result, as);
  return absl::OkStatus();
}

constexpr Operator Binary(std::string_view name, absl::Status (*run)(Call&), unsigned flags) {
  return {name, run, flags, 2, RefuseLegacyAxis};
}

constexpr auto kAnd = [](uint8_t a, uint8_t b) -> bool { return (a != 0) & (b != 0); };
constexpr auto kGreater = [](auto a, auto b) { return a > b; };
constexpr auto kGreaterOrEqual = [](auto a, auto b) { return a >= b; };

constexpr Operator kBinaryOperators[] = {
    Binary("Add", RunNumber<kAdd>, kNumbers),
    Binary("And", RunLogic<kAnd>, kBooleans),
    {"BitShift", RunBitShift, kIntegers, 2, PrepareBitShift},
    Binary("BitwiseAnd", RunBits<[](auto a, auto b) { return a & b; }>, kIntegers),
    Binary("BitwiseOr", RunBits<[](auto a, auto b) { return a | b; }>, kIntegers),
    Binary("BitwiseXor", RunBits<[](auto a, auto b) { return a ^ b; }>, kIntegers),
    {"Clip", RunClip, kNumbers},
    Binary("Div", RunDiv, kNumbers),
    Binary("Equal", RunEqual, kNumbers | kBooleans | kStrings),
    Binary("Greater", RunNumber<kGreater>, kNumbers),
    Binary("GreaterOrEqual", RunNumber<kGreaterOrEqual>, kNumbers),
    Binary("Less", RunNumber<[](auto a, auto b) { return a < b; }>, kNumbers),
    Binary("LessOrEqual", RunNumber<[](auto a, auto b) { return a <= b; }>, kNumbers),
    {"Max", RunFold<kMax>, kNumbers | kVariadic},
    {"Mean", RunMean, kFloats | kVariadic},
    {"Min", RunFold<kMin>, kNumbers | kVariadic},
    Binary("Mod", RunMod, kNumbers),
    Binary("Mul", RunNumber<[](auto a, auto b) { return Times(a, b); }>, kNumbers),
    Binary("Or", RunLogic<[](auto a, auto b) { return (a | b) != 0; }>, kBooleans),
    Binary("PRelu", RunNumber<kPRelu>, kNumbers),
    Binary("Pow", RunPow, kNumbers),
    Binary("Sub", RunNumber<[](auto a, auto b) { return Minus(a, b); }>, kNumbers),
    {"Sum", RunFold<kAdd>, kNumbers | kVariadic},
    {"Where", RunWhere, kTensors, 3},
    Binary("Xor", RunLogic<[](auto a, auto b) { return (a != 0) != (b != 0); }>, kBooleans),
};

}  // namespace

Operators BinaryOperators() { return kBinaryOperators; }

}  // namespace onnxopt::cpu
