// Operators that rearrange, join, repeat or cut tensors.
#include <algorithm>
#include <limits>

#include "ir/ops/defs/family.h"
#include "ir/ops/defs/tracking.h"
#include "ir/ops/slice.h"

namespace onnxopt {
namespace {

absl::Status Transpose(Site& site) {
  const Shape* input = site.shape(0);
  if (input == nullptr) {
    const int64_t rank = std::ssize(site.node().GetInts("perm"));
    return site.Set(rank > 0 ? UnknownSizes(rank) : std::nullopt);
  }
  ASSIGN_OR_RETURN(const Axes order, ReadPermutation(site.node(), static_cast<int>(input->size())));
  Shape shape;
  for (const int axis : order) shape.push_back((*input)[axis]);
  return site.Set(std::move(shape));
}

// The size along `other` of `parts` that are joined along `axis`. The parts of some length agree in
// it. One of no length may have any other sizes, as an empty cache often has, and the first part
// decides only where all are such.
absl::StatusOr<Dim> JoinedSize(absl::Span<const Shape> parts, int axis, int other) {
  std::optional<Dim> size;
  for (const Shape& part : parts) {
    if (!Below(0, part[axis])) continue;
    if (size && Differ(*size, part[other])) {
      return Invalid("cannot join ", FormatShape(part), " to a tensor of size ", size->ToString(),
                     " on axis ", other, " along axis ", axis);
    }
    // Later parts win ties: a cache comes first, and knows less than what is appended to it.
    size = size ? Prefer(part[other], *size) : part[other];
  }
  if (size) return *size;
  size = parts[0][other];
  for (const Shape& part : parts.subspan(1)) {
    if (part[axis] != 0 && part[other] != *size) {
      size = *size + Min(part[axis], 1) * (part[other] - *size);
    }
  }
  return *size;
}

absl::Status Concat(Site& site) {
  if (site.node().Get<int64_t>("axis") == nullptr) return Invalid("attribute 'axis' is missing");
  DType dtype = DType::kUndefined;
  std::optional<int> rank;
  for (int slot = 0; slot < site.size(); ++slot) {
    dtype = std::max(dtype, site.dtype(slot));
    if (!rank && site.shape(slot) != nullptr) rank = site.shape(slot)->size();
  }
  if (!rank) return site.Set(0, dtype, std::nullopt);
  ASSIGN_OR_RETURN(const int axis, ReadAxis(site.node(), *rank, 0));
  std::vector<Shape> parts;
  Shape shape(*rank);
  for (int slot = 0; slot < site.size(); ++slot) {
    RETURN_IF_ERROR(site.CheckRank(slot, *rank));
    Shape& part = parts.emplace_back();
    for (int i = 0; i < *rank; ++i) part.push_back(site.dim(slot, i));
    shape[axis] = shape[axis] + part[axis];
  }
  for (int other = 0; other < *rank; ++other) {
    if (other == axis) continue;
    ASSIGN_OR_RETURN(shape[other], JoinedSize(parts, axis, other));
  }
  return site.Set(0, dtype, std::move(shape));
}

absl::Status Split(Site& site) {
  std::optional<Shape> shape = site[0].shape;
  int axis = 0;
  Shape sizes;
  if (shape) {
    ASSIGN_OR_RETURN(axis, ReadAxis(site.node(), std::ssize(*shape), 0));
    ASSIGN_OR_RETURN(sizes, SplitOutputSizes(site, axis));
  }
  for (int slot = 0; slot < site.num_outputs(); ++slot) {
    if (shape) (*shape)[axis] = sizes[slot];
    RETURN_IF_ERROR(site.Set(slot, site.dtype(0), shape));
  }
  return absl::OkStatus();
}

absl::Status AdaptSplit(Expansion& b, Node& copy, DType /*dtype*/) {
  if (!b.Crosses(18) || copy.input(1) != nullptr) return absl::OkStatus();
  if (b.opset() >= 18) {
    copy.SetAttribute({"num_outputs", int64_t{copy.num_outputs()}});
    return absl::OkStatus();
  }
  const int axis = ReadAxis(copy, b.rank(), 0).value_or(-1);
  std::vector<int64_t> sizes;
  for (int slot = 0; slot < copy.num_outputs(); ++slot) {
    const bool known = copy.output(slot) != nullptr && b.result(slot).shape && axis >= 0;
    sizes.push_back(known ? (*b.result(slot).shape)[axis].constant().value_or(-1) : -1);
  }
  if (std::ranges::count(sizes, -1) > 0) return Unsupported("its parts may be unequal");
  copy.RemoveAttribute("num_outputs");
  copy.SetInput(1, b.Ints(sizes));
  return absl::OkStatus();
}

template <absl::StatusOr<Shape> (*kRead)(const Operands&)>
absl::Status ByReader(Site& site) {
  if (site.shape(0) == nullptr) return site.Set(std::nullopt);
  ASSIGN_OR_RETURN(Shape shape, kRead(site));
  return site.Set(std::move(shape));
}

Finding DisputeSlice(const Operands& in) {
  if (!in.has(4)) return std::nullopt;
  const Shape ends = in.Ints(2).values.value_or(Shape());
  const Shape steps = in.Ints(4).values.value_or(Shape());
  for (size_t i = 0; i < std::min(ends.size(), steps.size()); ++i) {
    const bool largest = ends[i] == Dim::kNoUpper || ends[i] == std::numeric_limits<int32_t>::max();
    if (largest && steps[i].lower_bound() < 0) return OverSizes("a backward slice to the end");
  }
  return std::nullopt;
}

Finding DisputePad(const Operands& in) {
  const std::string_view mode = in.node().GetString("mode", "constant");
  const Shape pads = in.Ints(1, "pads").values.value_or(Shape());
  if (mode == "constant" || !in[0].shape) return std::nullopt;
  const Shape& shape = *in[0].shape;
  for (size_t i = 0; i < pads.size(); ++i) {
    // Named axes are not looked up, so any axis may be the padded one.
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (!in.has(3) && axis != i % shape.size()) continue;
      if (Below(pads[i], 0) ||
          (mode != "edge" && Below(0, pads[i]) && AtMost(shape[axis], pads[i]))) {
        return OverElements(true, "pads that crop, or that are wider than the axis");
      }
    }
  }
  return std::nullopt;
}

absl::Status AdaptPad(Expansion& b, Node& copy, DType /*dtype*/) {
  return ModeIsMissing(b.opset() < 19 && copy.GetString("mode", "") == "wrap");
}

absl::Status InferExpand(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(1, 0, 1));
  std::optional<Shape> wanted = site.Ints(1).values;
  if (!wanted || site.shape(0) == nullptr) return site.Set(std::nullopt);
  for (Dim& size : *wanted) {
    if (Below(size, 0)) return Invalid("a size is negative in ", FormatShape(*wanted));
    size = size.AtLeast(0);
  }
  Shape shape = *site.shape(0);
  RETURN_IF_ERROR(BroadcastWith(shape, *wanted));
  return site.Set(std::move(shape));
}

