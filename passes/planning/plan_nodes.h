#ifndef ONNXOPT_PASSES_PLANNING_PLAN_NODES_H_
#define ONNXOPT_PASSES_PLANNING_PLAN_NODES_H_

#include <string>
#include <string_view>

#include "onnxopt/graph.h"

namespace onnxopt {

// Defines `op` of the domain "onnxopt" as a model-local function around Identity, unless the model
// has it already. That is how any other runtime executes a copy, a HostWait or a Relayout.
// Returns the overload that a node must call to hand on elements of `dtype`.
std::string EnsureIdentityFunction(Model& model, std::string_view op,
                                   DType dtype = DType::kUndefined);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_PLANNING_PLAN_NODES_H_
