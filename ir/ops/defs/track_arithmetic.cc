// Follows elements through arithmetic, comparisons and casts.
#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>

#include "ir/ops/defs/tracking.h"
#include "ir/shapes/expression.h"
#include "onnxopt/elements.h"

namespace onnxopt::tracking {

// One scalar operation on integers and booleans, and on floats. Either may be null.
struct Operation {
  Dim (*integer)(const Dim& a, const Dim& b);
  double (*real)(double a, double b);
  bool may_wrap = false;
};

namespace {

// A size, and a product of different sizes, is taken to be no more than this. So `past + length`
// fits the int32 that some exporters compute it in.
constexpr double kLargestSize = 0x1p30 - 1;
constexpr double kUnbounded = std::numeric_limits<double>::infinity();

// The largest magnitude within these bounds.
double Reach(int64_t lower, int64_t upper) {
  if (lower == Dim::kNoLower || upper == Dim::kNoUpper) return kUnbounded;
  return std::max(std::abs(static_cast<double>(lower)), std::abs(static_cast<double>(upper)));
}

double Reach(const Dim& value);

// An unknown that may be negative is data, and can be anything.
double Reach(const Atom& atom) {
  const bool is_leaf = atom.kind == Atom::Kind::kSymbol || atom.kind == Atom::Kind::kUnknown;
  if (is_leaf) return atom.bounds.lower >= 0 ? kLargestSize : kUnbounded;
  if (atom.kind != Atom::Kind::kFloorDiv) return std::max(Reach(atom.a), Reach(atom.b));
  return std::ceil(Reach(atom.a) / static_cast<double>(std::max<int64_t>(atom.b.lower_bound(), 1)));
}

// The largest magnitude that `value` takes.
double Reach(const Dim& value) {
  if (value.is_constant()) return std::abs(static_cast<double>(value.lower_bound()));
  double sum = 0;
  for (const Term& term : value.expression()->terms) {
    double product = std::abs(static_cast<double>(term.coefficient));
    int64_t degree = 0;
    for (const auto& atom : term.factors) {
      if (const double bounded = Reach(atom->bounds.lower, atom->bounds.upper);
          bounded < kUnbounded) {
        product *= std::max(bounded, 1.0);
        continue;
      }
      product *= Reach(*atom) / kLargestSize;
      degree = std::max(degree, std::ranges::count_if(term.factors, [&](const auto& other) {
                          return other == atom || FromAtom(other) == FromAtom(atom);
                        }));
    }
    sum += product * std::pow(kLargestSize, degree);
  }
  return std::min(sum, Reach(value.lower_bound(), value.upper_bound()));
}

bool IsSignedInteger(DType dtype) {
  return dtype == DType::kInt8 || dtype == DType::kInt16 || dtype == DType::kInt32 ||
         dtype == DType::kInt64;
}

// What an element of `dtype` holds of the integer `value`. The algebra of Dim knows no wrapping, so
// an expression stays only where it is sure to fit.
Dim Narrowed(DType dtype, const Dim& value) {
  if (value.overflowed()) return Unknowable();
  if (value.is_constant()) {
    int64_t bits = 0;
    StoreInt64(dtype, &bits, 0, value.lower_bound());
    return LoadInt64(dtype, &bits, 0);
  }
  const bool is_signed = IsSignedInteger(dtype);
  const bool fits = (is_signed || AtMost(0, value)) &&
                    Reach(value) < std::ldexp(1, BitWidth(dtype) - (is_signed ? 1 : 0));
  return fits ? value : Unknowable(value, 0);
}

// A ring operation, which for constants is modulo 2^64.
template <typename Operator>
Dim Wrapping(const Dim& a, const Dim& b) {
  if (a.is_constant() && b.is_constant()) {
    return static_cast<int64_t>(
        Operator()(static_cast<uint64_t>(a.lower_bound()), static_cast<uint64_t>(b.lower_bound())));
  }
  const Dim result = Operator()(a, b);
  // An expression that outgrew its form has become an unknown, which would pass for a size.
  const Atom* atom = AsAtom(result);
  const bool outgrown =
      atom != nullptr && atom->kind == Atom::Kind::kUnknown && result != a && result != b;
  return outgrown ? Unknowable(a, b) : result;
}

Dim Converted(const Dim& value, DType from, DType to) {
  if (!IsReal(from) && to == DType::kBool) {
    return AtMost(0, value) ? Min(value, 1) : Min(Max(value, value * -1), 1).AtLeast(0);
  }
  if (!IsReal(from) && !IsReal(to)) {
    const bool widens = IsSignedInteger(to) && BitWidth(to) > BitWidth(from);
    return from == to || widens ? value : Narrowed(to, value);
  }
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

Dim Apply(const Operation& operation, DType from, DType to, const Dim& a, const Dim& b) {
  if (!IsReal(from)) {
    if (operation.integer == nullptr) return Unknowable();
    const Dim result = operation.integer(a, b);
    return operation.may_wrap || result.overflowed() ? Narrowed(to, result) : result;
  }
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
void Map(const Operation& operation, Site& site) {
  if (!AllTracked(site)) return;
  Shape& elements = Result(site).elements.emplace(Stretched(site, 0));
  for (int slot = std::min(1, site.size() - 1); slot < site.size(); ++slot) {
    const Shape others = Stretched(site, slot);
    for (size_t i = 0; i < elements.size(); ++i) {
      elements[i] = Apply(operation, site.dtype(0), Result(site).dtype, elements[i], others[i]);
    }
  }
}

// Only where all of the input becomes one element.
void Reduce(const Operation& operation, Site& site) {
  if (!site[0].elements || site[0].elements->empty() || CountOf(Result(site)) != 1) return;
  const Shape& source = *site[0].elements;
  Dim result = source[0];
  for (size_t i = 1; i < source.size(); ++i) {
    result = Apply(operation, site.dtype(0), site.dtype(0), result, source[i]);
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
  Dim power = 1;
  for (int64_t i = 0; i < exponent.lower_bound(); ++i) {
    // Runtimes compute it in double, and none defines what overflows.
    if (Reach(power) * Reach(base) >= (base.is_constant() ? 0x1p31 : 0x1p62)) {
      return Unknowable(base.is_constant() || base.depends_on_data());
    }
    power = power * base;
  }
  return power;
}

// ONNX Runtime takes this remainder in double.
Dim Remainder(const Dim& a, const Dim& b) {
  if (b == 0 || std::max(Reach(a), Reach(b)) > 0x1p53) return Unknowable();
  return a - TruncDiv(a, b) * b;
}

using D = const Dim&;

}  // namespace

constexpr Operation kAdd = {Wrapping<std::plus<>>, [](double a, double b) { return a + b; }, true};
constexpr Operation kSub = {Wrapping<std::minus<>>, [](double a, double b) { return a - b; }, true};
constexpr Operation kMul = {Wrapping<std::multiplies<>>, [](double a, double b) { return a * b; },
                            true};
constexpr Operation kDiv = {TruncDiv, [](double a, double b) { return a / b; }, true};
constexpr Operation kMin = {Min, [](double a, double b) { return std::min(a, b); }};
constexpr Operation kMax = {Max, [](double a, double b) { return std::max(a, b); }};
constexpr Operation kMod = {FloorMod, nullptr};
constexpr Operation kFmod = {Remainder, [](double a, double b) { return std::fmod(a, b); }};
constexpr Operation kPow = {IntegerPower, [](double a, double b) { return std::pow(a, b); }, true};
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
constexpr Operation kNeg = {[](D a, D) { return Wrapping<std::minus<>>(0, a); },
                            [](double a, double) { return -a; }, true};
constexpr Operation kAbs = {[](D a, D) { return Max(a, a * -1).AtLeast(0); },
                            [](double a, double) { return std::fabs(a); }, true};
constexpr Operation kFloor = {nullptr, [](double a, double) { return std::floor(a); }};
constexpr Operation kCeil = {nullptr, [](double a, double) { return std::ceil(a); }};
constexpr Operation kRound = {nullptr, [](double a, double) { return std::nearbyint(a); }};
constexpr Operation kSqrt = {nullptr, [](double a, double) { return std::sqrt(a); }};
constexpr Operation kReciprocal = {nullptr, [](double a, double) { return 1 / a; }};

void Mod(Site& site) { Map(site.node().GetInt("fmod", 0) != 0 ? kFmod : kMod, site); }

void Pow(Site& site) {
  if (IsReal(site.dtype(0)) == IsReal(site.dtype(1))) Map(kPow, site);
}

std::function<void(Site&)> Each(const Operation& operation) {
  return std::bind_front(Map, operation);
}

std::function<void(Site&)> Variadic(const Operation& operation) {
  return [operation](Site& site) { site.size() == 1 ? Copy(site) : Map(operation, site); };
}

std::function<void(Site&)> Reducing(const Operation& operation) {
  return std::bind_front(Reduce, operation);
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

void Clip(Site& site) {
  if (!site[0].elements || !site.node().attributes().empty()) return;
  Shape elements = *site[0].elements;
  // An absent bound is finite.
  const auto infinite = [](const Dim& e) { return e.is_constant() && std::isinf(RealOf(e)); };
  if (IsReal(site.dtype(0)) && std::ranges::any_of(elements, infinite)) return;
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

}  // namespace onnxopt::tracking
