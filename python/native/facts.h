// What shape inference knows, as Python sees it.
#ifndef ONNXOPT_PYTHON_NATIVE_FACTS_H_
#define ONNXOPT_PYTHON_NATIVE_FACTS_H_

#include "onnxopt/shapes.h"
#include "python/native/calls.h"

namespace onnxopt::python {

// A symbol means something only among the inputs that it was inferred from. `origin` stands for
// those, and is zero for a constant.
struct DimHandle {
  Dim dim;
  uint64_t origin = 0;
};

struct FactHandle {
  Fact fact;
  uint64_t origin = 0;
};

// None, or a tuple of int and Dim.
nb::object ShapeOf(const FactHandle& known);
nb::object ConstantOf(const FactHandle& known);
// A tensor type from a dtype and None, or a list of int, str and None.
Type DeclaredType(nb::handle dtype, nb::handle shape);

}  // namespace onnxopt::python

#endif  // ONNXOPT_PYTHON_NATIVE_FACTS_H_
