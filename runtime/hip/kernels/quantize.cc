// QuantizeLinear, DequantizeLinear and DynamicQuantizeLinear.
#include "runtime/hip/kernels/quantize.hip"

#include "ir/ops/elementwise.h"
#include "runtime/hip/kernels/families.h"
#include "runtime/hip/kernels/nest.h"

namespace onnxopt::hip {
namespace {

constexpr char kQuantizeFile[] = "kernels/quantize.hip";

absl::Status Convert(KernelContext& context, const DeviceFunction& function) {
  ASSIGN_OR_RETURN(Tensor * output, context.Output(0));
  if (output->size() == 0) return absl::OkStatus();
  const Tensor& scale = context.input(1);
  if (context.has_input(2) && context.input(2).size() != scale.size()) {
    return Invalid("the zero point and the scale must have one shape");
  }
  ASSIGN_OR_RETURN(const Quantization q,
                   ReadQuantization(context.node(), output->dims(), scale.dims()));
  const QuantizeParams params = {output->size(),        MakeDivisor(q.extent), MakeDivisor(q.inner),
                                 MakeDivisor(q.block),  q.outer_stride,        q.extent_stride,
                                 q.inner_stride,        InputData(context, 0), scale.data(),
                                 InputData(context, 2), output->mutable_data()};
  return function.Launch(GridFor(params.count), params, context.stream());
}

absl::StatusOr<std::string> StoredType(DType dtype) {
  if (dtype == DType::kInt4) return "Nibble<true>";
  if (dtype == DType::kUint4) return "Nibble<false>";
  return DeviceType(dtype);
}

KernelOr CreateConvert(const KernelRequest& request) {
  if (request.node.GetInt("precision", 0) != 0) {
    return Unsupported("the GPU divides in the scale's own precision");
  }
  ASSIGN_OR_RETURN(const std::string from, StoredType(request.input_type(0)));
  ASSIGN_OR_RETURN(const std::string scale, DeviceFloatType(request.input_type(1)));
  ASSIGN_OR_RETURN(const std::string to, StoredType(request.output_type()));
  const char* name = request.node.op == "QuantizeLinear" ? "Quantize" : "Dequantize";
  return MakeKernel(request.gpu,
                    {kQuantizeFile, Instance(name, {from, scale, to}), "QuantizeParams"}, Convert);
}

KernelOr CreateDynamic(const KernelRequest& request) {
  constexpr int kThreads = 1024;
  static constexpr int64_t kShare = 8 * kThreads;  // The elements of one block, if there are few.
  static constexpr int64_t kMostShares = 256;
  if (request.input_type(0) != DType::kFloat32) return Unsupported("the input must be float");
  const DeviceFunction* choose =
      request.gpu.Require({kQuantizeFile, "ChooseScale", "ChooseScaleParams", "", kThreads});
  const DeviceFunction* quantize =
      request.gpu.Require({kQuantizeFile, "Quantize<float, float, U8>", "QuantizeParams"});
  return MakeKernel([=](KernelContext& context) -> absl::Status {
    const Tensor& input = context.input(0);
    ASSIGN_OR_RETURN(void* output, OutputData(context, 0));
    ASSIGN_OR_RETURN(void* scale, OutputData(context, 1));
    ASSIGN_OR_RETURN(void* zero_point, OutputData(context, 2));
    if (!context.has_output(0) || scale == nullptr || zero_point == nullptr)
      return Invalid("it must have all three outputs");
    ChooseScaleParams first = {input.size(), input.data<float>(), static_cast<float*>(scale),
                               static_cast<U8*>(zero_point)};
    // The result has room for the ranges of many blocks, and is not written until they are used.
    const int64_t blocks = std::min(input.size() / kShare, kMostShares);
    if (blocks > 2 && IsAligned(output)) {
      first.ranges = static_cast<float*>(output);
      RETURN_IF_ERROR(choose->Launch({.x = blocks, .threads = kThreads}, first, context.stream()));
      first.count = 2 * blocks;
      first.input = std::exchange(first.ranges, nullptr);
    }
    RETURN_IF_ERROR(choose->Launch({.threads = kThreads}, first, context.stream()));
    const QuantizeParams second = {.count = input.size(),
                                   .input = input.data(),
                                   .scale = scale,
                                   .zero_point = zero_point,
                                   .output = output};
    return quantize->Launch(GridFor(input.size()), second, context.stream());
  });
}

}  // namespace

void AddQuantizeKernels(Registry& registry) {
  registry["DequantizeLinear"] = registry["QuantizeLinear"] = CreateConvert;
  registry["com.microsoft::DequantizeLinear"] = registry["com.microsoft::QuantizeLinear"] =
      CreateConvert;
  registry["DynamicQuantizeLinear"] = CreateDynamic;
}

}  // namespace onnxopt::hip
