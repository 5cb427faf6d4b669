// Operators that rearrange elements. Most are a strided view of their input, copied.
#include "runtime/hip/kernels/movement.h"

#include "ir/ops/slice.h"
#include "onnxopt/elements.h"
#include "runtime/hip/kernels/families.h"
#include "runtime/hip/kernels/movement.hip"

namespace onnxopt::hip {
namespace {

constexpr char kMovementFile[] = "kernels/movement.hip";

using ViewOr = absl::StatusOr<StridedView>;

StridedView PermutedView(const Dims& dims, const Axes& order) {
  return {Permuted(dims, order), Permuted(RowMajorStrides(dims), order)};
}

ViewOr TransposeView(const KernelContext& context, const Dims& /*output*/) {
  ASSIGN_OR_RETURN(const Axes order, ReadPermutation(context.node(), context.input(0).rank()));
  return PermutedView(context.input(0).dims(), order);
}

ViewOr RelayoutView(const KernelContext& context, const Dims& output) {
  const Node& node = context.node();
  const Axes order = MemoryOrder(static_cast<int>(output.size()), node.output()->plan.layout);
  return StridedView{Permuted(output, order),
                     Permuted(LayoutStrides(output, node.input(0)->plan.layout), order)};
}

ViewOr SliceView(const KernelContext& context, const Dims& output) {
  ASSIGN_OR_RETURN(const SliceBounds bounds, ReadSlice(context));
  StridedView view = {output, RowMajorStrides(context.input(0).dims())};
  for (size_t axis = 0; axis < output.size(); ++axis) {
    view.offset += bounds.starts[axis] * view.strides[axis];
    view.strides[axis] *= bounds.steps[axis];
  }
  return view;
}

ViewOr ExpandView(const KernelContext& context, const Dims& output) {
  return StridedView{output, BroadcastStrides(context.input(0).dims(), output)};
}

ViewOr TileView(const KernelContext& context, const Dims& output) {
  const Dims& dims = context.input(0).dims();
  const Dims strides = RowMajorStrides(dims);
  StridedView view;
  for (size_t axis = 0; axis < dims.size(); ++axis) {
    view.dims.insert(view.dims.end(), {output[axis] / dims[axis], dims[axis]});
    view.strides.insert(view.strides.end(), {0, strides[axis]});
  }
  return view;
}

ViewOr DepthToSpaceView(const KernelContext& context, const Dims& output) {
  const Dims& in = context.input(0).dims();
  const int64_t block = context.node().GetInt("blocksize", 1);
  if (context.node().GetString("mode", "DCR") == "DCR") {
    return PermutedView({in[0], block, block, output[1], in[2], in[3]}, {0, 3, 4, 1, 5, 2});
  }
  return PermutedView({in[0], output[1], block, block, in[2], in[3]}, {0, 1, 4, 2, 5, 3});
}

ViewOr SpaceToDepthView(const KernelContext& context, const Dims& output) {
  const Dims& in = context.input(0).dims();
  const int64_t block = context.node().GetInt("blocksize", 1);
  return PermutedView({in[0], in[1], output[2], block, output[3], block}, {0, 3, 5, 1, 2, 4});
}

// `View` is asked only when the output has elements.
template <ViewOr (*View)(const KernelContext&, const Dims&), bool kTransposes = false>
KernelOr CreateCopy(const KernelRequest& request) {
  RETURN_IF_ERROR(DeviceBitsType(request.input_type(0)).status());
  const Copier copier(request.gpu, ElementBytes(request.input_type(0)), kTransposes);
  return MakeKernel([copier](KernelContext& context) -> absl::Status {
    ASSIGN_OR_RETURN(Tensor * output, context.Output(0));
    if (output->size() == 0) return absl::OkStatus();
    ASSIGN_OR_RETURN(const StridedView view, View(context, output->dims()));
    return copier.Copy(output->mutable_data(), context.input(0).data(), view, context.stream());
  });
}

// Gathers pitched copies into as few launches as it can.
class PartQueue {
 public:
  PartQueue(const DeviceFunction& function, void* stream) : function_(function), stream_(stream) {}

  // Sizes are in bytes.
  absl::Status Add(void* to, int64_t to_pitch, const void* from, int64_t from_pitch, int64_t rows) {
    const int64_t row = std::min(to_pitch, from_pitch);
    if (rows * row == 0) return absl::OkStatus();
    const int width = WordBytes({to_pitch, from_pitch}, {to, from});
    params_.parts[size_++] = {to,
                              from,
                              to_pitch / width,
                              from_pitch / width,
                              MakeDivisor(row / width),
                              rows * row / width,
                              width};
    most_words_ = std::max(most_words_, rows * row / width);
    return size_ == PartsParams::kMaxParts ? Flush() : absl::OkStatus();
  }

