// Elementwise operators of one operand.
#include <cmath>
#include <type_traits>

#include "runtime/cpu/activations.h"
#include "runtime/cpu/map.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/registry.h"
#include "runtime/cpu/vector_math.h"

namespace onnxopt::cpu {
namespace {

// `kOp` takes an element, and then alpha and beta if it has attributes.
template <typename T, auto kOp, bool kVector>
void UnaryLoop(const Block& block) {
  const auto op = [alpha = static_cast<T>(block.parameters.alpha),
                   beta = static_cast<T>(block.parameters.beta)](T x) {
    if constexpr (std::is_invocable_v<decltype(kOp), T, T, T>) {
      return kOp(x, alpha, beta);
    } else {
      return kOp(x);
    }
  };
  using Out = std::conditional_t<std::is_same_v<decltype(op(T{})), bool>, uint8_t, T>;
  const T* in = static_cast<const T*>(block.in[0]);
  Out* out = static_cast<Out*>(block.out);
  const int64_t count = block.count;
  if constexpr (kVector) {
    Vectorized([=] {
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) out[i] = op(in[i]);
    });
  } else {
    for (int64_t i = 0; i < count; ++i) out[i] = op(in[i]);
  }
}

absl::Status Apply(Call& call, Loop loop, DType as, Parameters parameters = {}) {
  Tensor& result = call.output();
  Map(loop, {{&call.input(0), as}}, result, result.dtype() == DType::kBool ? DType::kBool : as,
      parameters);
  return absl::OkStatus();
}

// Integers, where the operator takes them, go through double.
template <auto kOp, bool kVector = true>
absl::Status ApplyReal(Call& call, Parameters parameters) {
  return ComputeType(call.input(0).dtype()) == DType::kFloat32
             ? Apply(call, UnaryLoop<float, kOp, kVector>, DType::kFloat32, parameters)
             : Apply(call, UnaryLoop<double, kOp, false>, DType::kFloat64, parameters);
}

template <auto kOp>
absl::Status RunReal(Call& call) {
  return ApplyReal<kOp>(call, {});
}

// For an operator that calls the maths library, and so gains nothing from vectors.
template <auto kOp>
absl::Status RunScalar(Call& call) {
  return ApplyReal<kOp, false>(call, {});
}

template <auto kOp>
absl::Status RunUnaryNumber(Call& call) {
  return WithNumber(call.input(0).dtype(), [&]<typename T>(T) {
    return Apply(call, UnaryLoop<T, kOp, std::is_same_v<T, float>>, kDTypeOf<T>);
  });
}

template <auto kOp, float kAlpha, float kBeta = 0.0f>
absl::Status RunWithAlpha(Call& call) {
  return ApplyReal<kOp>(
      call, {call.node().GetFloat("alpha", kAlpha), call.node().GetFloat("beta", kBeta)});
}

constexpr auto kNeg = []<typename T>(T x) {
  if constexpr (std::is_integral_v<T>) {
    return Minus(T{0}, x);
  } else {
    return -x;
  }
};
constexpr auto kSign = []<typename T>(T x) {
  return Select(x > 0, T{1}, Select(x < T{0}, static_cast<T>(-1), x));
};
constexpr auto kThresholdedRelu = []<typename T>(T x, T alpha, T) {
  return Select(x > alpha, x, T{0});
};
constexpr auto kElu = []<typename T>(T x, T alpha, T) {
  return Select(x < 0, alpha * (Exp(x) - 1), x);
};
constexpr auto kCelu = []<typename T>(T x, T alpha, T) {
  return Larger(x, T{0}) + Smaller(alpha * (Exp(x / alpha) - 1), T{0});
};
constexpr auto kSoftplus = []<typename T>(T x) {
  return Larger(x, T{0}) + std::log1p(std::exp(-std::abs(x)));
};
// tanh(log(1 + e)) is n / (n + 2) for n = e (e + 2).
constexpr auto kMish = []<typename T>(T x) {
  const T e = Exp(Smaller(x, T{20}));
  return x * (e * (e + 2) / (e * (e + 2) + 2));
};

absl::Status RunSelu(Call& call) {
  constexpr auto kSelu = []<typename T>(T x, T alpha, T gamma) {
    return gamma * kElu(x, alpha, T{0});
  };
  return ApplyReal<kSelu>(call, {call.node().GetFloat("alpha", 1.67326319f),
                                 call.node().GetFloat("gamma", 1.05070102f)});
}

absl::Status RunShrink(Call& call) {
  constexpr auto kShrink = []<typename T>(T x, T lambda, T bias) {
    return x < -lambda ? x + bias : x > lambda ? x - bias : T{0};
  };
  return ApplyReal<kShrink, false>(
      call, {call.node().GetFloat("lambd", 0.5f), call.node().GetFloat("bias", 0)});
}

absl::Status RunIsInf(Call& call) {
  constexpr auto kIsInf = []<typename T>(T x, T negative, T positive) {
    return std::isinf(x) && (x < 0 ? negative : positive) != 0;
  };
  return ApplyReal<kIsInf, false>(call,
                                  {static_cast<float>(call.node().GetInt("detect_negative", 1)),
                                   static_cast<float>(call.node().GetInt("detect_positive", 1))});
}

absl::Status RunGelu(Call& call) {
  return call.node().GetString("approximate", "none") == "tanh" ? RunReal<kGeluByTanh>(call)
                                                                : RunReal<kGelu>(call);
}

Prepared PrepareGelu(const Node& node, const Shapes& /*shapes*/) {
  RETURN_IF_ERROR(CheckChoice(node, "approximate", {"none", "tanh"}));
  return nullptr;
}

absl::Status RunNot(Call& call) {
  return Apply(call, UnaryLoop<uint8_t, [](uint8_t x) { return x == 0; }, true>, DType::kBool);
}

absl::Status RunBitwiseNot(Call& call) {
  return Apply(call, UnaryLoop<int64_t, [](int64_t x) { return ~x; }, false>, DType::kInt64);
}

constexpr Operator kUnaryOperators[] = {
    {"Abs", RunUnaryNumber<[](auto x) { return Magnitude(x); }>, kNumbers},
    {"Acos", RunScalar<[](auto x) { return std::acos(x); }>, kFloats},
    {"Acosh", RunScalar<[](auto x) { return std::acosh(x); }>, kFloats},
    {"Asin", RunScalar<[](auto x) { return std::asin(x); }>, kFloats},
    {"Asinh", RunScalar<[](auto x) { return std::asinh(x); }>, kFloats},
    {"Atan", RunScalar<[](auto x) { return std::atan(x); }>, kFloats},
    {"Atanh", RunScalar<[](auto x) { return std::atanh(x); }>, kFloats},
    {"BitwiseNot", RunBitwiseNot, kIntegers},
    {"Ceil", RunScalar<[](auto x) { return std::ceil(x); }>, kFloats},
    {"Celu", RunWithAlpha<kCelu, 1.0f>, kFloats},
    {"Cos", RunScalar<[](auto x) { return std::cos(x); }>, kFloats},
    {"Cosh", RunScalar<[](auto x) { return std::cosh(x); }>, kFloats},
    {"Elu", RunWithAlpha<kElu, 1.0f>, kFloats},
    {"Erf", RunReal<[](auto x) { return Erf(x); }>, kNumbers},
    {"Exp", RunReal<[](auto x) { return Exp(x); }>, kFloats},
    {"Floor", RunScalar<[](auto x) { return std::floor(x); }>, kFloats},
    {"Gelu", RunGelu, kFloats, 1, PrepareGelu},
    {"HardSigmoid", RunWithAlpha<kHardSigmoid, 0.2f, 0.5f>, kFloats},
    {"HardSwish", RunReal<kHardSwish>, kFloats},
    {"IsInf", RunIsInf, kFloats},
    {"IsNaN", RunReal<[](auto x) { return std::isnan(x); }>, kFloats},
    {"LeakyRelu", RunWithAlpha<kLeakyRelu, 0.01f>, kFloats},
    {"Log", RunScalar<[](auto x) { return std::log(x); }>, kFloats},
    {"Mish", RunReal<kMish>, kFloats},
    {"Neg", RunUnaryNumber<kNeg>, kNumbers},
    {"Not", RunNot, kBooleans},
    {"Reciprocal", RunReal<[](auto x) { return 1 / x; }>, kFloats},
    {"Relu", RunUnaryNumber<kRelu>, kNumbers},
    {"Round", RunScalar<[](auto x) { return std::nearbyint(x); }>, kFloats},
    {"Selu", RunSelu, kFloats},
    {"Shrink", RunShrink, kNumbers},
    {"Sigmoid", RunReal<[](auto x) { return Sigmoid(x); }>, kFloats},
    {"Sign", RunUnaryNumber<kSign>, kNumbers},
    {"Sin", RunScalar<[](auto x) { return std::sin(x); }>, kFloats},
    {"Sinh", RunScalar<[](auto x) { return std::sinh(x); }>, kFloats},
    {"Softplus", RunScalar<kSoftplus>, kFloats},
    {"Softsign", RunReal<[](auto x) { return x / (1 + Magnitude(x)); }>, kFloats},
    {"Sqrt", RunScalar<[](auto x) { return std::sqrt(x); }>, kFloats},
    {"Swish", RunWithAlpha<kSwish, 1.0f>, kFloats},
    {"Tan", RunScalar<[](auto x) { return std::tan(x); }>, kFloats},
    {"Tanh", RunReal<[](auto x) { return Tanh(x); }>, kFloats},
    {"ThresholdedRelu", RunWithAlpha<kThresholdedRelu, 1.0f>, kFloats},
};

}  // namespace

Operators UnaryOperators() { return kUnaryOperators; }

}  // namespace onnxopt::cpu