absl::Status Tile(Site& site) {
  std::optional<Shape> shape = site.Ints(1).values;
  if (!shape) return site.Set(site.shape(0) ? UnknownSizes(site.shape(0)->size()) : std::nullopt);
  RETURN_IF_ERROR(site.CheckRank(0, static_cast<int>(shape->size())));
  for (int axis = 0; axis < std::ssize(*shape); ++axis) {
    if (Below((*shape)[axis], 0)) return Invalid("a number of repeats is negative");
    (*shape)[axis] = (*shape)[axis].AtLeast(0) * site.dim(0, axis);
  }
  return site.Set(std::move(shape));
}

absl::Status MoveBlocks(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(0, 4));
  const Dim block = site.node().GetInt("blocksize", 0);
  if (Below(block, 1)) return Invalid("blocksize must be positive");
  Shape shape = {site.dim(0, 0), site.dim(0, 1), site.dim(0, 2), site.dim(0, 3)};
  for (int axis = 1; axis < 4; ++axis) {
    const Dim factor = axis == 1 ? block * block : block;
    if ((axis == 1) != (site.node().op == "DepthToSpace")) {
      shape[axis] = shape[axis] * factor;
    } else if (Differ(FloorMod(shape[axis], factor), 0) || factor.overflowed()) {
      return Invalid("blocksize ", block.ToString(), " does not divide ", site[0].ToString());
    } else {
      shape[axis] = FloorDiv(shape[axis], factor);
    }
  }
  return site.Set(std::move(shape));
}

Value* ExpandMoveBlocks(Expansion& b) {
  const int64_t n = b.node().GetInt("blocksize", 0);
  const int64_t c = b.SizeOf(1);
  const int64_t h = b.SizeOf(2);
  const int64_t w = b.SizeOf(3);
  if (b.rank() != 4 || n < 1 || n > kMaxTableElements || std::min({c, h, w}) < 1) return nullptr;
  const auto shuffle = [&](const Dims& split, std::vector<int64_t> order, const Dims& joined) {
    Value* blocks = b.Op("Reshape", b.input(0), b.Ints(split));
    Value* moved = b.Add("Transpose", {blocks}, {{"perm", std::move(order)}});
    return b.Op("Reshape", moved, b.Ints(joined));
  };
  const std::string_view mode = b.node().GetString("mode", "DCR");
  if (b.node().op == "SpaceToDepth") {
    if (mode != "DCR") return nullptr;
    return shuffle({0, c, h / n, n, w / n, n}, {0, 3, 5, 1, 2, 4}, {0, c * n * n, h / n, w / n});
  }
  const Dims result = {0, c / n / n, h * n, w * n};
  return mode == "DCR" ? shuffle({0, n, n, c / n / n, h, w}, {0, 3, 4, 1, 5, 2}, result)
                       : shuffle({0, c / n / n, n, n, h, w}, {0, 1, 4, 2, 5, 3}, result);
}

