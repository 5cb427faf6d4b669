// Shape arithmetic: the elements of small tensors, followed through the operators that exporters
// use to compute sizes. An evaluator gives up wherever a run would fail or wrap around.
#include <algorithm>
#include <bit>
#include <cmath>

#include "absl/container/flat_hash_map.h"
#include "ir/elements.h"
#include "ir/ops/axes.h"
#include "ir/ops/reduce.h"
#include "ir/ops/slice.h"
#include "ir/shapes/rule.h"

namespace onnxopt {
namespace {

constexpr int64_t kMaxIntegers = 64;
constexpr int64_t kMaxFloats = 8;

bool IsReal(DType dtype) { return dtype == DType::kFloat32 || dtype == DType::kFloat64; }
double RealOf(const Dim& element) { return std::bit_cast<double>(element.lower_bound()); }
Dim FromReal(DType dtype, double value) {
  return std::bit_cast<int64_t>(dtype == DType::kFloat32 ? static_cast<float>(value) : value);
}

Dim Unknowable(bool depends_on_data = true) { return Dim::Unknown(depends_on_data, Dim::kNoLower); }
Dim Unknowable(const Dim& a, const Dim& b) {
  return Unknowable(a.depends_on_data() || b.depends_on_data());
}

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

Dims DimsOf(const Fact& fact) { return fact.dims().value_or(Dims()); }
int64_t CountOf(const Fact& fact) { return Product(*fact.shape).lower_bound(); }
Fact& Result(const Site& site) { return *site.output(0); }

bool AllTracked(const Site& site) {
  for (int slot = 0; slot < site.size(); ++slot) {
    if (!site[slot].elements) return false;
  }
  return true;
}

// The elements of `source` that a walk over `dims` meets.
Shape Strided(const Shape& source, const Dims& dims, const Dims& strides, int64_t first = 0) {
  Shape result;
  const int64_t count = ElementCount(dims).value_or(0);
  for (int64_t i = 0; i < count; ++i) {
    int64_t offset = first;
    int64_t rest = i;
    for (size_t axis = dims.size(); axis-- > 0; rest /= dims[axis]) {
      offset += rest % dims[axis] * strides[axis];
    }
    result.push_back(source[offset]);
  }
  return result;
}

Shape Stretched(const Site& site, int slot) {
  const Shape& source = *site[slot].elements;
  if (std::ssize(source) == CountOf(Result(site))) return source;
  const Dims dims = DimsOf(Result(site));
  return Strided(source, dims, BroadcastStrides(DimsOf(site[slot]), dims));
}

void Constant(Site& site) { ElementsFromConstant(Result(site)); }
void Copy(Site& site) {
  const std::optional<Shape>& source = site[0].elements;
  if (source && std::ssize(*source) == CountOf(Result(site))) Result(site).elements = source;
}

void ShapeOf(Site& site) {
  const Shape& shape = *site.shape(0);
  const auto [first, last] = ReadShapeRange(site.node(), static_cast<int>(shape.size()));
  Result(site).elements.emplace(shape.begin() + first, shape.begin() + last);
}

void Size(Site& site) {
  if (site.shape(0) != nullptr) Result(site).elements = Shape{Product(*site.shape(0))};
}

void SequenceLength(Site& site) {
  if (site[0].length) Result(site).elements = Shape{*site[0].length};
}

void ConstantOfShape(Site& site) {
  const Tensor* value = site.node().Get<Tensor>("value");
  Fact fill = value != nullptr ? FactOf(*value) : Fact();
  ElementsFromConstant(fill);
  Result(site).elements.emplace(CountOf(Result(site)), fill.elements ? fill.elements->front() : 0);
}

void Range(Site& site) {
  if (!AllTracked(site) || IsReal(site.dtype(0))) return;
  Shape& elements = Result(site).elements.emplace();
  for (int64_t i = 0; i < CountOf(Result(site)); ++i) {
    elements.push_back(site[0].elements->front() + site[2].elements->front() * i);
  }
}

void Expand(Site& site) {
  if (site[0].elements && site[0].elements->size() <= static_cast<size_t>(CountOf(Result(site)))) {
    Result(site).elements = Stretched(site, 0);
  }
}

void Tile(Site& site) {
  if (site[0].elements && site.shape(0)->size() == 1) {
    const Shape& source = *site[0].elements;
    const int64_t repeats = source.empty() ? 0 : CountOf(Result(site)) / std::ssize(source);
    Result(site).elements = Strided(source, {repeats, std::ssize(source)}, {0, 1});
  }
}

void Transpose(Site& site) {
  if (!site[0].elements) return;
  const Dims dense = RowMajorStrides(DimsOf(site[0]));
  const absl::StatusOr<Axes> order = ReadPermutation(site.node(), static_cast<int>(dense.size()));
  Dims strides;
  for (const int axis : order.value_or(Axes())) strides.push_back(dense[axis]);
  Result(site).elements = Strided(*site[0].elements, DimsOf(Result(site)), strides);
}

void Slice(Site& site) {
  if (!site[0].elements) return;
  const absl::StatusOr<SliceBounds> bounds = ReadSlice(site);
  if (!bounds.ok()) return;
  Dims strides = RowMajorStrides(DimsOf(site[0]));
  int64_t first = 0;
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    first += bounds->starts[axis] * strides[axis];
    strides[axis] *= bounds->steps[axis];
  }
  Result(site).elements = Strided(*site[0].elements, bounds->output, strides, first);
}

void Split(Site& site) {
  if (!site[0].elements) return;
  const absl::StatusOr<SplitSizes> split = ReadSplit(site);
  const Dims strides = RowMajorStrides(DimsOf(site[0]));
  int64_t first = 0;
  for (int slot = 0; split.ok() && slot < site.num_outputs(); ++slot) {
    if (Fact* part = site.output(slot)) {
      part->elements = Strided(*site[0].elements, DimsOf(*part), strides, first);
    }
    first += split->sizes[slot] * strides[split->axis];
  }
}

void Concat(Site& site) {
  bool any = false;
  for (int slot = 0; slot < site.size(); ++slot) {
    if (!TracksElements(site[slot])) return;
    any = any || site[slot].elements;
  }
  if (!any) return;
  const Dims dims = DimsOf(Result(site));
  const int axis = ReadAxis(site.node(), std::ssize(dims), 0).value_or(0);
  const int64_t rows = CountOf(Result(site)) > 0 ? SplitAround(dims, axis).outer : 0;
  Shape& elements = Result(site).elements.emplace();
  for (int64_t row = 0; row < rows; ++row) {
    for (int slot = 0; slot < site.size(); ++slot) {
      const std::optional<Shape>& part = site[slot].elements;
      const int64_t width = CountOf(site[slot]) / rows;
      for (int64_t i = 0; i < width; ++i) {
        elements.push_back(part ? (*part)[row * width + i] : Unknowable());
      }
    }
  }
}

void Gather(Site& site) {
  if (!AllTracked(site) || CountOf(Result(site)) == 0) return;
  const Dims dims = DimsOf(site[0]);
  const AxisSplit split = SplitAround(dims, ReadAxis(site.node(), std::ssize(dims), 0).value_or(0));
  Shape elements;
  for (int64_t outer = 0; outer < split.outer; ++outer) {
    for (const Dim& index : *site[1].elements) {
      const int64_t given = index.constant().value_or(split.extent);
      if (given < -split.extent || given >= split.extent) return;
      const Dim* first =
          site[0].elements->data() +
          (outer * split.extent + (given + split.extent) % split.extent) * split.inner;
      elements.insert(elements.end(), first, first + split.inner);
    }
  }
  Result(site).elements = std::move(elements);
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
constexpr Operation kFmod = {[](D a, D b) { return a - TruncDiv(a, b) * b; },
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

}  // namespace

Evaluator FindEvaluator(std::string_view op) {
  // clang-format off
  static constexpr std::pair<std::string_view, Evaluator> kEvaluators[] = {
      {"Abs", Map<kAbs>}, {"Add", Map<kAdd>}, {"And", Map<kMin>}, {"Cast", Cast},
      {"CastLike", Cast}, {"Ceil", Map<kCeil>}, {"Clip", Clip}, {"Concat", Concat},
      {"Constant", Constant}, {"ConstantOfShape", ConstantOfShape}, {"Div", Map<kDiv>},
      {"Equal", Map<kEqual>}, {"Expand", Expand}, {"Flatten", Copy}, {"Floor", Map<kFloor>},
      {"Gather", Gather}, {"Greater", Map<kGreater>}, {"GreaterOrEqual", Map<kGreaterOrEqual>},
      {"Identity", Copy}, {"Less", Map<kLess>}, {"LessOrEqual", Map<kLessOrEqual>},
      {"Max", Fold<kMax>}, {"Min", Fold<kMin>}, {"Mod", Mod}, {"Mul", Map<kMul>},
      {"Neg", Map<kNeg>}, {"Not", Map<kNot>}, {"Or", Map<kMax>}, {"Pow", Pow}, {"Range", Range},
      {"Reciprocal", Map<kReciprocal>}, {"ReduceMax", Reduce<kMax>}, {"ReduceMin", Reduce<kMin>},
      {"ReduceProd", Reduce<kMul>}, {"ReduceSum", Reduce<kAdd>}, {"Reshape", Copy},
      {"Round", Map<kRound>}, {"SequenceLength", SequenceLength}, {"Shape", ShapeOf},
      {"Size", Size}, {"Slice", Slice}, {"Split", Split}, {"Sqrt", Map<kSqrt>}, {"Squeeze", Copy},
      {"Sub", Map<kSub>}, {"Sum", Fold<kAdd>}, {"Tile", Tile}, {"Transpose", Transpose},
      {"Unsqueeze", Copy}, {"Where", Where}, {"Xor", Map<kXor>},
  };
  // clang-format on
  for (const auto& [name, evaluator] : kEvaluators) {
    if (name == op) return evaluator;
  }
  return nullptr;
}

bool TracksElements(const Fact& fact) {
  if (!fact.is_tensor() || !fact.shape) return false;
  const int64_t most = IsReal(fact.dtype) ? kMaxFloats : kMaxIntegers;
  int64_t count = 1;
  for (const Dim& size : *fact.shape) {
    if (!size.is_constant() || size.lower_bound() > most) return false;
    if ((count *= size.lower_bound()) > most) return false;
  }
  return IsReal(fact.dtype) || fact.dtype == DType::kBool ||
         (IsInteger(fact.dtype) && BitWidth(fact.dtype) >= 8 && fact.dtype != DType::kUint64);
}

void ElementsFromConstant(Fact& fact) {
  if (fact.elements || !fact.constant || !TracksElements(fact)) return;
  Shape& elements = fact.elements.emplace();
  const void* data = fact.constant->data();
  for (int64_t i = 0; i < fact.constant->size(); ++i) {
    elements.push_back(IsReal(fact.dtype) ? FromReal(fact.dtype, LoadDouble(fact.dtype, data, i))
                                          : LoadInt64(fact.dtype, data, i));
  }
}

void ConstantFromElements(Fact& fact) {
  if (fact.constant || !fact.elements ||
      !std::ranges::all_of(*fact.elements, [](const Dim& e) { return e.is_constant(); })) {
    return;
  }
  const auto bytes = std::make_shared<int64_t[]>(fact.elements->size() + 1);
  int64_t i = 0;
  for (const Dim& element : *fact.elements) {
    IsReal(fact.dtype) ? StoreDouble(fact.dtype, bytes.get(), i++, RealOf(element))
                       : StoreInt64(fact.dtype, bytes.get(), i++, element.lower_bound());
  }
  fact.constant.emplace(fact.dtype, DimsOf(fact), bytes.get(), Space::kHost, bytes);
}

}  // namespace onnxopt
