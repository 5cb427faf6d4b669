// Calls from Python into C++ and back: errors, the GIL, Ctrl-C and the end of the process.
#ifndef ONNXOPT_PYTHON_NATIVE_CALLS_H_
#define ONNXOPT_PYTHON_NATIVE_CALLS_H_

#include <exception>
#include <memory>
#include <optional>

#include "absl/functional/function_ref.h"
#include "ir/support/interrupt.h"
#include "onnxopt/status.h"
#include "python/native/casters.h"

namespace onnxopt::python {

// Becomes the exception of onnxopt.errors for its code.
struct Failure : std::exception {
  explicit Failure(absl::Status cause) : status(std::move(cause)) {}
  absl::Status status;
};

inline void Check(const absl::Status& status) {
  if (!status.ok()) throw Failure(status);
}

template <typename T>
T Take(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

// One call into C++ that may take long, or call back into Python. An exception from a callback or
// from a signal's handler stops the work at its next poll, and is raised again by Finish.
class Call {
 public:
  Call();
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call();

  static const Call* current();  // The innermost one of this thread.
  void Finish(const absl::Status& status);

 private:
  friend absl::Status WithGil(absl::FunctionRef<void()> work);
  absl::Status Poll();

  Call* const outer_;
  const int depth_;
  int64_t next_poll_ms_ = 0;
  std::optional<nb::python_error> raised_;
  InterruptScope interrupt_;
};

// Runs `work` in a Call of its own, and raises its error.
void WithoutGil(absl::FunctionRef<absl::Status()> work);
// For destructors that may wait for a thread which is waiting for the GIL.
void DestroyWithoutGil(absl::FunctionRef<void()> destroy);
// Runs Python on behalf of the current Call. A Failure is only returned.
absl::Status WithGil(absl::FunctionRef<void()> work);

// A reference that C++ may copy and drop without the GIL.
using Held = std::shared_ptr<nb::object>;
Held Hold(nb::object object);

// An attribute of one of the package's modules, such as Import("_data", "unpack").
nb::object Import(const char* module, const char* name);

}  // namespace onnxopt::python

#endif  // ONNXOPT_PYTHON_NATIVE_CALLS_H_