  absl::Status Flush() {
    Grid grid = GridFor(std::exchange(most_words_, 0));
    grid.y = std::exchange(size_, 0);
    return function_.Launch(grid, params_, stream_);
  }

 private:
  const DeviceFunction& function_;
  void* stream_;
  PartsParams params_ = {};
  int size_ = 0;
  int64_t most_words_ = 0;
};

absl::Status Concat(KernelContext& context, PartQueue& queue) {
  ASSIGN_OR_RETURN(Tensor * output, context.Output(0));
  if (output->size() == 0) return absl::OkStatus();
  ASSIGN_OR_RETURN(const int axis, ReadAxis(context.node(), output->rank(), 1));
  const int64_t rows = SplitAround(output->dims(), axis).outer;
  char* to = output->mutable_data<char>();
  for (int slot = 0; slot < context.node().num_inputs(); ++slot) {
    const int64_t row = context.input(slot).byte_size() / rows;
    RETURN_IF_ERROR(queue.Add(to, output->byte_size() / rows, InputData(context, slot), row, rows));
    to += row;
  }
  return queue.Flush();
}

absl::Status Split(KernelContext& context, PartQueue& queue) {
  ASSIGN_OR_RETURN(const SplitSizes split, ReadSplit(context));
  const Tensor& input = context.input(0);
  const AxisSplit around = SplitAround(input.dims(), split.axis);
  const int64_t unit = around.inner * ElementBytes(input.dtype());
  const char* from = input.data<char>();
  for (int slot = 0; slot < context.node().num_outputs(); ++slot) {
    ASSIGN_OR_RETURN(void* to, OutputData(context, slot));
    const int64_t row = split.sizes[slot] * unit;
    if (to != nullptr)
      RETURN_IF_ERROR(queue.Add(to, row, from, around.extent * unit, around.outer));
    from += row;
  }
  return queue.Flush();
}

template <absl::Status (*Run)(KernelContext&, PartQueue&)>
KernelOr CreateParts(const KernelRequest& request) {
  RETURN_IF_ERROR(DeviceBitsType(request.input_type(0)).status());
  const DeviceFunction* function = request.gpu.Require({kMovementFile, "CopyParts", "PartsParams"});
  return MakeKernel([function](KernelContext& context) {
    PartQueue queue(*function, context.stream());
    return Run(context, queue);
  });
}

absl::Status Pad(KernelContext& context, const DeviceFunction& function) {
  ASSIGN_OR_RETURN(Tensor * output, context.Output(0));
  if (output->size() == 0) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Padding padding, ReadPad(context));
  const Tensor& input = context.input(0);
  PadParams params = {.to = output->mutable_data()};
  params.mode = padding.mode == PadMode::kConstant  ? PadParams::kConstant
                : padding.mode == PadMode::kReflect ? PadParams::kReflect
                : padding.mode == PadMode::kEdge    ? PadParams::kEdge
                                                    : PadParams::kWrap;
  if (padding.value_slot && padding.mode == PadMode::kConstant) {
    ASSIGN_OR_RETURN(params.fill, MakeScalar(context.input(*padding.value_slot)));
  } else if (padding.value != 0) {
    StoreDouble(input.dtype(), &params.fill.bits, 0, padding.value);
  }
  // Crops first, and merges neighbouring axes that are left as they are.
  const Dims all_strides = RowMajorStrides(input.dims());
  Dims dims, strides, begin, sizes;
  int64_t offset = 0;
  bool previous_is_plain = false;
  for (int axis = 0; axis < input.rank(); ++axis) {
    const int64_t crop = std::max<int64_t>(-padding.begin[axis], 0);
    const int64_t size = input.dims()[axis] - crop + std::min<int64_t>(padding.end[axis], 0);
    if (size <= 0 && padding.mode != PadMode::kConstant) {
      return Invalid("axis ", axis, " has no elements to pad with");
    }
    offset += crop * all_strides[axis];
    const bool is_plain = padding.begin[axis] == 0 && padding.end[axis] == 0;
    if (std::exchange(previous_is_plain, is_plain) && is_plain) {
      sizes.back() = dims.back() *= size;
      strides.back() = all_strides[axis];
      continue;
    }
    dims.push_back(output->dims()[axis]);
    strides.push_back(all_strides[axis]);
    begin.push_back(padding.begin[axis] + crop);
    sizes.push_back(size);
  }
  ASSIGN_OR_RETURN(params.nest, MakeNest(dims));
  params.strides = MakeStrides(strides);
  params.begin = MakeStrides(begin);
  params.sizes = MakeStrides(sizes);
  params.from = input.data<char>() + offset * ElementBytes(input.dtype());
  return function.Launch(GridFor(params.nest.count), params, context.stream());
}

KernelOr CreatePad(const KernelRequest& request) {
  ASSIGN_OR_RETURN(const std::string type, DeviceBitsType(request.input_type(0)));
  return MakeKernel(request.gpu, {kMovementFile, Instance("Pad", {type}), "PadParams"}, Pad);
}

}  // namespace

