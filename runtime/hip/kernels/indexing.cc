// Gather, Scatter and their Elements and ND forms.
#include "runtime/hip/kernels/indexing.hip"

#include "runtime/hip/kernels/families.h"
#include "runtime/hip/kernels/movement.h"

namespace onnxopt::hip {
namespace {

constexpr char kIndexingFile[] = "kernels/indexing.hip";

// IndexingParams in elements, outermost axis first.
struct Indexing {
  Dims dims;
  Dims data_strides;
  Dims index_strides;
  Dims extents;
  Dims steps;
};

using IndexingReader = absl::StatusOr<Indexing> (*)(const Node&, const Tensor& data,
                                                    const Tensor& indices);

absl::StatusOr<Indexing> AlongAxis(const Node& node, const Tensor& data, const Tensor& indices) {
  ASSIGN_OR_RETURN(const int axis, ReadAxis(node, data.rank(), 0));
  const auto [outer, extent, inner] = SplitAround(data.dims(), axis);
  return Indexing{
      {outer, indices.size(), inner}, {extent * inner, 0, 1}, {0, 1, 0}, {extent}, {inner}};
}

absl::StatusOr<Indexing> ByElement(const Node& node, const Tensor& data, const Tensor& indices) {
  ASSIGN_OR_RETURN(const int axis, ReadAxis(node, data.rank(), 0));
  bool fits = indices.rank() == data.rank();
  for (int i = 0; fits && i < data.rank(); ++i) {
    fits = i == axis || indices.dims()[i] <= data.dims()[i];
  }
  if (!fits) {
    return Invalid("the indices ", FormatTensorType(indices.dtype(), indices.dims()),
                   " do not fit in the data ", FormatTensorType(data.dtype(), data.dims()));
  }
  Dims strides = RowMajorStrides(data.dims());
  const int64_t step = std::exchange(strides[axis], 0);
  return Indexing{
      indices.dims(), strides, RowMajorStrides(indices.dims()), {data.dims()[axis]}, {step}};
}

absl::StatusOr<Indexing> ByTuple(const Node& node, const Tensor& data, const Tensor& indices) {
  const int64_t first = node.GetInt("batch_dims", 0);
  if (first < 0 || first >= indices.rank() || first + indices.dims().back() > data.rank() ||
      !std::equal(data.dims().begin(), data.dims().begin() + first, indices.dims().begin())) {
    return Invalid("the indices ", FormatTensorType(indices.dtype(), indices.dims()),
                   " do not address the data ", FormatTensorType(data.dtype(), data.dims()));
  }
  const int64_t size = indices.dims().back();
  const auto [batch, extent, inner] =
      SplitAround(data.dims(), static_cast<int>(first), static_cast<int>(first + size));
  const int64_t tuples =
      SplitAround(indices.dims(), static_cast<int>(first), indices.rank() - 1).extent;
  const Dims strides = RowMajorStrides(data.dims());
  return Indexing{{batch, tuples, inner},
                  {extent * inner, 0, 1},
                  {tuples * size, size, 0},
                  Dims(data.dims().begin() + first, data.dims().begin() + first + size),
                  Dims(strides.begin() + first, strides.begin() + first + size)};
}

// `dense` is the output of a gather or the updates of a scatter. With `by_words`, adjacent elements
// move together.
absl::Status Launch(const DeviceFunction& function, const KernelContext& context,
                    IndexingReader read, const Tensor& dense, void* to, const void* from,
                    bool by_words) {
  if (dense.size() == 0) return absl::OkStatus();
  const Tensor& indices = context.input(1);
  ASSIGN_OR_RETURN(const Indexing indexing, read(context.node(), context.input(0), indices));
  if (ElementCount(indexing.dims) != dense.size()) {
    return Invalid("the updates ", FormatTensorType(dense.dtype(), dense.dims()),
                   " do not match the indices ", FormatTensorType(indices.dtype(), indices.dims()));
  }
  RETURN_IF_ERROR(MakeNest(indexing.extents).status());
  LoopNest loops = Coalesce(indexing.dims, {indexing.data_strides, indexing.index_strides});
  Dims& strides = loops.strides[0];
  const int element = ElementBytes(dense.dtype());
  int64_t per_word = 1;
  if (by_words && strides.back() == 1 && loops.strides[1].back() == 0) {
    int64_t bits = loops.dims.back();
    for (size_t axis = 0; axis + 1 < strides.size(); ++axis) bits |= strides[axis];
    for (const int64_t step : indexing.steps) bits |= step;
    per_word = WordBytes({bits * element}, {to, from}) / element;
    loops.dims.back() /= per_word;
    for (size_t axis = 0; axis + 1 < strides.size(); ++axis) strides[axis] /= per_word;
  }
  IndexingParams params = {.data_strides = MakeStrides(strides),
                           .index_strides = MakeStrides(loops.strides[1]),
                           .tuple_size = static_cast<int>(indexing.extents.size()),
                           .indices = indices.data(),
                           .index_width = ElementBytes(indices.dtype()),
                           .to = to,
                           .from = from,
                           .width = static_cast<int>(per_word * element),
                           .fault = MakeFault(context)};
  ASSIGN_OR_RETURN(params.nest, MakeNest(loops.dims));
  for (int k = 0; k < params.tuple_size; ++k) {
    params.extents[k] = indexing.extents[k];
    params.steps[k] = indexing.steps[k] / per_word;
  }
  return function.Launch(GridFor(params.nest.count), params, context.stream());
}

absl::Status CheckTypes(const KernelRequest& request) {
  const DType indices = request.input_type(1);
  if (indices != DType::kInt32 && indices != DType::kInt64) {
    return Unsupported("indices must be int32 or int64, not ", DTypeName(indices));
  }
  return DeviceBitsType(request.input_type(0)).status();
}

template <IndexingReader kRead>
KernelOr CreateGather(const KernelRequest& request) {
  RETURN_IF_ERROR(CheckTypes(request));
  return MakeKernel(request.gpu, {kIndexingFile, "Gather", "IndexingParams"},
                    [](KernelContext& context, const DeviceFunction& function) -> absl::Status {
                      ASSIGN_OR_RETURN(Tensor * output, context.Output(0));
                      return Launch(function, context, kRead, *output, output->mutable_data(),
                                    InputData(context, 0), true);
                    });
}

absl::StatusOr<std::string> ScatterFunction(std::string_view reduction, DType dtype) {
  static const std::map<std::string_view, std::string_view> kCombiners = {
      {"add", "Sum"}, {"mul", "Product"}, {"max", "Maximum"}, {"min", "Minimum"}};
  if (reduction == "none") return "Scatter";
  const auto combiner = kCombiners.find(reduction);
  if (combiner == kCombiners.end()) return Invalid("there is no reduction '", reduction, "'");
  ASSIGN_OR_RETURN(const std::string type, DeviceType(dtype));
  return Instance("ScatterCombine",
                  {type, ElementBytes(dtype) == 8 ? "U64" : "U32", combiner->second});
}

template <IndexingReader kRead>
KernelOr CreateScatter(const KernelRequest& request) {
  RETURN_IF_ERROR(CheckTypes(request));
  const std::string_view reduction = request.node.GetString("reduction", "none");
  ASSIGN_OR_RETURN(const std::string name, ScatterFunction(reduction, request.input_type(0)));
  const DeviceFunction* function = request.gpu.Require({kIndexingFile, name, "IndexingParams"});
  const Copier copier(request.gpu, ElementBytes(request.input_type(0)), false);
  return MakeKernel([=, assigns = reduction == "none"](KernelContext& context) -> absl::Status {
    ASSIGN_OR_RETURN(void* output, OutputData(context));
    const Tensor& data = context.input(0);
    if (output != data.data() && data.size() > 0) {
      Copier::Queue queue(copier, context.stream());
      RETURN_IF_ERROR(queue.Add(output, data.data(), {{data.size()}, {{1}}, {{1}}}));
      RETURN_IF_ERROR(queue.Flush());
    }
    const Tensor& updates = context.input(2);
    return Launch(*function, context, kRead, updates, output, updates.data(), assigns);
  });
}

}  // namespace

void AddIndexingKernels(Registry& registry) {
  registry["Gather"] = CreateGather<AlongAxis>;
  registry["GatherElements"] = CreateGather<ByElement>;
  registry["GatherND"] = CreateGather<ByTuple>;
  registry["Scatter"] = registry["ScatterElements"] = CreateScatter<ByElement>;
  registry["ScatterND"] = CreateScatter<ByTuple>;
}

}  // namespace onnxopt::hip
