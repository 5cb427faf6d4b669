#include "runtime/hip/kernels/write_rows.hip"

#include "ir/ops/state.h"
#include "runtime/hip/kernels/families.h"
#include "runtime/hip/kernels/nest.h"

namespace onnxopt::hip {
namespace {

static_assert(rows::kMostJobs == std::extent_v<decltype(WriteRowsParams::jobs)> &&
              rows::kJournalHeader == 2);

RowSteps RowStepsOf(const rows::Steps& steps) { return {steps[0], steps[1], steps[2]}; }

absl::Status RunWriteRows(KernelContext& context, const DeviceFunction& function, Device& device) {
  const Node& node = context.node();
  const auto jobs = rows::ReadJobs(context);
  const int64_t angles = node.GetInt("angles", 0);
  WriteRowsParams params = {.cosines = InputData(context, rows::kCosines),
                            .sines = InputData(context, rows::kSines),
                            .by_pair = angles != rows::kEachElement,
                            .interleaved = angles == rows::kEachInterleavedPair,
                            .circular = node.GetInt("circular", 0) != 0,
                            .starts = static_cast<const Index*>(InputData(context, rows::kStarts)),
                            .fault = MakeFault(context)};
  Index* journal = nullptr;
  if (context.has_input(rows::kStarts)) {
    ASSIGN_OR_RETURN(Tensor * entries, context.Output(std::ssize(jobs)));
    journal = entries->mutable_data<Index>();
    params.entry_words = entries->dims()[1];
  }
  int64_t most = 0;
  for (int index = 0; index < std::ssize(jobs); ++index) {
    const rows::Job& job = jobs[index];
    const Tensor& source = context.input(rows::SourceSlot(index));
    const Tensor* cache = context.optional_input(rows::CacheSlot(index));
    ASSIGN_OR_RETURN(Tensor * result, context.Output(index));
    const bool in_place = cache != nullptr && cache->data() == result->data();
    if (cache != nullptr && !in_place) {
      RETURN_IF_ERROR(device.Copy(result->mutable_data(), Space::kGpu, cache->data(), Space::kGpu,
                                  cache->byte_size(), context.stream()));
    }
    const int64_t slots =
        job.sizes[2] + (context.has_input(rows::kStarts) ? job.length - job.past : 0);
    params.jobs[index] = {
        job.sizes[0] * job.sizes[1] * slots * job.width,
        MakeDivisor(job.width),
        MakeDivisor(job.sizes[1]),
        MakeDivisor(slots),
        job.sizes[2],
        job.pairs,
        job.cached,
        in_place,
        job.past,
        job.length,
        source.data<std::byte>() + job.source_start * ElementBytes(source.dtype()),
        result->mutable_data(),
        journal + job.first_entry * params.entry_words,
        RowStepsOf(job.source),
        RowStepsOf(job.result),
        RowStepsOf(job.cosines),
        RowStepsOf(job.sines)};
    most = std::max<int64_t>(most, params.jobs[index].count);
  }
  Grid grid = GridFor(most);
  grid.y = std::ssize(jobs);
  return function.Launch(grid, params, context.stream());
}

KernelOr CreateWriteRows(const KernelRequest& request) {
  const DType dtype = request.output_type();
  ASSIGN_OR_RETURN(const std::string type,
                   IsFloat(dtype) ? DeviceFloatType(dtype) : DeviceBitsType(dtype));
  const DeviceFunction* function = request.gpu.Require({.file = "kernels/write_rows.hip",
                                                        .function = Instance("WriteRows", {type}),
                                                        .params = "WriteRowsParams",
                                                        .awaits_itself = true});
  return MakeKernel([function, device = request.gpu.device()](KernelContext& context) {
    return RunWriteRows(context, *function, *device);
  });
}

}  // namespace

void AddWriteRowsKernels(Registry& registry) { registry["onnxopt::WriteRows"] = CreateWriteRows; }

}  // namespace onnxopt::hip
