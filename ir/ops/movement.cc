#include "onnxopt/movement.h"

#include <algorithm>

#include "ir/ops/slice.h"
#include "onnxopt/axes.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

absl::Status ReadGathering(const Operands& in, Movement& movement) {
  const int rank = in[0].rank();
  ASSIGN_OR_RETURN(const int axis, ReadAxis(in.node(), rank, 0));
  const Dim& size = (*in.shape(0))[axis];
  const absl::StatusOr<int64_t> index = in[1].constant ? in.Int(1) : Unsupported();
  if (!index.ok() || in[1].rank() > 1 || !Below(std::max(*index, -1 - *index), size)) {
    return Unsupported("it does not gather one constant index that is always in range");
  }
  for (int i = axis + 1; i < rank; ++i) movement[i].from += in[1].rank() - 1;
  movement[axis] = {.start = *index < 0 ? size + *index : Dim(*index)};
  return absl::OkStatus();
}

absl::Status ReadExpansion(const Shape& source, const Shape& result, Movement& movement) {
  for (MovedAxis& axis : movement) {
    const Dim& size = source[axis.from];
    axis.from += static_cast<int>(result.size() - source.size());
    if (size != result[axis.from]) axis.step = Min(size - 1, 1);
  }
  return absl::OkStatus();
}

absl::Status ReadJoining(const Operands& in, int input, Movement& movement) {
  ASSIGN_OR_RETURN(const int axis, ReadAxis(in.node(), in[input].rank(), 1));
  movement[axis].is_partial = true;
  for (int slot = 0; slot < input; ++slot) {
    if (in[slot].rank() != in[input].rank()) return Unsupported("its inputs differ in rank");
    movement[axis].start = movement[axis].start - (*in.shape(slot))[axis];
  }
  return absl::OkStatus();
}

absl::Status ReadSplitting(const Operands& in, int output, Movement& movement) {
  ASSIGN_OR_RETURN(const int axis, ReadAxis(in.node(), in[0].rank(), 0));
  ASSIGN_OR_RETURN(const Shape sizes, SplitOutputSizes(in, axis));
  for (int slot = 0; slot < output; ++slot) {
    movement[axis].start = movement[axis].start + sizes[slot];
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Movement> ReadMovement(const Operands& in, const Shape& result, int input,
                                      int output) {
  const Node& node = in.node();
  const Shape* source = in.shape(input);
  if (source == nullptr) return Unsupported("the rank of input ", input, " is not known");
  Movement movement(source->size());
  for (int axis = 0; axis < std::ssize(movement); ++axis) movement[axis].from = axis;
  if (node.Is("Transpose")) {
    ASSIGN_OR_RETURN(const Axes order, ReadPermutation(node, in[0].rank()));
    for (int axis = 0; axis < std::ssize(order); ++axis) movement[order[axis]].from = axis;
    return movement;
  }
  RETURN_IF_ERROR(node.Is("Slice")    ? ReadSlicing(in, movement)
                  : node.Is("Pad")    ? ReadPadding(in, movement)
                  : node.Is("Split")  ? ReadSplitting(in, output, movement)
                  : node.Is("Concat") ? ReadJoining(in, input, movement)
                  : node.Is("Expand") ? ReadExpansion(*source, result, movement)
                  : node.Is("Gather") ? ReadGathering(in, movement)
                                      : Unsupported("it does more than move elements"));
  return movement;
}

}  // namespace onnxopt
