// Operators that move elements to places that follow from shapes and attributes alone.
#include <algorithm>
#include <vector>

#include "ir/ops/slice.h"
#include "runtime/cpu/convert.h"
#include "runtime/cpu/registry.h"
#include "runtime/cpu/strided.h"

namespace onnxopt::cpu {
namespace {

// Fills the first output, seen as dense `dims`, from the first input read through `strides`.
absl::Status CopyView(Call& call, const Dims& dims, Dims strides, int64_t offset = 0) {
  Tensor& result = call.WriteCells();
  CopyStrided(Width(result), {dims, std::move(strides), RowMajorStrides(dims)},
              At(call.ReadCells(0), offset), result.mutable_data());
  return absl::OkStatus();
}

absl::Status CopyPermuted(Call& call, const Dims& dims, Ints order) {
  return CopyView(call, Permuted(dims, order), Permuted(RowMajorStrides(dims), order));
}

absl::Status RunTranspose(Call& call) {
  ASSIGN_OR_RETURN(const Axes order, ReadPermutation(call.node(), call.input(0).rank()));
  return CopyPermuted(call, call.input(0).dims(), Dims(order.begin(), order.end()));
}

absl::Status RunDepthToSpace(Call& call) {
  const Dims& x = call.input(0).dims();
  const int64_t block = call.node().GetInt("blocksize", 1);
  const int64_t depth = call.output().dims()[1];
  return call.node().GetString("mode", "DCR") == "DCR"
             ? CopyPermuted(call, {x[0], block, block, depth, x[2], x[3]}, {0, 3, 4, 1, 5, 2})
             : CopyPermuted(call, {x[0], depth, block, block, x[2], x[3]}, {0, 1, 4, 2, 5, 3});
}

Prepared PrepareDepthToSpace(const Node& node, const Shapes& /*shapes*/) {
  RETURN_IF_ERROR(CheckChoice(node, "mode", {"DCR", "CRD"}));
  return nullptr;
}

absl::Status RunSpaceToDepth(Call& call) {
  const Dims& x = call.input(0).dims();
  const int64_t block = call.node().GetInt("blocksize", 1);
  if (x[2] % block != 0 || x[3] % block != 0) {
    return Invalid("blocksize ", block, " does not divide ", x[2], " by ", x[3]);
  }
  return CopyPermuted(call, {x[0], x[1], x[2] / block, block, x[3] / block, block},
                      {0, 3, 5, 1, 2, 4});
}

absl::Status RunExpand(Call& call) {
  CopyBroadcast(call.ReadCells(0), call.WriteCells());
  return absl::OkStatus();
}

absl::Status RunTile(Call& call) {
  const Dims& input = call.input(0).dims();
  const Dims dense = RowMajorStrides(input);
  Dims dims;
  Dims strides;
  for (size_t axis = 0; axis < input.size(); ++axis) {
    dims.insert(dims.end(), {call.output().dims()[axis] / input[axis], input[axis]});
    strides.insert(strides.end(), {0, dense[axis]});
  }
  return CopyView(call, dims, strides);
}

absl::Status RunSlice(Call& call) {
  ASSIGN_OR_RETURN(const SliceBounds bounds, ReadSlice(call.context()));
  Dims strides = RowMajorStrides(call.input(0).dims());
  int64_t offset = 0;
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    offset += bounds.starts[axis] * strides[axis];
    strides[axis] *= bounds.steps[axis];
  }
  return CopyView(call, bounds.output, strides, offset);
}

absl::Status RunConcat(Call& call) {
  Tensor& whole = call.WriteCells();
  ASSIGN_OR_RETURN(const int axis, ReadAxis(call.node(), whole.rank(), 1));
  const AxisSplit split = SplitAround(whole.dims(), axis);
  int64_t offset = 0;
  for (int slot = 0; slot < call.node().num_inputs(); ++slot) {
    const Tensor& part = call.ReadCells(slot);
    const int64_t run = part.size() / split.outer;
    CopyStrided(Width(whole), {{split.outer, run}, {run, 1}, {split.extent * split.inner, 1}},
                part.data(), MutableAt(whole, offset));
    offset += run;
  }
  return absl::OkStatus();
}

absl::Status RunSplit(Call& call) {
  ASSIGN_OR_RETURN(const SplitSizes parts, ReadSplit(call.context()));
  const Tensor& whole = call.ReadCells(0);
  const AxisSplit split = SplitAround(whole.dims(), parts.axis);
  int64_t offset = 0;
  for (int slot = 0; slot < call.node().num_outputs(); ++slot) {
    const int64_t run = parts.sizes[slot] * split.inner;
    if (call.has_output(slot)) {
      CopyStrided(Width(whole), {{split.outer, run}, {split.extent * split.inner, 1}, {run, 1}},
                  At(whole, offset), call.WriteCells(slot).mutable_data());
    }
    offset += run;
  }
  return absl::OkStatus();
}

void PadWithConstant(Call& call, const Padding& padding, const Tensor& x, Tensor& y) {
  if (padding.value_slot && call.input(*padding.value_slot).size() > 0) {
    Fill(y, call.ReadCells(*padding.value_slot).data());
  } else if (padding.value != 0 && IsNumeric(call.output().dtype())) {
    Tensor& cell = call.Temporary(y.dtype(), {});
    Convert(&padding.value, DType::kFloat32, cell.mutable_data(), y.dtype(), 1);
    Fill(y, cell.data());
  } else {
    Fill(y, nullptr);
  }
  Walk walk{x.dims(), RowMajorStrides(x.dims()), RowMajorStrides(y.dims())};
  int64_t from = 0;
  int64_t to = 0;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const int64_t cropped = std::max<int64_t>(-padding.begin[axis], 0);
    walk.dims[axis] += std::min<int64_t>(padding.end[axis], 0) - cropped;
    if (walk.dims[axis] <= 0) return;
    from += cropped * walk.from[axis];
    to += std::max<int64_t>(padding.begin[axis], 0) * walk.to[axis];
  }
  CopyStrided(Width(y), walk, At(x, from), MutableAt(y, to));
}

