#include "runtime/hip/kernels/top_k.hip"

#include "ir/ops/reduce.h"
#include "runtime/hip/kernels/families.h"
#include "runtime/hip/kernels/nest.h"

namespace onnxopt::hip {
namespace {

absl::Status Select(KernelContext& context, const DeviceFunction& function) {
  ASSIGN_OR_RETURN(const TopK top, ReadTopK(context));
  ASSIGN_OR_RETURN(void* values, OutputData(context, 0));
  ASSIGN_OR_RETURN(void* indices, OutputData(context, 1));
  const auto [outer, extent, inner] = SplitAround(context.input(0).dims(), top.axis);
  if (top.k == 0) return absl::OkStatus();
  if (extent > INT32_MAX - (1 << 16))
    return Unsupported("an axis of ", extent, " is too long for the GPU; pin the node to the CPU");
  const TopParams params = {outer * inner,
                            MakeDivisor(inner),
                            static_cast<int>(extent),
                            static_cast<int>(top.k),
                            top.largest,
                            InputData(context, 0),
                            values,
                            static_cast<Index*>(indices)};
  Grid grid = GridFor(params.lines, 1);
  grid.threads = kTopThreads;
  return function.Launch(grid, params, context.stream());
}

KernelOr CreateTopK(const KernelRequest& request) {
  const DType dtype = request.input_type(0);
  if (BitWidth(dtype) > 32) return Unsupported("the GPU selects among numbers of up to 32 bits");
  ASSIGN_OR_RETURN(const std::string type, DeviceType(dtype));
  return MakeKernel(request.gpu,
                    {"kernels/top_k.hip", Instance("TopK", {type}), "TopParams", "", kTopThreads},
                    Select);
}

}  // namespace

void AddTopKKernels(Registry& registry) { registry["TopK"] = CreateTopK; }

}  // namespace onnxopt::hip
