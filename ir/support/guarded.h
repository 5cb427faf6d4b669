#ifndef ONNXOPT_IR_SUPPORT_GUARDED_H_
#define ONNXOPT_IR_SUPPORT_GUARDED_H_

#include <exception>
#include <new>

#include "absl/status/status.h"

namespace onnxopt {

// Calls `work`, which returns a status, and turns an exception into one.
template <typename Work>
absl::Status Guarded(const Work& work) {
  try {
    return work();
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("out of host memory");
  } catch (const std::exception& error) {
    return absl::InternalError(error.what());
  }
}

}  // namespace onnxopt

#endif  // ONNXOPT_IR_SUPPORT_GUARDED_H_