Copier::Copier(Gpu& gpu, int element_bytes, bool transposes)
    : element_bytes_(element_bytes),
      strided_(gpu.Require({kMovementFile, "StridedCopy", "CopyParams"})) {
  if (transposes) {
    tiled_ = gpu.Require({kMovementFile, absl::StrCat("TiledTranspose<U", element_bytes * 8, ">"),
                          "TransposeParams"});
  }
}

absl::Status Copier::Copy(void* to, const void* from, const StridedView& view, void* stream) const {
  const LoopNest all = Coalesce(view.dims, {RowMajorStrides(view.dims), view.strides});
  return ForEachInnerNest(all, [&](const LoopNest& loops, const Dims& at) {
    return CopyNest(static_cast<char*>(to) + at[0] * element_bytes_,
                    static_cast<const char*>(from) + (view.offset + at[1]) * element_bytes_, loops,
                    stream);
  });
}

absl::Status Copier::CopyNest(void* to, const void* from, LoopNest loops, void* stream) const {
  Dims& strides = loops.strides[1];
  const int last = static_cast<int>(strides.size()) - 1;
  const int adjacent = static_cast<int>(std::ranges::find(strides, 1) - strides.begin());
  // Mostly empty tiles would cost more than they save.
  if (tiled_ != nullptr && adjacent < last &&
      std::min(loops.dims[adjacent], loops.dims[last]) >= kTile / 4) {
    return Transpose(to, from, loops, adjacent, stream);
  }
  int width = element_bytes_;
  if (strides[last] == 1) {
    int64_t bits = loops.dims[last];
    for (int axis = 0; axis < last; ++axis) bits |= strides[axis];
    width = WordBytes({bits * element_bytes_}, {to, from});
    loops.dims[last] = loops.dims[last] * element_bytes_ / width;
    for (int axis = 0; axis < last; ++axis) strides[axis] = strides[axis] * element_bytes_ / width;
  }
  ASSIGN_OR_RETURN(const Nest nest, MakeNest(loops.dims));
  return strided_->Launch(GridFor(nest.count),
                          CopyParams{nest, MakeStrides(strides), to, from, width}, stream);
}

absl::Status Copier::Transpose(void* to, const void* from, const LoopNest& loops, int row_axis,
                               void* stream) const {
  const int last = static_cast<int>(loops.dims.size()) - 1;
  Axes order = MemoryOrder(last + 1, Layout::kRowMajor);
  std::rotate(order.begin() + row_axis, order.begin() + row_axis + 1, order.end() - 1);
  Dims tiles = Permuted(loops.dims, order);
  Dims to_strides = Permuted(loops.strides[0], order);
  Dims from_strides = Permuted(loops.strides[1], order);
  for (const int axis : {last - 1, last}) {
    tiles[axis] = CeilDiv(tiles[axis], kTile);
    to_strides[axis] *= kTile;
    from_strides[axis] *= kTile;
  }
  ASSIGN_OR_RETURN(const Nest nest, MakeNest(tiles));
  const TransposeParams params = {nest,
                                  MakeStrides(to_strides),
                                  MakeStrides(from_strides),
                                  loops.dims[row_axis],
                                  loops.dims[last],
                                  loops.strides[0][row_axis],
                                  loops.strides[1][last],
                                  to,
                                  from};
  return tiled_->Launch(GridFor(nest.count, 1), params, stream);
}

void AddMovementKernels(Registry& registry) {
  registry["Concat"] = CreateParts<Concat>;
  registry["DepthToSpace"] = CreateCopy<DepthToSpaceView>;
  registry["Expand"] = CreateCopy<ExpandView>;
  registry["Pad"] = CreatePad;
  registry["Slice"] = CreateCopy<SliceView>;
  registry["SpaceToDepth"] = CreateCopy<SpaceToDepthView>;
  registry["Split"] = CreateParts<Split>;
  registry["Tile"] = CreateCopy<TileView>;
  registry["Transpose"] = CreateCopy<TransposeView, true>;
  registry["onnxopt::Relayout"] = CreateCopy<RelayoutView, true>;
}

}  // namespace onnxopt::hip
