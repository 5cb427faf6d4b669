// Which nodes `fuse` and `choose-layout` may touch.
#ifndef ONNXOPT_PASSES_FUSION_OWN_KERNELS_H_
#define ONNXOPT_PASSES_FUSION_OWN_KERNELS_H_

#include "onnxopt/graph.h"
#include "passes/targets/target_set.h"

namespace onnxopt {

// Other runtimes' kernels know neither fused calls nor layouts.
inline bool RunsOnOwnKernels(const Node& node, const TargetSet& targets) {
  return node.plan.side == Side::kGpu && targets.primary() != nullptr &&
         targets.runtime() == TargetRuntime::kOnnxOpt &&
         node.plan.target == targets.primary()->name();
}

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_FUSION_OWN_KERNELS_H_
