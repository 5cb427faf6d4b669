// Resize and Upsample.
#include "runtime/hip/kernels/resample.hip"

#include "ir/ops/resize.h"
#include "runtime/hip/kernels/families.h"
#include "runtime/hip/kernels/nest.h"

namespace onnxopt::hip {
namespace {

// The coordinate transformation of one axis.
ResampleParams::Axis MapAxis(ResizeCoordinates coordinates, const ResizeAxis& axis) {
  const auto last_input = static_cast<float>(axis.input - 1);
  const auto last_output = static_cast<float>(axis.output - 1);
  const auto always = [](float at) { return ResampleParams::Axis{0, 0, 1, at}; };
  switch (coordinates) {
    case ResizeCoordinates::kHalfPixelSymmetric: {
      const float covered = (last_output + 1) / (axis.scale * (last_input + 1));
      return {0.5F, 1, axis.scale, (last_input + 1) / 2 * (1 - covered) - 0.5F};
    }
    case ResizeCoordinates::kPytorchHalfPixel:
      if (axis.output == 1) return always(0);
      [[fallthrough]];
    case ResizeCoordinates::kHalfPixel:
      return {0.5F, 1, axis.scale, -0.5F};
    case ResizeCoordinates::kAlignCorners:
      if (axis.output == 1) return always(0);
      return {0, last_input, last_output, 0};
    case ResizeCoordinates::kAsymmetric:
      return {0, 1, axis.scale, 0};
    case ResizeCoordinates::kTfHalfPixelForNn:
      return {0.5F, 1, axis.scale, 0};
    case ResizeCoordinates::kTfCropAndResize:
      if (axis.output == 1) return always(0.5F * (axis.roi_start + axis.roi_end) * last_input);
      return {0, (axis.roi_end - axis.roi_start) * last_input, last_output,
              axis.roi_start * last_input};
  }
  return always(0);
}

// `spatial` serves where neither the batch nor the channels are resized.
absl::Status Resample(KernelContext& context, const DeviceFunction* function,
                      const DeviceFunction* spatial) {
  ASSIGN_OR_RETURN(Tensor * output, context.Output(0));
  if (output->size() == 0) return absl::OkStatus();
  if (context.input(0).size() == 0) return Invalid("the input has no elements to resize");
  ASSIGN_OR_RETURN(const Resize resize, ReadResize(context));
  ResampleParams params = {
      .cubic_a = resize.cubic_a,
      .extrapolation = resize.extrapolation,
      .extrapolates = resize.coordinates == ResizeCoordinates::kTfCropAndResize,
      .excludes_outside = resize.exclude_outside,
      .input = InputData(context, 0),
      .output = output->mutable_data()};
  const Layout layout = context.node().output()->plan.layout;
  const Axes order = MemoryOrder(output->rank(), layout);
  const Dims strides = LayoutStrides(context.input(0).dims(), context.node().input(0)->plan.layout);
  const Dims output_strides = LayoutStrides(output->dims(), layout);
  Dims dims = output->dims();
  params.channel_axis = -1;
  for (int i = 0; i < std::min(output->rank(), kMaxRank); ++i) {
    const int logical = order[output->rank() - 1 - i];
    const ResizeAxis& axis = resize.axes[logical];
    ResampleParams::Axis& map = params.axes[i] = MapAxis(resize.coordinates, axis);
    map.rounding = static_cast<int>(axis.nearest);
    map.is_kept = axis.scale == 1 && axis.input == axis.output &&
                  (!params.extrapolates || (axis.roi_start == 0 && axis.roi_end == 1));
    map.size = axis.input;
    map.stride = strides[logical];
    map.output_stride = output_strides[logical];
    if (logical < 2 && !map.is_kept) spatial = function;
    if (logical != 1 || !map.is_kept) continue;
    const int length = VectorLength(output->dtype());
    params.channel_axis = i;
    dims[logical] = CeilDiv(axis.input, length);
    const bool is_packed = axis.input % length == 0 && map.stride == 1 && IsAligned(params.input);
    if (layout == Layout::kChannelsLast && !is_packed) spatial = function;
    params.packed_output =
        axis.input % length == 0 && map.output_stride == 1 && IsAligned(params.output);
  }
  ASSIGN_OR_RETURN(params.nest, MakeNest(Permuted(dims, order)));
  return spatial->Launch(GridFor(params.nest.count), params, context.stream());
}

KernelOr CreateResample(const KernelRequest& request) {
  if (request.node.GetInt("antialias", 0) != 0) return Unsupported("the GPU does not antialias");
  const std::string_view mode = request.node.GetString("mode", "nearest");
  const int taps = mode == "nearest" ? 1 : mode == "cubic" ? 4 : 2;
  ASSIGN_OR_RETURN(const std::string type,
                   (taps == 1 ? DeviceType : DeviceFloatType)(request.input_type(0)));
  const auto require = [&](int first, int moving) {
    return request.gpu.Require(
        {.file = "kernels/resample.hip",
         .function =
             Instance("Resample", {type, taps, VectorLength(request.input_type(0)), first, moving}),
         .params = "ResampleParams",
         .min_blocks = taps < 4 ? 3 : 1});
  };
  const DeviceFunction* general = require(0, 0);
  const int moving = request.shapes[*request.node.input(0)].rank() - 2;
  const DeviceFunction* spatial =
      moving >= 1 && moving <= (taps < 4 ? 3 : 2)
          ? require(request.node.output()->plan.layout == Layout::kChannelsLast ? 1 : 0, moving)
          : general;
  return MakeKernel([=](KernelContext& context) { return Resample(context, general, spatial); });
}

}  // namespace

void AddResampleKernels(Registry& registry) {
  registry["Resize"] = registry["Upsample"] = CreateResample;
}

}  // namespace onnxopt::hip
