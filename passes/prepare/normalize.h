#ifndef ONNXOPT_PASSES_PREPARE_NORMALIZE_H_
#define ONNXOPT_PASSES_PREPARE_NORMALIZE_H_

#include "onnxopt/pass.h"

namespace onnxopt {

// Normalize, and the IR version becomes 10 or more, since the plan stands in the nodes' metadata.
absl::Status NormalizeForPlan(Model& model, PassContext& context);

// Exporters give one name to sizes that differ. ONNX Runtime shares the buffers of inner values by
// those names, so what did no harm in the original may in another order, or once an output is
// inner.
void ForgetAxisNames(Value& value);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_PREPARE_NORMALIZE_H_
