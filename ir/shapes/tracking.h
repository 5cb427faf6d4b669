// Shape arithmetic: the elements of small tensors, followed through the operators that exporters
// use to compute sizes.
//
// While inference runs, floats have elements too: a constant holds the bits of a double, and
// anything else says only what the element depends on.
#ifndef ONNXOPT_IR_SHAPES_TRACKING_H_
#define ONNXOPT_IR_SHAPES_TRACKING_H_

#include <bit>
#include <cstdint>

#include "onnxopt/operands.h"

namespace onnxopt {

// Whether inference follows the elements of a tensor of this type and shape.
bool TracksElements(const Fact& fact);
void ElementsFromConstant(Fact& fact);
void ConstantFromElements(Fact& fact);

// What the functions of OpDef::follow share.
namespace tracking {

inline bool IsReal(DType dtype) { return dtype == DType::kFloat32 || dtype == DType::kFloat64; }
inline double RealOf(const Dim& element) { return std::bit_cast<double>(element.lower_bound()); }
inline Dim FromReal(DType dtype, double value) {
  return std::bit_cast<int64_t>(dtype == DType::kFloat32 ? static_cast<float>(value) : value);
}

inline Dim Unknowable(bool depends_on_data = true) {
  return Dim::Unknown(depends_on_data, Dim::kNoLower);
}
inline Dim Unknowable(const Dim& a, const Dim& b) {
  return Unknowable(a.depends_on_data() || b.depends_on_data());
}

inline Dims DimsOf(const Fact& fact) { return fact.dims().value_or(Dims()); }
inline int64_t CountOf(const Fact& fact) { return Product(*fact.shape).lower_bound(); }
inline Fact& Result(const Site& site) { return *site.output(0); }

bool AllTracked(const Site& site);
// The elements of `source` that a walk over `dims` meets.
Shape Strided(const Shape& source, const Dims& dims, const Dims& strides, int64_t first = 0);
// An input's elements, broadcast to the result.
Shape Stretched(const Site& site, int slot);
void Copy(Site& site);

}  // namespace tracking
}  // namespace onnxopt

#endif  // ONNXOPT_IR_SHAPES_TRACKING_H_
