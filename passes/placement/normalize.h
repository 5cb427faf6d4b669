#ifndef ONNXOPT_PASSES_PLACEMENT_NORMALIZE_H_
#define ONNXOPT_PASSES_PLACEMENT_NORMALIZE_H_

#include "onnxopt/pass.h"

namespace onnxopt {

// Brings a model into the form that a plan needs, and changes nothing in one that has it:
// - Nodes, values and nested graphs have names that are unique over all scopes.
// - Outside functions there is no Constant node, so the weights are exactly the initializers.
// - Each tensor that a nested graph returns is written by a node of that graph, and returned once.
// - The IR version is 10 or more, since the plan stands in the nodes' metadata.
absl::Status Normalize(Model& model, PassContext& context);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_PLACEMENT_NORMALIZE_H_
