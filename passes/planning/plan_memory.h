#ifndef ONNXOPT_PASSES_PLANNING_PLAN_MEMORY_H_
#define ONNXOPT_PASSES_PLANNING_PLAN_MEMORY_H_

#include "onnxopt/pass.h"
#include "passes/planning/binding.h"

namespace onnxopt {

// What the pass plan-memory does to a scheduled model.
absl::Status PlanBuffers(Model& model, PassContext& context, Binder::Effort effort);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_PLANNING_PLAN_MEMORY_H_
