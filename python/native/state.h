// What onnxopt.State holds.
#ifndef ONNXOPT_PYTHON_NATIVE_STATE_H_
#define ONNXOPT_PYTHON_NATIVE_STATE_H_

#include "absl/functional/function_ref.h"
#include "onnxopt/session.h"
#include "python/native/calls.h"

namespace onnxopt::python {

// It may be the last to hold its session, which must end without the GIL.
struct HeldState {
  HeldState(const HeldState&) = delete;
  HeldState& operator=(const HeldState&) = delete;
  explicit HeldState(absl::FunctionRef<absl::StatusOr<std::unique_ptr<State>>()> make);
  ~HeldState();

  std::unique_ptr<State> state;
};

void BindState(nb::module_& module);

}  // namespace onnxopt::python

#endif  // ONNXOPT_PYTHON_NATIVE_STATE_H_
