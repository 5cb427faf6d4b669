#include "ir/ops/slice.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "onnxopt/axes.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

// Exporters write bounds beyond this for "to the end". No tensor has such a size.
constexpr int64_t kFar = int64_t{1} << 62;

absl::Status NeedsRank(const Operands& in) {
  return in[0].shape ? absl::OkStatus() : Invalid("the rank of input 0 is not known");
}

Shape UnknownSizes(size_t rank) {
  Shape shape;
  for (size_t i = 0; i < rank; ++i) shape.push_back(Dim::Unknown());
  return shape;
}

// The axes in `list`, or else the first `count`. Empty when they are not known.
absl::StatusOr<std::optional<Axes>> AxesOrFirst(const IntList& list, size_t count, int64_t rank) {
  std::optional<Dims> given = list.constants();
  if (!list.given) {
    given.emplace(count);
    std::iota(given->begin(), given->end(), 0);
  }
  if (!given) return std::nullopt;
  return NormalizeAxes(*given, rank);
}

// Counts a negative bound from the end, then clamps it to [least, most].
Dim Position(const Dim& bound, const Dim& size, int64_t least, const Dim& most) {
  if (bound.lower_bound() >= kFar) return most;
  if (bound.upper_bound() <= -kFar) return Min(least, most);
  if (bound.lower_bound() >= 0) return Min(bound, most);
  if (bound.upper_bound() < 0) return Min(Max(bound + size, least), most);
  const Dim is_negative = Min(Max(bound * -1, 0), 1);
  return Min(Max(bound + is_negative * size, least), most);
}

struct SymbolicSlice {
  Shape starts;
  Dims steps;
  Shape output;
};

absl::StatusOr<SymbolicSlice> ResolveSlice(const Operands& in) {
  RETURN_IF_ERROR(NeedsRank(in));
  const Shape& input = *in[0].shape;
  SymbolicSlice slice{Shape(input.size()), Dims(input.size(), 1), input};
  const IntList starts = in.Ints(1, "starts");
  const IntList ends = in.Ints(2, "ends");
  const IntList steps = in.Ints(4);
  const IntList named = in.Ints(3, "axes");
  if (!starts.given || !ends.given) return Invalid("starts or ends are missing");
  std::optional<Axes> axes;
  if (named.given || starts.values) {
    ASSIGN_OR_RETURN(
        axes, AxesOrFirst(named, starts.values ? starts.values->size() : 0, std::ssize(input)));
  }
  if (!axes) {
    slice.output = UnknownSizes(input.size());
    return slice;
  }
  for (const IntList* list : {&starts, &ends, &steps}) {
    if (list->values && list->values->size() != axes->size()) {
      return Invalid("starts, ends, axes and steps differ in length");
    }
  }
  for (size_t i = 0; i < axes->size(); ++i) {
    const int axis = (*axes)[i];
    const Dim& size = input[axis];
    if (!starts.values || !ends.values || (steps.given && !steps.values)) {
      slice.output[axis] = Dim::Unknown(true, 0, size.upper_bound());
      continue;
    }
    const Dim& start = (*starts.values)[i];
    const Dim& end = (*ends.values)[i];
    const Dim stride = steps.given ? (*steps.values)[i] : 1;
    if (stride == 0) return Invalid("a step is zero");
    if (!stride.is_constant()) {
      const bool data = stride.depends_on_data() || (start + end + size).depends_on_data();
      slice.output[axis] = Dim::Unknown(data, 0, size.upper_bound());
      continue;
    }
    const int64_t step = std::clamp(stride.lower_bound(), -kFar, kFar);
    Dim distance;
    if (step > 0) {
      slice.starts[axis] = Position(start, size, 0, size);
      distance = Position(end, size, 0, size) - slice.starts[axis];
    } else {
      // Backwards, ONNX Runtime reads the largest integer as "to the beginning".
      const bool open = end == Dim::kNoUpper || end == std::numeric_limits<int32_t>::max();
      slice.starts[axis] = Position(start, size, 0, size - 1);
      distance = slice.starts[axis] - (open ? -1 : Position(end, size, -1, size - 1));
    }
    slice.output[axis] = CeilDiv(Max(distance, 0), std::abs(step));
    if (slice.output[axis] == 0) slice.starts[axis] = 0;
    if (!AtMost(slice.output[axis], 1)) slice.steps[axis] = step;
  }
  return slice;
}

