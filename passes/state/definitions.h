// The functions that define the operators of state to other runtimes.
#ifndef ONNXOPT_PASSES_STATE_DEFINITIONS_H_
#define ONNXOPT_PASSES_STATE_DEFINITIONS_H_

#include "absl/status/status.h"
#include "onnxopt/pass.h"

namespace onnxopt {

// Has each such node call a function that holds its expansion.
absl::Status DefineStateOps(Model& model, PassContext& context);
// Takes the functions away again.
void UndefineStateOps(Model& model);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_STATE_DEFINITIONS_H_
