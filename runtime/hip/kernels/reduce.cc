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

absl::Status FillNest(const LoopNest& loops, Nest& nest, Strides& strides) {
  ASSIGN_OR_RETURN(nest, MakeNest(loops.dims));
  strides = MakeStrides(loops.strides[0]);
  return absl::OkStatus();
}

// Makes the innermost axis of `along` count vectors, if every one of them is aligned.
bool UseVectors(LoopNest& along, const LoopNest& other, int length) {
  const auto is_even = [&](int64_t stride) { return stride % length == 0; };
  Dims& strides = along.strides[0];
  if (strides.back() != 1 || !is_even(along.dims.back()) ||
      !std::all_of(strides.begin(), strides.end() - 1, is_even) ||
      !std::ranges::all_of(other.strides[0], is_even)) {
    return false;
  }
  along.dims.back() /= length;
  strides.back() = length;
  return true;
}

// Neighbouring threads read neighbouring elements, whether those are kept or reduced.
void ChooseTeam(ReduceParams& params, int lanes, int64_t read_bytes) {
  constexpr int64_t kSectorBytes = 32;
  constexpr int64_t kEnoughThreads = 1 << 17;
  int64_t most = kBlockThreads;
  if (!params.team_is_adjacent) most /= std::min<int64_t>(kSectorBytes / read_bytes, lanes);
  // With many outputs the GPU is busy anyway, and a smaller team has less to exchange.
  most = std::min(most, std::max<int64_t>(kEnoughThreads / params.kept.count,
                                          params.team_is_adjacent ? lanes : 1));
  params.team = static_cast<int>(
      std::bit_ceil<uint64_t>(std::min(CeilDiv(params.reduced.count, kReadsInFlight / 2), most)));
}

absl::Status Reduce(KernelContext& context, const DeviceFunction& scalar,
                    const DeviceFunction& vector) {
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
  const auto loops_of = [&](const Axes& axes) {
    return Coalesce(Permuted(input.dims(), axes), {Permuted(strides, axes)});
  };
  LoopNest outer = loops_of(kept);
  LoopNest inner = loops_of(reduced);
  params.team_is_adjacent = inner.strides[0].back() == 1 || outer.dims.back() < 8;
  int length = 16 / ElementBytes(input.dtype());
  if (length > 8 || !IsAligned(params.input) ||
      !(params.team_is_adjacent ? UseVectors(inner, outer, length)
                                : UseVectors(outer, inner, length))) {
    length = 1;
  }
  const DeviceFunction& function = length == 1 ? scalar : vector;
  RETURN_IF_ERROR(FillNest(outer, params.kept, params.kept_strides));
  RETURN_IF_ERROR(FillNest(inner, params.reduced, params.reduced_strides));
  ChooseTeam(params, function.lanes(), int64_t{length} * ElementBytes(input.dtype()));

  Grid grid = GridFor(params.kept.count, kBlockThreads / params.team);
  constexpr int64_t kEnoughBlocks = 512;
  constexpr int64_t kLeastSplits = 8;  // Less work does not pay for the second launch.
  const int64_t most_splits = params.reduced.count / (params.team * kReadsInFlight / 2);
  const int64_t splits =
      std::min<int64_t>({kEnoughBlocks / grid.x, most_splits,
                         std::ssize(context.workspace()) / (output->size() * kMaxStateBytes)});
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
  std::string reducer = Instance(node.Is("GlobalMaxPool") ? "ReduceMax" : node.op, {wide});
  if (node.Is("GlobalAveragePool") || node.Is("ReduceMean")) {
    const bool is_careful =
        IsFloat(request.input_type(0)) && request.input_type(0) != DType::kFloat16;
    reducer = Instance("ReduceMean", {wide, is_careful ? "true" : "false"});
  }
  if (node.op.starts_with("Arg")) {
    output = "Index";
    reducer = Instance("ArgExtreme", {wide, node.Is("ArgMax") ? "true" : "false",
                                      node.GetInt("select_last_index", 0) != 0 ? "true" : "false"});
  }
  const auto require = [&](int length) {
    return request.gpu.Require({.file = kReduceFile,
                                .function = Instance("Reduce", {type, output, reducer, length}),
                                .params = "ReduceParams",
                                .min_blocks = 2,
                                .awaits_itself = true});
  };
  const int bytes = ElementBytes(request.input_type(0));
  const DeviceFunction* scalar = require(1);
  const DeviceFunction* vector = require(bytes > 1 ? 16 / bytes : 1);
  return MakeKernel([=](KernelContext& context) { return Reduce(context, *scalar, *vector); });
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
