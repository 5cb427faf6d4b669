// nanobind, with the conversions that every file of the module must agree on.
#ifndef ONNXOPT_PYTHON_NATIVE_CASTERS_H_
#define ONNXOPT_PYTHON_NATIVE_CASTERS_H_

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <string>

// A model's names need not be UTF-8. As with file names, other bytes become lone surrogates, and
// come back unchanged.
template <>
struct nanobind::detail::type_caster<std::string> {
  NB_TYPE_CASTER(std::string, const_name("str"))

  bool from_python(handle source, uint8_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    if (!PyUnicode_Check(source.ptr())) return false;
    const auto encoded = steal<bytes>(PyUnicode_AsEncodedString(source.ptr(), "utf-8", kErrors));
    if (!encoded.is_valid()) {
      PyErr_Clear();
      return false;
    }
    value.assign(encoded.c_str(), encoded.size());
    return true;
  }

  static handle from_cpp(const std::string& text, rv_policy /*policy*/,
                         cleanup_list* /*cleanup*/) noexcept {
    return PyUnicode_DecodeUTF8(text.data(), std::ssize(text), kErrors);
  }

  static constexpr char kErrors[] = "surrogateescape";
};

namespace onnxopt::python {

namespace nb = nanobind;
using nb::literals::operator""_a;  // NOLINT(misc-unused-using-decls): the bindings use it.

// Each adds its part to the module.
void BindCalls(nb::module_& module);
void BindData(nb::module_& module);
void BindFacts(nb::module_& module);
void BindGraph(nb::module_& module);
void BindExtensions(nb::module_& module);
void BindLowering(nb::module_& module);
void BindSession(nb::module_& module);

}  // namespace onnxopt::python

#endif  // ONNXOPT_PYTHON_NATIVE_CASTERS_H_
