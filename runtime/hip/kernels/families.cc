#include "runtime/hip/kernels/families.h"

#include "onnxopt/op.h"
#include "passes/targets/target_table.h"

namespace onnxopt::hip {
namespace {

Registry AllKernels() {
  Registry registry;
  // General kernels.
  AddElementwiseKernels(registry);
  AddGenerateKernels(registry);
  AddIndexingKernels(registry);
  AddMovementKernels(registry);
  AddNormalizeKernels(registry);
  AddPoolKernels(registry);
  AddQuantizeKernels(registry);
  AddRecurrentKernels(registry);
  AddReduceKernels(registry);
  AddResampleKernels(registry);
  AddRotaryKernels(registry);
  AddSamplingKernels(registry);
  AddTopKKernels(registry);
  AddWriteRowsKernels(registry);

  // Matrix products, convolutions and attention.
  AddAttentionKernels(registry);
  AddConvKernels(registry);
  AddMatMulKernels(registry);
  return registry;
}

}  // namespace

KernelOr CreateGpuKernel(const KernelRequest& request) {
  static const Registry kRegistry = AllKernels();
  const Node& node = request.node;
  std::string key(node.domain == kPlanDomain ? PlanOpOf(node) : node.op);
  if (!node.domain.empty()) key = absl::StrCat(node.domain, "::", key);
  const OpDef* def = FindOp(node);
  const auto entry = kRegistry.find(def != nullptr && def->expression ? kAnyExpression : key);
  if (entry == kRegistry.end()) return Unsupported("there is no GPU kernel for ", key);
  return entry->second(request);
}

}  // namespace onnxopt::hip
