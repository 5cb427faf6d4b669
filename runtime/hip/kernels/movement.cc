// Operators that rearrange elements. Most are a strided view of their input, copied.
#include "runtime/hip/kernels/movement.h"

#include "ir/ops/slice.h"
#include "onnxopt/elements.h"
#include "runtime/hip/kernels/families.h"

namespace onnxopt::hip {
namespace {

constexpr char kMovementFile[] = "kernels/movement.hip";

// An input and an output, each with the strides of its layout, and the output's axes.
absl::StatusOr<Copying> WholeOf(KernelContext& context, int input, int output) {
  const Node& node = context.node();
  ASSIGN_OR_RETURN(const Tensor* result, context.Output(output));
  return Copying{result->dims(),
                 {LayoutStrides(result->dims(), node.output(output)->plan.layout)},
                 {LayoutStrides(context.input(input).dims(), node.input(input)->plan.layout)}};
}

// These change a Copying of the whole, which has elements, into that of their operator.
using Rearrangement = absl::Status (*)(const KernelContext&, int output, Copying&);

absl::Status Relayout(const KernelContext& /*context*/, int /*output*/, Copying& /*copying*/) {
  return absl::OkStatus();
}

absl::Status Move(const KernelContext& context, int output, Copying& copying) {
  ASSIGN_OR_RETURN(const Movement movement,
                   ReadMovement(context, ToShape(copying.dims), 0, output));
  const Dims strides = std::exchange(copying.from.strides, Dims(copying.dims.size(), 0));
  for (size_t axis = 0; axis < movement.size(); ++axis) {
    copying.from.offset += movement[axis].start.lower_bound() * strides[axis];
    copying.from.strides[movement[axis].from] = movement[axis].step.lower_bound() * strides[axis];
  }
  return absl::OkStatus();
}

absl::Status Tile(const KernelContext& context, int /*output*/, Copying& copying) {
  const Copying whole = std::exchange(copying, {});
  for (size_t axis = 0; axis < whole.dims.size(); ++axis) {
    const int64_t size = context.input(0).dims()[axis];
    const int64_t step = whole.to.strides[axis];
    copying.dims.insert(copying.dims.end(), {whole.dims[axis] / size, size});
    copying.to.strides.insert(copying.to.strides.end(), {size * step, step});
    copying.from.strides.insert(copying.from.strides.end(), {0, whole.from.strides[axis]});
  }
  return absl::OkStatus();
}

// Both sides as [image, channel, row, row in the block, column, column in the block].
absl::Status MoveBlocks(const KernelContext& context, int /*output*/, Copying& copying) {
  const bool to_space = context.node().Is("DepthToSpace");
  const int64_t block = context.node().GetInt("blocksize", 1);
  const Dims wide = to_space ? copying.dims : context.input(0).dims();
  Dims& space = (to_space ? copying.to : copying.from).strides;
  Dims& depth = (to_space ? copying.from : copying.to).strides;
  const bool blocks_first = context.node().GetString("mode", "DCR") == "DCR";
  const int64_t across = blocks_first ? wide[1] * depth[1] : depth[1];
  copying.dims = {wide[0], wide[1], wide[2] / block, block, wide[3] / block, block};
  space = {space[0], space[1], space[2] * block, space[2], space[3] * block, space[3]};
  depth = {depth[0], blocks_first ? depth[1] : depth[1] * block * block,
           depth[2], across * block,
           depth[3], across};
  return absl::OkStatus();
}

template <Rearrangement kRearrange>
absl::Status EachOutput(KernelContext& context, Copier::Queue& queue) {
  for (int slot = 0; slot < context.node().num_outputs(); ++slot) {
    if (!context.has_output(slot)) continue;
    ASSIGN_OR_RETURN(Copying copying, WholeOf(context, 0, slot));
    if (ElementCount(copying.dims) == 0) continue;
    RETURN_IF_ERROR(kRearrange(context, slot, copying));
    ASSIGN_OR_RETURN(void* to, OutputData(context, slot));
    RETURN_IF_ERROR(queue.Add(to, InputData(context, 0), copying));
  }
  return absl::OkStatus();
}

absl::Status Concat(KernelContext& context, Copier::Queue& queue) {
  ASSIGN_OR_RETURN(Tensor * output, context.Output(0));
  ASSIGN_OR_RETURN(const int axis, ReadAxis(context.node(), output->rank(), 1));
  int64_t start = 0;
  for (int slot = 0; slot < context.node().num_inputs(); ++slot) {
    if (context.input(slot).size() == 0) continue;
    ASSIGN_OR_RETURN(Copying copying, WholeOf(context, slot, 0));
    copying.dims = context.input(slot).dims();
    copying.to.offset = start * copying.to.strides[axis];
    start += copying.dims[axis];
    RETURN_IF_ERROR(queue.Add(output->mutable_data(), InputData(context, slot), copying));
  }
  return absl::OkStatus();
}

template <absl::Status (*kEnqueue)(KernelContext&, Copier::Queue&)>
KernelOr CreateCopy(const KernelRequest& request) {
  const Node& node = request.node;
  RETURN_IF_ERROR(DeviceBitsType(request.input_type(0)).status());
  bool transposes = node.Is("Transpose");
  for (const absl::Span<Value* const> values : {node.inputs(), node.outputs()}) {
    for (const Value* value : values)
      transposes |= value != nullptr && value->plan.layout != node.input(0)->plan.layout;
  }
  const Copier copier(request.gpu, ElementBytes(request.input_type(0)), transposes);
  return MakeKernel([copier](KernelContext& context) {
    Copier::Queue queue(copier, context.stream());
    RETURN_IF_ERROR(kEnqueue(context, queue));
    return queue.Flush();
  });
}

constexpr int kPadBytes = 16;  // Of a vector.

absl::Status Pad(KernelContext& context, const DeviceFunction& scalar,
                 const DeviceFunction& vector) {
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
  const Layout layout = context.node().input(0)->plan.layout;
  // Crops first, and merges neighbouring axes that are left as they are.
  const Dims all_strides = LayoutStrides(input.dims(), layout);
  Dims dims, strides, begin, sizes;
  int64_t offset = 0;
  bool previous_is_plain = false;
  for (const int axis : MemoryOrder(input.rank(), layout)) {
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
  const int bytes = ElementBytes(input.dtype());
  params.from = input.data<char>() + offset * bytes;
  const bool by_vectors =
      previous_is_plain && WordBytes({dims.back() * bytes}, {params.from, params.to}) == kPadBytes;
  if (by_vectors) {
    sizes.back() = dims.back() /= kPadBytes / bytes;
    strides.back() = kPadBytes / bytes;
  }
  ASSIGN_OR_RETURN(params.nest, MakeNest(dims));
  params.strides = MakeStrides(strides);
  params.begin = MakeStrides(begin);
  params.sizes = MakeStrides(sizes);
  return (by_vectors ? vector : scalar)
      .Launch(GridFor(params.nest.count), params, context.stream());
}

KernelOr CreatePad(const KernelRequest& request) {
  ASSIGN_OR_RETURN(const std::string type, DeviceBitsType(request.input_type(0)));
  const auto require = [&](int length) {
    return request.gpu.Require({kMovementFile, Instance("Pad", {type, length}), "PadParams"});
  };
  const DeviceFunction* scalar = require(1);
  const DeviceFunction* vector = require(kPadBytes / ElementBytes(request.input_type(0)));
  return MakeKernel([=](KernelContext& context) { return Pad(context, *scalar, *vector); });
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

absl::Status Copier::Queue::Add(void* to, const void* from, const Copying& copying) {
  const int bytes = copier_.element_bytes_;
  Axes order = MemoryOrder(static_cast<int>(copying.dims.size()), Layout::kRowMajor);
  std::ranges::stable_sort(order, std::greater(),
                           [&](int axis) { return copying.to.strides[axis]; });
  const LoopNest all =
      Coalesce(Permuted(copying.dims, order),
               {Permuted(copying.to.strides, order), Permuted(copying.from.strides, order)});
  return ForEachInnerNest(all, [&](const LoopNest& loops, const Dims& at) {
    return AddNest(static_cast<char*>(to) + (copying.to.offset + at[0]) * bytes,
                   static_cast<const char*>(from) + (copying.from.offset + at[1]) * bytes, loops);
  });
}

absl::Status Copier::Queue::AddNest(void* to, const void* from, LoopNest loops) {
  const int bytes = copier_.element_bytes_;
  const Dims& reads = loops.strides[1];
  const int last = static_cast<int>(reads.size()) - 1;
  const int adjacent = static_cast<int>(std::ranges::find(reads, 1) - reads.begin());
  const bool is_dense = loops.strides[0][last] == 1;
  // Mostly empty tiles would cost more than they save.
  if (copier_.tiled_ != nullptr && is_dense && adjacent < last &&
      std::min(loops.dims[adjacent], loops.dims[last]) >= kTile / 4) {
    return copier_.Transpose(to, from, loops, adjacent, stream_);
  }
  int width = bytes;
  if (is_dense && reads[last] == 1) {
    int64_t bits = loops.dims[last];
    for (int axis = 0; axis < last; ++axis) bits |= loops.strides[0][axis] | reads[axis];
    width = WordBytes({bits * bytes}, {to, from});
    loops.dims[last] = loops.dims[last] * bytes / width;
    for (Dims& strides : loops.strides) {
      for (int axis = 0; axis < last; ++axis) strides[axis] = strides[axis] * bytes / width;
    }
  }
  ASSIGN_OR_RETURN(const Nest nest, MakeNest(loops.dims));
  params_.parts[size_++] = {nest, MakeStrides(loops.strides[0]), MakeStrides(reads), to, from,
                            width};
  most_words_ = std::max<int64_t>(most_words_, nest.count);
  return size_ == CopyParams::kMaxParts ? Flush() : absl::OkStatus();
}

absl::Status Copier::Queue::Flush() {
  Grid grid = GridFor(std::exchange(most_words_, 0));
  grid.y = std::exchange(size_, 0);
  return copier_.strided_->Launch(grid, params_, stream_);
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
  registry["Concat"] = CreateCopy<Concat>;
  registry["DepthToSpace"] = registry["SpaceToDepth"] = CreateCopy<EachOutput<MoveBlocks>>;
  for (const char* op : {"Expand", "Slice", "Split", "Transpose"}) {
    registry[op] = CreateCopy<EachOutput<Move>>;
  }
  registry["Pad"] = CreatePad;
  registry["Tile"] = CreateCopy<EachOutput<Tile>>;
  registry["onnxopt::Relayout"] = CreateCopy<EachOutput<Relayout>>;
}

}  // namespace onnxopt::hip
