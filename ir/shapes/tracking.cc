#include "ir/shapes/tracking.h"

#include <algorithm>
#include <memory>

#include "onnxopt/axes.h"
#include "onnxopt/elements.h"

namespace onnxopt {
namespace tracking {

bool AllTracked(const Site& site) {
  for (int slot = 0; slot < site.size(); ++slot) {
    if (!site[slot].elements) return false;
  }
  return true;
}

Shape Strided(const Shape& source, const Dims& dims, const Dims& strides, int64_t first) {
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

void Copy(Site& site) {
  const std::optional<Shape>& source = site[0].elements;
  if (source && std::ssize(*source) == CountOf(Result(site))) Result(site).elements = source;
}

}  // namespace tracking

namespace {

using tracking::DimsOf;
using tracking::FromReal;
using tracking::IsReal;
using tracking::RealOf;

constexpr int64_t kMaxIntegers = 64;
constexpr int64_t kMaxFloats = 8;

}  // namespace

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