struct SymbolicPads {
  Shape begin;
  Shape end;
  Shape output;
  PadMode mode = PadMode::kConstant;
};

absl::StatusOr<SymbolicPads> ResolvePads(const Operands& in) {
  RETURN_IF_ERROR(NeedsRank(in));
  const Shape& input = *in[0].shape;
  SymbolicPads pads{Shape(input.size()), Shape(input.size()), input};
  const std::string_view mode = in.node().GetString("mode", "constant");
  if (mode == "reflect") {
    pads.mode = PadMode::kReflect;
  } else if (mode == "edge") {
    pads.mode = PadMode::kEdge;
  } else if (mode == "wrap") {
    pads.mode = PadMode::kWrap;
  } else if (mode != "constant") {
    return Invalid("mode '", mode, "' is not constant, reflect, edge or wrap");
  }
  if (in.has(2) && in[2].shape && Differ(Product(*in[2].shape), 1)) {
    return Invalid("the constant value must have one element, but is ", in[2].ToString());
  }
  const IntList amounts = in.Ints(1, "pads");
  if (!amounts.given) return Invalid("the pads are missing");
  ASSIGN_OR_RETURN(const std::optional<Axes> axes,
                   AxesOrFirst(in.Ints(3), input.size(), std::ssize(input)));
  if (!axes || !amounts.values) {
    pads.output = UnknownSizes(input.size());
    return pads;
  }
  if (amounts.values->size() != 2 * axes->size()) {
    return Invalid("pads ", FormatShape(*amounts.values), " must have ", 2 * axes->size(),
                   " entries");
  }
  for (size_t i = 0; i < axes->size(); ++i) {
    const int axis = (*axes)[i];
    const Dim& begin = pads.begin[axis] = (*amounts.values)[i];
    const Dim& end = pads.end[axis] = (*amounts.values)[i + axes->size()];
    const Dim& size = pads.output[axis] = input[axis] + begin + end;
    if (Below(size, 0)) {
      return Invalid("pads ", FormatShape(*amounts.values), " crop more than ", in[0].ToString());
    }
    if (pads.mode != PadMode::kConstant && Below(0, size) &&
        AtMost(input[axis] + Min(begin, 0) + Min(end, 0), 0)) {
      return Invalid("mode '", mode, "' cannot extend the empty axis ", axis);
    }
  }
  return pads;
}

}  // namespace

absl::StatusOr<SliceBounds> ReadSlice(const Operands& in) {
  ASSIGN_OR_RETURN(SymbolicSlice slice, ResolveSlice(in));
  SliceBounds bounds;
  bounds.steps = std::move(slice.steps);
  ASSIGN_OR_RETURN(bounds.output, RequireConstants(slice.output, "the output's sizes"));
  ASSIGN_OR_RETURN(bounds.starts, RequireConstants(slice.starts, "the starts"));
  return bounds;
}

absl::StatusOr<Shape> SliceOutputShape(const Operands& in) {
  ASSIGN_OR_RETURN(SymbolicSlice slice, ResolveSlice(in));
  return std::move(slice.output);
}

absl::Status ReadSlicing(const Operands& in, Movement& movement) {
  for (int slot = 1; slot < in.size(); ++slot) {
    const IntList list = in.Ints(slot);
    if (list.given && !(slot < 3 ? list.values.has_value() : list.constants().has_value()))
      return Unsupported("its bounds, axes or steps are not known");
  }
  ASSIGN_OR_RETURN(const SymbolicSlice slice, ResolveSlice(in));
  for (size_t axis = 0; axis < movement.size(); ++axis) {
    movement[axis].start = slice.starts[axis];
    movement[axis].step = slice.steps[axis];
  }
  return absl::OkStatus();
}

