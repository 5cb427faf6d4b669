#ifndef ONNXOPT_PASSES_PREPARE_NORMALIZE_H_
#define ONNXOPT_PASSES_PREPARE_NORMALIZE_H_

#include "onnxopt/pass.h"

namespace onnxopt {

// Brings a model into the form that a plan needs, and changes nothing in one that has it:
// - Nodes, values and nested graphs have names that are unique over all scopes.
// - Outside functions there is no Constant node, so the weights are exactly the initializers.
// - Each tensor that a nested graph returns is written by a node of that graph, and returned once.
// - Only the inputs and outputs of graphs have names for their axes.
// - The IR version is 10 or more, since the plan stands in the nodes' metadata.
absl::Status Normalize(Model& model, PassContext& context);

// Exporters give one name to sizes that differ. ONNX Runtime shares the buffers of inner values by
// those names, so what did no harm in the original may in another order, or once an output is
// inner.
void ForgetAxisNames(Value& value);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_PREPARE_NORMALIZE_H_
