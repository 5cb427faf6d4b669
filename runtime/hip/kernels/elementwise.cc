// Elementwise operators, alone or in a chain. The kernel walks the first result in the order of its
// memory.
#include <numeric>

#include "passes/fusion/views.h"
#include "passes/targets/target_table.h"
#include "runtime/hip/kernels/expression.h"
#include "runtime/hip/kernels/families.h"

namespace onnxopt::hip {
namespace {

KernelOr CreateElementwise(const KernelRequest& request) {
  const Node& node = request.node;
  if (node.Is("BatchNormalization") &&
      (node.GetInt("training_mode", 0) != 0 || node.GetInt("spatial", 1) == 0 ||
       node.output(1) != nullptr)) {
    return Unsupported("the GPU normalises batches only for inference, by channel");
  }
  Chain chain = {"Chain", std::vector<int>(FusedKindOf(node) ? node.num_outputs() : 1)};
  std::iota(chain.outputs.begin(), chain.outputs.end(), 0);
  const int rank = std::max(request.shapes[*node.output()].rank(), 0);
  ASSIGN_OR_RETURN(const GeneratedKernel kernel,
                   GeneratedKernel::Create(request, {chain},
                                           {"kernels/elementwise.hip", "Elementwise<Chain", "U8", 1,
                                            MemoryOrder(rank, node.output()->plan.layout)}));
  return MakeKernel([kernel](KernelContext& context) -> absl::Status {
    for (int slot = context.node().num_outputs(); slot-- > 1;) {
      RETURN_IF_ERROR(OutputData(context, slot).status());
    }
    ASSIGN_OR_RETURN(const Tensor* output, context.Output(0));
    if (output->size() == 0) return absl::OkStatus();
    const Axes order = MemoryOrder(output->rank(), context.node().output()->plan.layout);
    return kernel.Launch(context, order, true,
                         [&](MappedLaunch& launch, const DeviceFunction& function) {
                           return launch.Start(function, GridFor(launch.positions / launch.length),
                                               U8{}, context.stream());
                         });
  });
}

}  // namespace

void AddElementwiseKernels(Registry& registry) {
  registry[kAnyExpression] = CreateElementwise;
  registry["onnxopt::FusedElementwise"] = CreateElementwise;
}

}  // namespace onnxopt::hip