absl::Status ReadPadding(const Operands& in, Movement& movement) {
  ASSIGN_OR_RETURN(const SymbolicPads pads, ResolvePads(in));
  if (pads.mode != PadMode::kConstant || (in.has(2) && !in[2].constant) ||
      !in.Ints(1, "pads").values || (in.has(3) && !in.Ints(3).constants())) {
    return Unsupported("it does not pad by known amounts with a constant");
  }
  for (size_t axis = 0; axis < movement.size(); ++axis) {
    movement[axis].start = pads.begin[axis] * -1;
    movement[axis].is_partial = !AtMost(pads.begin[axis], 0) || !AtMost(pads.end[axis], 0);
  }
  return absl::OkStatus();
}

absl::StatusOr<SplitSizes> ReadSplit(const Operands& in) {
  RETURN_IF_ERROR(NeedsRank(in));
  SplitSizes split;
  ASSIGN_OR_RETURN(split.axis, ReadAxis(in.node(), std::ssize(*in[0].shape), 0));
  ASSIGN_OR_RETURN(const Shape sizes, SplitOutputSizes(in, split.axis));
  ASSIGN_OR_RETURN(split.sizes, RequireConstants(sizes, "the parts' sizes"));
  return split;
}

absl::StatusOr<Shape> SplitOutputSizes(const Operands& in, int axis) {
  RETURN_IF_ERROR(NeedsRank(in));
  const Dim& whole = (*in[0].shape)[axis];
  const int parts = in.num_outputs();
  if (parts < 1 || in.node().GetInt("num_outputs", parts) != parts) {
    return Invalid("num_outputs is not the number of outputs, ", parts);
  }
  const IntList given = in.Ints(1, "split");
  if (given.given && !given.values) return UnknownSizes(parts);
  Shape sizes;
  if (given.given && !given.values->empty()) {
    sizes = *given.values;
  } else if (in.opset() < 18) {
    sizes.assign(parts, FloorDiv(whole, parts));
  } else {
    sizes.assign(parts, CeilDiv(whole, parts));
    sizes.back() = whole - sizes.front() * (parts - 1);
  }
  Dim sum = 0;
  bool valid = std::ssize(sizes) == parts;
  for (const Dim& size : sizes) {
    sum = sum + size;
    valid = valid && !Below(size, 0);
  }
  if (!valid || Differ(sum, whole) || sum.overflowed()) {
    return Invalid("axis ", axis, " of ", in[0].ToString(), " does not split into ", parts,
                   " parts of ", FormatShape(sizes));
  }
  return sizes;
}

absl::StatusOr<Padding> ReadPad(const Operands& in) {
  ASSIGN_OR_RETURN(const SymbolicPads pads, ResolvePads(in));
  RETURN_IF_ERROR(RequireConstants(pads.output, "the output's sizes").status());
  Padding padding;
  padding.mode = pads.mode;
  ASSIGN_OR_RETURN(padding.begin, RequireConstants(pads.begin, "the pads"));
  ASSIGN_OR_RETURN(padding.end, RequireConstants(pads.end, "the pads"));
  if (in.has(2)) padding.value_slot = 2;
  padding.value = in.node().GetFloat("value", 0);
  return padding;
}

absl::StatusOr<Shape> PadOutputShape(const Operands& in) {
  ASSIGN_OR_RETURN(SymbolicPads pads, ResolvePads(in));
  return std::move(pads.output);
}

std::pair<int, int> ReadShapeRange(const Node& node, int rank) {
  const auto position = [&](int64_t axis) {
    return static_cast<int>(std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank));
  };
  const int first = position(node.GetInt("start", 0));
  return {first, std::max(first, position(node.GetInt("end", rank)))};
}

}  // namespace onnxopt
