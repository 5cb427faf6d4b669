// GridSample and RoiAlign.
#include "runtime/hip/kernels/sampling.hip"

#include "runtime/hip/kernels/families.h"
#include "runtime/hip/kernels/nest.h"

namespace onnxopt::hip {
namespace {

absl::Status SampleGrid(KernelContext& context, const DeviceFunction& function) {
  ASSIGN_OR_RETURN(Tensor * output, context.Output(0));
  const Dims& dims = context.input(0).dims();
  const Dims& grid = context.input(1).dims();
  const int rank = context.input(0).rank() - 2;
  if (rank < 1 || rank > kMaxGridRank || grid.size() != dims.size() || grid[0] != dims[0] ||
      grid.back() != rank) {
    return Invalid("its grid needs one coordinate for each spatial axis of each sample");
  }
  if (output->size() == 0) return absl::OkStatus();
  const bool corners = context.node().GetInt("align_corners", 0) != 0;
  const std::string_view padding = context.node().GetString("padding_mode", "zeros");
  const Outside mirror = corners ? Outside::kMirrorAtCenter : Outside::kMirrorAtEdge;
  GridSampleParams params = {.count = output->size(),
                             .points = MakeDivisor(SplitAround(output->dims(), 1).inner),
                             .channels = MakeDivisor(dims[1]),
                             .pixels = SplitAround(dims, 1).inner,
                             .rank = rank,
                             .outside = padding == "zeros"    ? Outside::kZeros
                                        : padding == "border" ? Outside::kBorder
                                                              : mirror,
                             .aligns_corners = corners,
                             .input = InputData(context, 0),
                             .grid = InputData(context, 1),
                             .output = output->mutable_data()};
  std::copy_n(dims.rbegin(), rank, params.sizes);
  return function.Launch(GridFor(params.count), params, context.stream());
}

KernelOr CreateGridSample(const KernelRequest& request) {
  const std::string_view mode = request.node.GetString("mode", "linear");
  const int taps = mode == "nearest" ? 1 : mode.ends_with("cubic") ? 4 : 2;
  ASSIGN_OR_RETURN(const std::string type, DeviceFloatType(request.input_type(0)));
  ASSIGN_OR_RETURN(const std::string grid, DeviceFloatType(request.input_type(1)));
  return MakeKernel(
      request.gpu,
      {"kernels/sampling.hip", Instance("GridSample", {type, grid, taps}), "GridSampleParams"},
      SampleGrid);
}

absl::Status AlignRegions(KernelContext& context, const DeviceFunction& function) {
  const Node& node = context.node();
  ASSIGN_OR_RETURN(Tensor * output, context.Output(0));
  const Dims& image = context.input(0).dims();
  const Dims& dims = output->dims();
  if (image.size() != 4 || context.input(1).size() != 4 * dims[0] ||
      context.input(2).size() != dims[0]) {
    return Invalid("it needs images of rank 4, and four corners and an index for each region");
  }
  const RoiAlignParams params = {
      .count = output->size(),
      .bins_across = MakeDivisor(dims[3]),
      .bins_down = MakeDivisor(dims[2]),
      .channels = MakeDivisor(dims[1]),
      .images = image[0],
      .height = image[2],
      .width = image[3],
      .scale = node.GetFloat("spatial_scale", 1),
      .samples =
          static_cast<int>(std::clamp<int64_t>(node.GetInt("sampling_ratio", 0), 0, 1 << 30)),
      .shifted = node.GetString("coordinate_transformation_mode",
                                node.opset() < 16 ? "" : "half_pixel") == "half_pixel",
      .averages = node.GetString("mode", "avg") == "avg",
      .input = InputData(context, 0),
      .regions = InputData(context, 1),
      .owners = static_cast<const Index*>(InputData(context, 2)),
      .output = output->mutable_data(),
      .fault = MakeFault(context)};
  return function.Launch(GridFor(params.count), params, context.stream());
}

KernelOr CreateRoiAlign(const KernelRequest& request) {
  ASSIGN_OR_RETURN(const std::string type, DeviceFloatType(request.input_type(0)));
  return MakeKernel(request.gpu,
                    {"kernels/sampling.hip", Instance("RoiAlign", {type}), "RoiAlignParams"},
                    AlignRegions);
}

}  // namespace

void AddSamplingKernels(Registry& registry) {
  registry["GridSample"] = CreateGridSample;
  registry["RoiAlign"] = CreateRoiAlign;
}

}  // namespace onnxopt::hip
