// RotaryEmbedding.
#include "runtime/hip/kernels/rotary.hip"

#include "runtime/hip/kernels/families.h"
#include "runtime/hip/kernels/nest.h"

namespace onnxopt::hip {
namespace {

absl::Status Rotary(KernelContext& context, const DeviceFunction& function) {
  const Node& node = context.node();
  ASSIGN_OR_RETURN(Tensor * output, context.Output(0));
  if (output->size() == 0) return absl::OkStatus();
  Dims dims = output->dims();
  const bool heads_are_inner = dims.size() == 3;
  if (const int64_t heads = node.GetInt("num_heads", 0);
      heads_are_inner && heads > 0 && dims[2] % heads == 0) {
    dims = {dims[0], dims[1], heads, dims[2] / heads};
  }
  if (dims.size() != 4)
    return Invalid("the input must have four axes, or three and a num_heads that divides the last");
  const int64_t rotated = node.GetInt("rotary_embedding_dim", 0);
  const int64_t pairs = (rotated != 0 ? rotated : dims[3]) / 2;
  const int64_t tokens = dims[0] * dims[heads_are_inner ? 1 : 2];
  const Tensor& cosines = context.input(1);
  if (pairs <= 0 || pairs > dims[3] / 2 || cosines.rank() < 2 || cosines.dims().back() != pairs ||
      context.input(2).dims() != cosines.dims() ||
      (context.has_input(3) ? context.input(3).size() : cosines.size() / pairs) != tokens) {
    return Invalid("the tables must have ", pairs, " columns, and each of the ", tokens,
                   " tokens a row or a position");
  }
  const RotaryParams params = {output->size(),
                               MakeDivisor(dims[3]),
                               MakeDivisor(dims[2]),
                               MakeDivisor(dims[1]),
                               heads_are_inner,
                               node.GetInt("interleaved", 0) != 0,
                               pairs,
                               cosines.size() / pairs,
                               InputData(context, 0),
                               cosines.data(),
                               InputData(context, 2),
                               static_cast<const Index*>(InputData(context, 3)),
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

void AddRotaryKernels(Registry& registry) { registry["RotaryEmbedding"] = CreateRotary; }

}  // namespace onnxopt::hip
