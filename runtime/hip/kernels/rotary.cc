// RotaryEmbedding.
#include "runtime/hip/kernels/rotary.hip"

#include "ir/ops/rotary.h"
#include "runtime/hip/kernels/families.h"
#include "runtime/hip/kernels/nest.h"

namespace onnxopt::hip {
namespace {

absl::Status Rotary(KernelContext& context, const DeviceFunction& function) {
  ASSIGN_OR_RETURN(Tensor * output, context.Output(0));
  if (output->size() == 0) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Rotation r, ReadRotation(context));
  const RotaryParams params = {output->size(),
                               MakeDivisor(r.size),
                               MakeDivisor(r.packed ? r.heads : r.length),
                               MakeDivisor(r.packed ? r.length : r.heads),
                               r.packed,
                               r.interleaved,
                               r.pairs,
                               r.rows,
                               r.sample_step,
                               r.token_step,
                               r.counts_on,
                               InputData(context, 0),
                               InputData(context, r.cosines_slot),
                               InputData(context, r.cosines_slot + 1),
                               static_cast<const Index*>(InputData(context, r.positions_slot)),
                               output->mutable_data(),
                               MakeFault(context)};
  return function.Launch(GridFor(params.count), params, context.stream());
}

KernelOr CreateRotary(const KernelRequest& request) {
  ASSIGN_OR_RETURN(const std::string type, DeviceFloatType(request.input_type(0)));
  return MakeKernel(request.gpu, {"kernels/rotary.hip", Instance("Rotary", {type}), "RotaryParams"},
                    Rotary);
}

}  // namespace

void AddRotaryKernels(Registry& registry) {
  registry["RotaryEmbedding"] = registry["com.microsoft::RotaryEmbedding"] = CreateRotary;
}

}  // namespace onnxopt::hip
