// ConstantOfShape, Range, OneHot and Trilu.
#include "runtime/hip/kernels/generate.hip"

#include "runtime/hip/kernels/families.h"
#include "runtime/hip/kernels/nest.h"

namespace onnxopt::hip {
namespace {

constexpr char kGenerateFile[] = "kernels/generate.hip";

absl::Status Fill(KernelContext& context, const DeviceFunction& function) {
  ASSIGN_OR_RETURN(Tensor * output, context.Output(0));
  FillParams params = {.to = output->mutable_data(),
                       .width = WordBytes({output->byte_size()}, {output->data()})};
  params.count = output->byte_size() / params.width;
  if (const auto* value = context.node().Get<Tensor>("value")) {
    ASSIGN_OR_RETURN(const Scalar scalar, MakeScalar(*value));
    for (int bit = 0; bit < 64; bit += BitWidth(value->dtype()))
      params.pattern |= scalar.bits << bit;
  }
  return function.Launch(GridFor(params.count), params, context.stream());
}

KernelOr CreateFill(const KernelRequest& request) {
  RETURN_IF_ERROR(DeviceBitsType(request.output_type()).status());
  return MakeKernel(request.gpu, {kGenerateFile, "Fill", "FillParams"}, Fill);
}

absl::Status Range(KernelContext& context, const DeviceFunction& function) {
  ASSIGN_OR_RETURN(Tensor * output, context.Output(0));
  RangeParams params = {.to = output->mutable_data(), .count = output->size()};
  ASSIGN_OR_RETURN(params.start, MakeScalar(context.input(0)));
  ASSIGN_OR_RETURN(params.delta, MakeScalar(context.input(2)));
  return function.Launch(GridFor(params.count), params, context.stream());
}

KernelOr CreateRange(const KernelRequest& request) {
  ASSIGN_OR_RETURN(const std::string type, DeviceType(request.output_type()));
  return MakeKernel(request.gpu, {kGenerateFile, Instance("Range", {type}), "RangeParams"}, Range);
}

absl::Status OneHot(KernelContext& context, const DeviceFunction& function) {
  ASSIGN_OR_RETURN(Tensor * output, context.Output(0));
  ASSIGN_OR_RETURN(const int axis, ReadAxis(context.node(), output->rank(), -1));
  const AxisSplit split = SplitAround(output->dims(), axis);
  OneHotParams params = {output->mutable_data(), output->size(), MakeDivisor(split.extent),
                         MakeDivisor(split.inner), InputData(context, 0)};
  ASSIGN_OR_RETURN(params.off, MakeScalar(context.input(2), 0));
  ASSIGN_OR_RETURN(params.on, MakeScalar(context.input(2), 1));
  return function.Launch(GridFor(params.count), params, context.stream());
}

KernelOr CreateOneHot(const KernelRequest& request) {
  ASSIGN_OR_RETURN(const std::string indices, DeviceType(request.input_type(0)));
  ASSIGN_OR_RETURN(const std::string type, DeviceBitsType(request.output_type()));
  return MakeKernel(request.gpu,
                    {kGenerateFile, Instance("OneHot", {type, indices}), "OneHotParams"}, OneHot);
}

absl::Status Triangle(KernelContext& context, const DeviceFunction& function) {
  ASSIGN_OR_RETURN(Tensor * output, context.Output(0));
  if (output->rank() < 2) return Invalid("the input must have at least two axes");
  TriangleParams params = {.to = output->mutable_data(),
                           .from = InputData(context, 0),
                           .count = output->size(),
                           .rows = MakeDivisor(output->dims()[output->rank() - 2]),
                           .columns = MakeDivisor(output->dims().back()),
                           .upper = context.node().GetInt("upper", 1) != 0};
  if (context.has_input(1)) {
    ASSIGN_OR_RETURN(params.diagonal, MakeScalar(context.input(1)));
  }
  return function.Launch(GridFor(params.count), params, context.stream());
}

KernelOr CreateTriangle(const KernelRequest& request) {
  ASSIGN_OR_RETURN(const std::string type, DeviceBitsType(request.input_type(0)));
  return MakeKernel(request.gpu, {kGenerateFile, Instance("Triangle", {type}), "TriangleParams"},
                    Triangle);
}

}  // namespace

void AddGenerateKernels(Registry& registry) {
  registry["ConstantOfShape"] = CreateFill;
  registry["OneHot"] = CreateOneHot;
  registry["Range"] = CreateRange;
  registry["Trilu"] = CreateTriangle;
}

}  // namespace onnxopt::hip
