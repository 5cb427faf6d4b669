// QuantizeLinear, DequantizeLinear, DynamicQuantizeLinear and MatMulInteger.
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
  const char* name = request.node.Is("QuantizeLinear") ? "Quantize" : "Dequantize";
  return MakeKernel(request.gpu,
                    {kQuantizeFile, Instance(name, {from, scale, to}), "QuantizeParams"}, Convert);
}

KernelOr CreateDynamic(const KernelRequest& request) {
  constexpr int kThreads = 1024;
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
    if (scale == nullptr || zero_point == nullptr) return Invalid("it must have all three outputs");
    const ChooseScaleParams first = {input.size(), input.data<float>(), static_cast<float*>(scale),
                                     static_cast<U8*>(zero_point)};
    RETURN_IF_ERROR(choose->Launch({.threads = kThreads}, first, context.stream()));
    const QuantizeParams second = {.count = input.size(),
                                   .input = input.data(),
                                   .scale = scale,
                                   .zero_point = zero_point,
                                   .output = output};
    return quantize->Launch(GridFor(input.size()), second, context.stream());
  });
}

// `dims` has two axes at least. `line` is the axis of its matrices along which zero points vary.
// Appends the strides of the data and of the zero points along `batches`.
absl::StatusOr<IntegerProductParams::Factor> ReadFactor(const KernelContext& context, int slot,
                                                        const Dims& dims, const Dims& batches,
                                                        int line, std::vector<Dims>& strides) {
  Dims full = batches;
  full.insert(full.end(), dims.end() - 2, dims.end());
  strides.push_back(BroadcastStrides(dims, full));
  strides.back().resize(batches.size());
  Dims zero_dims = context.has_input(slot + 2) ? context.input(slot + 2).dims() : Dims();
  if (zero_dims.size() == 1 && line == 0) zero_dims.push_back(1);
  full[batches.size() + 1 - line] = 1;
  if (const absl::StatusOr<Dims> both = BroadcastDims(zero_dims, full);
      !both.ok() || *both != full) {
    return Invalid("input ", slot + 2, " must hold one zero point, or one for each ",
                   line == 0 ? "row" : "column");
  }
  strides.push_back(BroadcastStrides(zero_dims, full));
  const int64_t zero_step = strides.back()[batches.size() + line];
  strides.back().resize(batches.size());
  return IntegerProductParams::Factor{.data = InputData(context, slot),
                                      .zero_point = InputData(context, slot + 2),
                                      .zero_step = zero_step};
}

absl::Status IntegerProduct(KernelContext& context, const DeviceFunction& function) {
  ASSIGN_OR_RETURN(Tensor * output, context.Output(0));
  if (output->size() == 0) return absl::OkStatus();
  Dims a = context.input(0).dims();
  Dims b = context.input(1).dims();
  if (a.size() == 1) a.insert(a.begin(), 1);
  if (b.size() == 1) b.push_back(1);
  ASSIGN_OR_RETURN(const Dims batches, BroadcastDims(absl::MakeSpan(a).first(a.size() - 2),
                                                     absl::MakeSpan(b).first(b.size() - 2)));
  IntegerProductParams whole = {.rows = a[a.size() - 2],
                                .columns = b.back(),
                                .depth = a.back(),
                                .output = output->mutable_data<int>()};
  whole.row_tiles = MakeDivisor(CeilDiv(whole.rows, kIntegerTile));
  whole.column_tiles = MakeDivisor(CeilDiv(whole.columns, kIntegerTile));
  std::vector<Dims> strides = {RowMajorStrides(batches)};
  ASSIGN_OR_RETURN(whole.a, ReadFactor(context, 0, a, batches, 0, strides));
  ASSIGN_OR_RETURN(whole.b, ReadFactor(context, 1, b, batches, 1, strides));
  const auto launch = [&](const LoopNest& loops, const Dims& at) -> absl::Status {
    IntegerProductParams params = whole;
    ASSIGN_OR_RETURN(params.batches, MakeNest(loops.dims));
    params.output += at[0] * params.rows * params.columns;
    for (const auto& [factor, k] : {std::pair(&params.a, 1), std::pair(&params.b, 3)}) {
      *factor = {static_cast<const char*>(factor->data) + at[k], MakeStrides(loops.strides[k]),
                 static_cast<const char*>(factor->zero_point) + at[k + 1],
                 MakeStrides(loops.strides[k + 1]), factor->zero_step};
    }
    return function.LaunchInPieces(
        {.x = params.batches.count * params.row_tiles.value * params.column_tiles.value}, params,
        context.stream());
  };
  return ForEachInnerNest(Coalesce(batches, strides), launch);
}

KernelOr CreateIntegerProduct(const KernelRequest& request) {
  ASSIGN_OR_RETURN(const std::string a, DeviceType(request.input_type(0)));
  ASSIGN_OR_RETURN(const std::string b, DeviceType(request.input_type(1)));
  return MakeKernel(request.gpu,
                    {kQuantizeFile, Instance("IntegerProduct", {a, b}), "IntegerProductParams"},
                    IntegerProduct);
}

}  // namespace

void AddQuantizeKernels(Registry& registry) {
  registry["DequantizeLinear"] = registry["QuantizeLinear"] = CreateConvert;
  registry["DynamicQuantizeLinear"] = CreateDynamic;
  registry["MatMulInteger"] = CreateIntegerProduct;
}

}  // namespace onnxopt::hip
