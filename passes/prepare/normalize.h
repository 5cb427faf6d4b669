#ifndef ONNXOPT_PASSES_PREPARE_NORMALIZE_H_
#define ONNXOPT_PASSES_PREPARE_NORMALIZE_H_

#include "onnxopt/pass.h"

namespace onnxopt {

// Normalize, and the IR version becomes 10 or more, since the plan stands in the nodes' metadata.
absl::Status NormalizeForPlan(Model& model, PassContext& context);

// To 4 at least. Up to IR 3 an initializer had to be an input too. From IR 4 on that would make it
// overridable, so it is no input any more.
void RaiseIrVersion(Model& model);

// Exporters give one name to sizes that differ. ONNX Runtime shares the buffers of inner values by
// those names, so what did no harm in the original may in another order, or once an output is
// inner.
void ForgetAxisNames(Value& value);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_PREPARE_NORMALIZE_H_
