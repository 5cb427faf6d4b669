// Between NumPy's arrays and tensors. What is rare is left to python/onnxopt/_data.py.
#ifndef ONNXOPT_PYTHON_NATIVE_DATA_H_
#define ONNXOPT_PYTHON_NATIVE_DATA_H_

#include "onnxopt/graph.h"
#include "python/native/calls.h"

namespace onnxopt::python {

// A view of `value` if that is an array in row-major order. What is no array, such as a list, gets
// the element type `wanted` unless that is undefined.
Tensor ViewOf(nb::handle value, DType wanted = DType::kUndefined);
// Likewise, but no later write in Python reaches it: only a read-only array is shared.
Tensor WeightOf(nb::handle value);
// Lists, dicts and None stand for the containers that `type` declares.
Datum DatumOf(nb::handle value, const Type& type);

// An array that shares the bytes of a host tensor, unless it has no owner to keep them alive.
nb::object ArrayOf(const Tensor& tensor, bool writable);
nb::object ToPython(const Datum& datum);

nb::object NumpyType(DType dtype);  // None for kUndefined.
DType DTypeOf(nb::handle dtype);

// A graph gives None, and a reference to a caller's attribute its name.
nb::object ToPython(const Attribute::Data& data);
Attribute::Data AttributeOf(nb::handle value);
// Makes integers floats where `wants_floats`, since Python's users write 1 for 1.0.
Attribute::Data Coerced(Attribute::Data data, bool wants_floats);
bool HoldsFloats(const Attribute::Data& data);

}  // namespace onnxopt::python

#endif  // ONNXOPT_PYTHON_NATIVE_DATA_H_
