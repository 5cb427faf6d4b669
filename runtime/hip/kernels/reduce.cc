// Reduce*, ArgMax, ArgMin, global pooling, CumSum and CumProd.
#include "ir/ops/reduce.h"

#include <bit>
#include <numeric>

#include "runtime/hip/kernels/families.h"
#include "runtime/hip/kernels/nest.h"
#include "runtime/hip/kernels/reduce.hip"

namespace onnxopt::hip {
namespace {

constexpr char kReduceFile[] = "kernels/reduce.hip";

absl::StatusOr<Axes> ReducedAxes(const KernelContext& context) {
  if (context.node().op.starts_with("Global")) {
    Axes axes(std::max(context.input(0).rank() - 2, 0));
    std::iota(axes.begin(), axes.end(), 2);
    return axes;
  }
  ASSIGN_OR_RETURN(Reduction reduction, ReadReduction(context));
  return std::move(reduction.axes);
}

absl::Status FillNest(const Dims& dims, const Dims& strides, const Axes& axes, Nest& nest,
                      Strides& nest_strides) {
  const LoopNest loops = Coalesce(Permuted(dims, axes), {Permuted(strides, axes)});
  ASSIGN_OR_RETURN(nest, MakeNest(loops.dims));
  nest_strides = MakeStrides(loops.strides[0]);
  return absl::OkStatus();
}

constexpr int64_t kPerThread = 4;  // The reads that a thread has in flight.

// Neighbouring threads read neighbouring elements, whether those are kept or reduced.
void ChooseTeam(ReduceParams& params, int lanes) {
  const int wanted = static_cast<int>(std::bit_ceil<uint64_t>(
      std::min<int64_t>(CeilDiv(params.reduced.count, kPerThread), kBlockThreads)));
  params.team_is_adjacent = params.reduced_strides.at[0] == 1 || params.kept.dims[0].value < 8;
  params.team = params.team_is_adjacent ? wanted : std::min(wanted, kBlockThreads / lanes);
  // With this many outputs the GPU is busy anyway, and a smaller team has less to exchange.
  if (params.kept.count >= (params.team_is_adjacent ? 1 << 13 : 1 << 18)) {
    params.team = std::min(params.team, params.team_is_adjacent ? lanes : 1);
  }
}

absl::Status Reduce(KernelContext& context, const DeviceFunction& function) {
  ASSIGN_OR_RETURN(Tensor * output, context.Output(0));
  if (output->size() == 0) return absl::OkStatus();
  const Tensor& input = context.input(0);
  if (input.size() == 0 && context.node().op.starts_with("Arg")) {
    return Invalid("the axis has no elements to choose from");
  }
  ASSIGN_OR_RETURN(const Axes reduced, ReducedAxes(context));
  Axes kept;
  for (int axis = 0; axis < input.rank(); ++axis) {
    if (!std::ranges::binary_search(reduced, axis)) kept.push_back(axis);
  }
  const Dims strides = LayoutStrides(input.dims(), context.node().input(0)->plan.layout);
  ReduceParams params = {.splits = 1,
                         .input = input.data(),
                         .output = output->mutable_data(),
                         .partials = context.workspace().data()};
  RETURN_IF_ERROR(FillNest(input.dims(), strides, kept, params.kept, params.kept_strides));
  RETURN_IF_ERROR(FillNest(input.dims(), strides, reduced, params.reduced, params.reduced_strides));
  ChooseTeam(params, function.lanes());

  Grid grid = GridFor(params.kept.count, kBlockThreads / params.team);
  constexpr int64_t kEnoughBlocks = 512;
  constexpr int64_t kLeastSplits = 16;  // Less work does not pay for the second launch.
  const int64_t most_splits = params.reduced.count / (params.team * kPerThread);
  const int64_t splits =
      std::min<int64_t>({kEnoughBlocks / grid.x, most_splits,
                         std::ssize(context.workspace()) / (params.kept.count * kMaxStateBytes)});
  if (most_splits >= kLeastSplits && splits >= 4) {
    grid.y = params.splits = static_cast<int>(splits);
    RETURN_IF_ERROR(function.Launch(grid, params, context.stream()));
    grid.y = 1;
    params.merges = true;
  }
  return function.Launch(grid, params, context.stream());
}

KernelOr CreateReduce(const KernelRequest& request) {
  const Node& node = request.node;
  const bool is_real = node.Is("ReduceL2") || node.op.starts_with("ReduceLog");
  ASSIGN_OR_RETURN(const std::string type,
                   (is_real ? DeviceFloatType : DeviceType)(request.input_type(0)));
  const std::string wide = Instance("Wide", {type});
  std::string output = type;
  std::string reducer = Instance(node.Is("GlobalAveragePool") ? "ReduceMean"
                                 : node.Is("GlobalMaxPool")   ? "ReduceMax"
                                                              : node.op,
                                 {wide});
  if (node.op.starts_with("Arg")) {
    output = "Index";
    reducer = Instance("ArgExtreme", {wide, node.Is("ArgMax") ? "true" : "false",
                                      node.GetInt("select_last_index", 0) != 0 ? "true" : "false"});
  }
  return MakeKernel(request.gpu,
                    {kReduceFile, Instance("Reduce", {type, output, reducer}), "ReduceParams"},
                    Reduce);
}

absl::Status Cumulate(KernelContext& context, const DeviceFunction& function) {
  ASSIGN_OR_RETURN(const Cumulation how, ReadCumulation(context));
  ASSIGN_OR_RETURN(Tensor * output, context.Output(0));
  if (output->size() == 0) return absl::OkStatus();
  const auto [outer, extent, inner] = SplitAround(output->dims(), how.axis);
  // The product of a stretch could overflow where no running product does.
  const bool shares = context.node().Is("CumSum") && extent >= 64 && outer * inner < 4096;
  const int team = shares ? kBlockThreads : 1;
  const CumulateParams params = {
      outer * inner, extent,      MakeDivisor(inner),    team,
      how.exclusive, how.reverse, InputData(context, 0), output->mutable_data()};
  return function.Launch(GridFor(params.lines * team), params, context.stream());
}

KernelOr CreateCumulate(const KernelRequest& request) {
  ASSIGN_OR_RETURN(const std::string type, DeviceType(request.input_type(0)));
  const std::string reducer =
      Instance(request.node.Is("CumSum") ? "ReduceSum" : "ReduceProd", {Instance("Wide", {type})});
  return MakeKernel(request.gpu,
                    {kReduceFile, Instance("Cumulate", {type, reducer}), "CumulateParams"},
                    Cumulate);
}

}  // namespace

void AddReduceKernels(Registry& registry) {
  for (const char* op : {"ArgMax", "ArgMin", "GlobalAveragePool", "GlobalMaxPool", "ReduceL1",
                         "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean",
                         "ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare"}) {
    registry[op] = CreateReduce;
  }
  registry["CumSum"] = registry["CumProd"] = CreateCumulate;
}

}  // namespace onnxopt::hip
