// MaxPool, AveragePool and LpPool.
#include "runtime/hip/kernels/pool.hip"

#include "ir/ops/window.h"
#include "runtime/hip/kernels/families.h"
#include "runtime/hip/kernels/nest.h"

namespace onnxopt::hip {
namespace {

constexpr int kAxes = 3;

absl::Status Pool(KernelContext& context, const DeviceFunction& scalar,
                  const DeviceFunction* vector) {
  const Node& node = context.node();
  const Tensor& input = context.input(0);
  PoolParams params = {.counts_padding = node.GetInt("count_include_pad", 0) != 0,
                       .column_major_indices = node.GetInt("storage_order", 0) != 0,
                       .power = static_cast<float>(node.GetInt("p", 2)),
                       .input = input.data()};
  ASSIGN_OR_RETURN(Tensor * output, context.Output(0));
  ASSIGN_OR_RETURN(void* indices, OutputData(context, 1));
  if (output->size() == 0) return absl::OkStatus();
  if (input.size() == 0) return Invalid("the input has no elements to pool");
  params.output = output->mutable_data();
  params.indices = static_cast<Index*>(indices);
  ASSIGN_OR_RETURN(const Window window, ReadWindow(node, input.dims()));
  for (PoolParams::Axis& axis : params.axes) axis = {MakeDivisor(1), 1, 1, 1, 0, 0};
  for (int i = 0; i < window.rank(); ++i) {
    params.axes[kAxes - window.rank() + i] = {
        MakeDivisor(window.output[i]), window.input[i],      window.strides[i],
        window.dilations[i],           window.pads_begin[i], window.pads_end[i]};
  }
  const int64_t lanes = node.input(0)->plan.layout == Layout::kChannelsLast ? input.dims()[1] : 1;
  int length = VectorLength(input.dtype());
  if (vector == nullptr || lanes % length != 0 || !IsAligned(params.input) ||
      !IsAligned(params.output)) {
    length = 1;
  }
  params.vectors = MakeDivisor(lanes / length);
  params.count = output->size() / length;
  return (length == 1 ? scalar : *vector).Launch(GridFor(params.count), params, context.stream());
}

KernelOr CreatePool(const KernelRequest& request) {
  const Node& node = request.node;
  const DType dtype = request.input_type(0);
  ASSIGN_OR_RETURN(const std::string type,
                   (node.Is("MaxPool") ? DeviceType : DeviceFloatType)(dtype));
  const absl::Span<const int64_t> shape = node.GetInts("kernel_shape");
  if (shape.empty() || shape.size() > kAxes)
    return Unsupported("the GPU pools over one to three axes");
  const Layout layout = node.input(0)->plan.layout;
  if (node.output()->plan.layout != layout ||
      (node.output(1) != nullptr && layout != Layout::kRowMajor)) {
    return Unsupported("pooling keeps its input's layout, and gives indices only when row-major");
  }
  Dims taps(kAxes - shape.size(), 1);
  taps.insert(taps.end(), shape.begin(), shape.end());
  const char* kind = node.Is("AveragePool")      ? "PoolKind::kAverage"
                     : node.Is("LpPool")         ? "PoolKind::kNorm"
                     : node.output(1) != nullptr ? "PoolKind::kMaxWithIndices"
                                                 : "PoolKind::kMax";
  const auto require = [&](int length) {
    return request.gpu.Require({"kernels/pool.hip",
                                Instance("Pool", {type, kind, taps[0], taps[1], taps[2], length}),
                                "PoolParams"});
  };
  const DeviceFunction* scalar = require(1);
  const DeviceFunction* vector =
      layout == Layout::kChannelsLast ? require(VectorLength(dtype)) : nullptr;
  return MakeKernel([=](KernelContext& context) { return Pool(context, *scalar, vector); });
}

}  // namespace

void AddPoolKernels(Registry& registry) {
  registry["AveragePool"] = registry["LpPool"] = registry["MaxPool"] = CreatePool;
}

}  // namespace onnxopt::hip
