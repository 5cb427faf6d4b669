// Rules, passes, operators, kernels and targets in Python, as members of an Extensions value.
#ifndef ONNXOPT_PYTHON_NATIVE_EXTENSIONS_H_
#define ONNXOPT_PYTHON_NATIVE_EXTENSIONS_H_

#include <vector>

#include "onnxopt/extensions.h"
#include "python/native/calls.h"

namespace onnxopt::python {

// Has each of `definitions`, which python/onnxopt/extending.py makes, add itself.
void AddDefinitions(nb::handle definitions, Extensions& extensions);

// What a definition adds itself to.
struct Registrar {
  Extensions extensions;
};
void BindOperators(nb::class_<Registrar>& registrar);

}  // namespace onnxopt::python

#endif  // ONNXOPT_PYTHON_NATIVE_EXTENSIONS_H_
