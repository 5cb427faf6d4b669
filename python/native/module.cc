// onnxopt._native: what the package in python/onnxopt/ is built on.
#include "python/native/casters.h"

NB_MODULE(_native, module) {
  namespace python = onnxopt::python;
  // A user's rule may well refer to a session that holds it, and so live until the process ends.
  nanobind::set_leak_warnings(false);
  module.attr("VERSION") = ONNXOPT_VERSION;
  python::BindCalls(module);
  python::BindData(module);
  python::BindFacts(module);
  python::BindGraph(module);
  python::BindExtensions(module);
  python::BindLowering(module);
  python::BindSession(module);
}
