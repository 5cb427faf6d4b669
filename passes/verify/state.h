#ifndef ONNXOPT_PASSES_VERIFY_STATE_H_
#define ONNXOPT_PASSES_VERIFY_STATE_H_

#include "absl/status/status.h"
#include "onnxopt/graph.h"

namespace onnxopt {

// Checks that the plan's state names inputs and outputs, that a stored one is read only by
// ReadState and written only by WriteState, and that nothing else is.
absl::Status CheckState(const Model& model);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_VERIFY_STATE_H_
