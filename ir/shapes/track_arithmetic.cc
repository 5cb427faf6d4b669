// Follows elements through arithmetic, comparisons and casts.
#include <algorithm>
#include <cmath>

#include "ir/elements.h"
#include "ir/shapes/tracking.h"

namespace onnxopt::tracking {
namespace {

// Sizes are taken to fit the int32 that some exporters compute them in.
Dim Narrowed(DType dtype, const Dim& value) {
  if (value.overflowed()) return Unknowable();
  if (dtype == DType::kInt64 || (dtype == DType::kInt32 && !value.is_constant())) return value;
  if (!value.is_constant()) {
    return AtMost(0, value) && AtMost(value, 127) ? value : Unknowable(value, 0);
  }
  int64_t bits = 0;
  StoreInt64(dtype, &bits, 0, value.lower_bound());
  return LoadInt64(dtype, &bits, 0);
}

Dim Converted(const Dim& value, DType from, DType to) {
  if (!IsReal(from) && to == DType::kBool) {
    return AtMost(0, value) ? Min(value, 1) : Min(Max(value, value * -1), 1).AtLeast(0);
  }
  if (!IsReal(from) && !IsReal(to)) return Narrowed(to, value);
  if (!value.is_constant()) return Unknowable(value, 0);
  if (!IsReal(from)) {
    const int64_t integer = value.lower_bound();
    return FromReal(
        to, to == DType::kFloat32 ? static_cast<float>(integer) : static_cast<double>(integer));
  }
  const double real = RealOf(value);
  if (IsReal(to)) return FromReal(to, real);
  if (to == DType::kBool) return real != 0 ? 1 : 0;
  if (!(std::fabs(real) < 0x1p62)) return Unknowable();
  const Dim integer = static_cast<int64_t>(real);
  return Narrowed(to, integer) == integer ? integer : Unknowable();
}

void Cast(Site& site) {
  if (!site[0].elements) return;
  Shape& elements = Result(site).elements.emplace(*site[0].elements);
  for (Dim& element : elements) element = Converted(element, site.dtype(0), Result(site).dtype);
}

void Where(Site& site) {
  if (!AllTracked(site)) return;
  const Shape conditions = Stretched(site, 0);
  const Shape otherwise = Stretched(site, 2);
  Shape& elements = Result(site).elements.emplace(Stretched(site, 1));
  for (size_t i = 0; i < elements.size(); ++i) {
    Dim& element = elements[i];
    const Dim& condition = conditions[i];
    if (condition == 0) {
      element = otherwise[i];
    } else if (condition != 1 && element != otherwise[i]) {
      element = IsReal(Result(site).dtype)
                    ? Unknowable(condition, Unknowable(element, otherwise[i]))
                    : (otherwise[i] + condition * (element - otherwise[i]))
                          .AtLeast(std::min(element.lower_bound(), otherwise[i].lower_bound()));
    }
  }
}

// One scalar operation on integers and booleans, and on floats. Either may be null.
struct Operation {
  Dim (*integer)(const Dim& a, const Dim& b);
  double (*real)(double a, double b);
};

Dim Apply(const Operation& operation, DType from, DType to, const Dim& a, const Dim& b) {
  if (!IsReal(from))
    return operation.integer ? Narrowed(to, operation.integer(a, b)) : Unknowable();
  if (operation.real == nullptr) return Unknowable();
  if (!a.is_constant() || !b.is_constant()) {
    return to == DType::kBool ? Dim::Unknown(a.depends_on_data() || b.depends_on_data(), 0, 1)
                              : Unknowable(a, b);
  }
  const double result = operation.real(RealOf(a), RealOf(b));
  if (std::isnan(RealOf(a)) || std::isnan(RealOf(b)) || std::isnan(result)) return Unknowable();
  return IsReal(to) ? FromReal(to, result) : static_cast<int64_t>(result);
}

// With one input, an operation is given it twice.
template <const Operation& kOperation>
void Map(Site& site) {
  if (!AllTracked(site)) return;
  Shape& elements = Result(site).elements.emplace(Stretched(site, 0));
  for (int slot = std::min(1, site.size() - 1); slot < site.size(); ++slot) {
    const Shape others = Stretched(site, slot);
    for (size_t i = 0; i < elements.size(); ++i) {
      elements[i] = Apply(kOperation, site.dtype(0), Result(site).dtype, elements[i], others[i]);
    }
  }
}

// Only where all of the input becomes one element.
template <const Operation& kOperation>
void Reduce(Site& site) {
  if (!site[0].elements || site[0].elements->empty() || CountOf(Result(site)) != 1) return;
  const Shape& source = *site[0].elements;
  Dim result = source[0];
  for (size_t i = 1; i < source.size(); ++i) {
    result = Apply(kOperation, site.dtype(0), site.dtype(0), result, source[i]);
  }
  Result(site).elements = Shape{result};
}

Dim IsLess(const Dim& a, const Dim& b) {
  if (Below(a, b)) return 1;
  return AtMost(b, a) ? 0 : Min(Max(b - a, 0), 1);
}

Dim IsEqual(const Dim& a, const Dim& b) {
  if (a == b) return 1;
  return Differ(a, b) ? 0 : Min(1 - IsLess(a, b), 1 - IsLess(b, a));
}

Dim IntegerPower(const Dim& base, const Dim& exponent) {
  if (!exponent.is_constant() || Below(exponent, 0) || Below(8, exponent)) return Unknowable();
  return Product(Shape(exponent.lower_bound(), base));
}

using D = const Dim&;
constexpr Operation kAdd = {[](D a, D b) { return a + b; },
                            [](double a, double b) { return a + b; }};
constexpr Operation kSub = {[](D a, D b) { return a - b; },
                            [](double a, double b) { return a - b; }};
constexpr Operation kMul = {[](D a, D b) { return a * b; },
                            [](double a, double b) { return a * b; }};
constexpr Operation kDiv = {TruncDiv, [](double a, double b) { return a / b; }};
constexpr Operation kMin = {Min, [](double a, double b) { return std::min(a, b); }};
constexpr Operation kMax = {Max, [](double a, double b) { return std::max(a, b); }};
constexpr Operation kMod = {FloorMod, nullptr};
constexpr Operation kFmod = {
    [](D a, D b) { return b == 0 ? Unknowable() : a - TruncDiv(a, b) * b; },
    [](double a, double b) { return std::fmod(a, b); }};
constexpr Operation kPow = {IntegerPower, [](double a, double b) { return std::pow(a, b); }};
constexpr Operation kLess = {IsLess, [](double a, double b) -> double { return a < b; }};
constexpr Operation kGreater = {[](D a, D b) { return IsLess(b, a); },
                                [](double a, double b) -> double { return a > b; }};
constexpr Operation kLessOrEqual = {[](D a, D b) { return 1 - IsLess(b, a); },
                                    [](double a, double b) -> double { return a <= b; }};
constexpr Operation kGreaterOrEqual = {[](D a, D b) { return 1 - IsLess(a, b); },
                                       [](double a, double b) -> double { return a >= b; }};
constexpr Operation kEqual = {IsEqual, [](double a, double b) -> double { return a == b; }};
constexpr Operation kXor = {[](D a, D b) { return 1 - IsEqual(a, b); }, nullptr};
constexpr Operation kNot = {[](D a, D) { return 1 - a; }, nullptr};
constexpr Operation kNeg = {[](D a, D) { return a * -1; }, [](double a, double) { return -a; }};
constexpr Operation kAbs = {[](D a, D) { return Max(a, a * -1).AtLeast(0); },
                            [](double a, double) { return std::fabs(a); }};
constexpr Operation kFloor = {nullptr, [](double a, double) { return std::floor(a); }};
constexpr Operation kCeil = {nullptr, [](double a, double) { return std::ceil(a); }};
constexpr Operation kRound = {nullptr, [](double a, double) { return std::nearbyint(a); }};
constexpr Operation kSqrt = {nullptr, [](double a, double) { return std::sqrt(a); }};
constexpr Operation kReciprocal = {nullptr, [](double a, double) { return 1 / a; }};

void Mod(Site& site) { site.node().GetInt("fmod", 0) != 0 ? Map<kFmod>(site) : Map<kMod>(site); }

void Pow(Site& site) {
  if (IsReal(site.dtype(0)) == IsReal(site.dtype(1))) Map<kPow>(site);
}

template <const Operation& kOperation>
void Fold(Site& site) {
  site.size() == 1 ? Copy(site) : Map<kOperation>(site);
}

void Clip(Site& site) {
  if (!site[0].elements || !site.node().attributes().empty()) return;
  Shape elements = *site[0].elements;
  for (int slot = 1; slot < site.size(); ++slot) {
    if (!site.has(slot)) continue;
    if (!site[slot].elements) return;
    for (Dim& element : elements) {
      element = Apply(slot == 1 ? kMax : kMin, site.dtype(0), site.dtype(0), element,
                      site[slot].elements->front());
    }
  }
  Result(site).elements = std::move(elements);
}

constexpr NamedEvaluator kArithmeticEvaluators[] = {
    {"Abs", Map<kAbs>},
    {"Add", Map<kAdd>},
    {"And", Map<kMin>},
    {"Cast", Cast},
    {"CastLike", Cast},
    {"Ceil", Map<kCeil>},
    {"Clip", Clip},
    {"Div", Map<kDiv>},
    {"Equal", Map<kEqual>},
    {"Floor", Map<kFloor>},
    {"Greater", Map<kGreater>},
    {"GreaterOrEqual", Map<kGreaterOrEqual>},
    {"Less", Map<kLess>},
    {"LessOrEqual", Map<kLessOrEqual>},
    {"Max", Fold<kMax>},
    {"Min", Fold<kMin>},
    {"Mod", Mod},
    {"Mul", Map<kMul>},
    {"Neg", Map<kNeg>},
    {"Not", Map<kNot>},
    {"Or", Map<kMax>},
    {"Pow", Pow},
    {"Reciprocal", Map<kReciprocal>},
    {"ReduceMax", Reduce<kMax>},
    {"ReduceMin", Reduce<kMin>},
    {"ReduceProd", Reduce<kMul>},
    {"ReduceSum", Reduce<kAdd>},
    {"Round", Map<kRound>},
    {"Sqrt", Map<kSqrt>},
    {"Sub", Map<kSub>},
    {"Sum", Fold<kAdd>},
    {"Where", Where},
    {"Xor", Map<kXor>},
};

}  // namespace

absl::Span<const NamedEvaluator> ArithmeticEvaluators() { return kArithmeticEvaluators; }

}  // namespace onnxopt::tracking