// The element that stands at `position` when `size` elements are continued both ways.
int64_t Continue(PadMode mode, int64_t position, int64_t size) {
  if (mode == PadMode::kEdge || size == 1) return std::clamp<int64_t>(position, 0, size - 1);
  const int64_t period = mode == PadMode::kWrap ? size : 2 * (size - 1);
  const int64_t phase = (position % period + period) % period;
  return phase < size ? phase : period - phase;
}

absl::Status RunPad(Call& call) {
  ASSIGN_OR_RETURN(const Padding padding, ReadPad(call.context()));
  const Tensor* current = &call.ReadCells(0);
  Tensor& result = call.WriteCells();
  if (padding.mode == PadMode::kConstant) {
    PadWithConstant(call, padding, *current, result);
    return absl::OkStatus();
  }
  for (int axis = result.rank(); axis-- > 0;) {
    if (padding.begin[axis] == 0 && padding.end[axis] == 0) continue;
    Dims dims = current->dims();
    const int64_t cropped = std::max<int64_t>(-padding.begin[axis], 0);
    const int64_t size = dims[axis] + std::min<int64_t>(padding.end[axis], 0) - cropped;
    if (size <= 0) return Invalid("axis ", axis, " has no elements to pad with");
    dims[axis] = result.dims()[axis];
    std::vector<int64_t> indices(dims[axis]);
    for (int64_t i = 0; i < dims[axis]; ++i) {
      indices[i] = cropped + Continue(padding.mode, i - padding.begin[axis] - cropped, size);
    }
    Tensor& next = call.Temporary(result.dtype(), dims);
    CopyIndexed(*current, axis, indices, next);
    current = &next;
  }
  CopyAll(*current, result);
  return absl::OkStatus();
}

Prepared PreparePad(const Node& node, const Shapes& /*shapes*/) {
  RETURN_IF_ERROR(CheckChoice(node, "mode", {"constant", "reflect", "edge", "wrap"}));
  return nullptr;
}

absl::Status RunTrilu(Call& call) {
  Tensor& result = call.WriteCells();
  if (result.rank() < 2) return Invalid("its input must have at least two axes");
  const int64_t rows = result.dims()[result.rank() - 2];
  const int64_t columns = result.dims().back();
  const int64_t diagonal = std::clamp(call.Scalar<int64_t>(1, 0), -rows, columns);
  const bool upper = call.node().GetInt("upper", 1) != 0;
  CopyAll(call.ReadCells(0), result);
  for (int64_t row = 0; row < result.size() / columns; ++row) {
    const int64_t edge = std::clamp<int64_t>(row % rows + diagonal + (upper ? 0 : 1), 0, columns);
    std::fill(MutableAt(result, row * columns + (upper ? 0 : edge)),
              MutableAt(result, row * columns + (upper ? edge : columns)), std::byte{0});
  }
  return absl::OkStatus();
}

constexpr Operator kMovementOperators[] = {
    {"Concat", RunConcat, kTensors | kVariadic},
    {"DepthToSpace", RunDepthToSpace, kTensors, 1, PrepareDepthToSpace},
    {"Expand", RunExpand, kTensors, 2},
    {"Pad", RunPad, kTensors, 1, PreparePad},
    {"Slice", RunSlice, kTensors},
    {"SpaceToDepth", RunSpaceToDepth, kTensors},
    {"Split", RunSplit, kTensors},
    {"Tile", RunTile, kTensors, 2},
    {"Transpose", RunTranspose, kTensors},
    {"Trilu", RunTrilu, kTensors},
};

}  // namespace

Operators MovementOperators() { return kMovementOperators; }

}  // namespace onnxopt::cpu