absl::Status CenterCropPad(Site& site) {
  std::optional<Shape> shape = site[0].shape;
  const std::optional<Shape> wanted = site.Ints(1).values;
  if (!shape || !wanted) return site.Set(shape ? UnknownSizes(shape->size()) : std::nullopt);
  ASSIGN_OR_RETURN(const Axes axes, NormalizeAxes(site.node().GetInts("axes"), std::ssize(*shape)));
  RETURN_IF_ERROR(site.CheckShape(1, {axes.empty() ? std::ssize(*shape) : std::ssize(axes)}));
  for (size_t i = 0; i < wanted->size(); ++i) (*shape)[axes.empty() ? i : axes[i]] = (*wanted)[i];
  return site.Set(std::move(shape));
}

absl::Status Trilu(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(0, 2, INT_MAX));
  if (site.has(1)) RETURN_IF_ERROR(site.Scalar(1).status());
  return site.Set(site[0].shape);
}

Value* ExpandTrilu(Expansion& b) {
  const auto diagonal = b.in().has(1) ? b.in().Int(1) : absl::StatusOr<int64_t>(0);
  const int64_t rows = b.SizeOf(b.rank() - 2);
  const int64_t columns = b.SizeOf(b.rank() - 1);
  if (!diagonal.ok() || rows < 1 || columns < 1 || rows > kMaxTableElements / columns) {
    return nullptr;
  }
  const bool upper = b.node().GetInt("upper", 1) != 0;
  std::vector<double> keep(rows * columns);
  for (int64_t i = 0; i < rows * columns; ++i) {
    const int64_t above = i % columns - i / columns;
    keep[i] = (upper ? above >= *diagonal : above <= *diagonal) ? 1 : 0;
  }
  Value* mask = b.Constant(DType::kBool, {rows, columns}, keep);
  return b.Where(mask, b.input(0), b.Number(0));
}

}  // namespace

void AddMovementOps(OpRegistry& ops) {
  // clang-format off
  ops.Add({.name = "CenterCropPad", .since = 18, .inputs = WithSizes(2, k1), .infer = CenterCropPad,
           .traits = kOnlyMoves, .expand = ExpandByOnnx, .expands = Expands::kAll});
  ops.Add({.name = "Concat", .inputs = {-1, kEverySlot}, .infer = Concat, .traits = kMoves,
           .cost = {0}, .layout = LayoutRule::kAny, .follow = tracking::Concat});
  AddEach(ops, "DepthToSpace SpaceToDepth",
          {.infer = MoveBlocks, .traits = kMoves, .cost = {0}, .expand = ExpandMoveBlocks,
           .expands = Expands::kNumbers, .layout = LayoutRule::kAny});
  ops.Add({.name = "Expand", .since = 8, .inputs = WithSizes(2, k1), .infer = InferExpand,
           .traits = kMoves, .cost = {0}, .layout = LayoutRule::kAny, .follow = tracking::Expand});
  ops.Add({.name = "Pad", .inputs = WithSizes(1, k1 | k3, k0 | k2),
           .infer = ByReader<PadOutputShape>, .traits = kMoves, .cost = {0},
           .layout = LayoutRule::kSame, .dispute = DisputePad,
           .moved = {{"pads", 11, 1}, {"value", 11, 2}}, .adapt = AdaptPad});
  ops.Add({.name = "Slice", .inputs = WithSizes(1, k1 | k2 | k3 | k4),
           .infer = ByReader<SliceOutputShape>, .traits = kMoves | kGathers, .cost = {0},
           .layout = LayoutRule::kAny, .follow = tracking::Slice, .dispute = DisputeSlice,
           .moved = {{"starts", 10, 1}, {"ends", 10, 2}, {"axes", 10, 3}}});
  ops.Add({.name = "Split", .inputs = WithSizes(1, k1), .infer = Split, .traits = kMoves,
           .cost = {0}, .layout = LayoutRule::kAny, .follow = tracking::Split,
           .moved = {{"split", 13, 1}}, .adapt = AdaptSplit});
  ops.Add({.name = "Tile", .inputs = WithSizes(2, k1), .infer = Tile, .traits = kMoves, .cost = {0},
           .follow = tracking::Tile});
  ops.Add({.name = "Transpose", .infer = Transpose, .traits = kMoves, .cost = {0},
           .layout = LayoutRule::kAny, .follow = tracking::Transpose});
  ops.Add({.name = "Trilu", .since = 14, .inputs = WithSizes(1, k1), .infer = Trilu,
           .traits = kMoves, .expand = ExpandTrilu, .expands = Expands::kNumbers});
  // clang-format on
}

}  // namespace onnxopt
