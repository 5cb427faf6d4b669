// Operators that only move elements, as maps from a result's coordinates to an operand's.
#ifndef ONNXOPT_MOVEMENT_H_
#define ONNXOPT_MOVEMENT_H_

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "onnxopt/operands.h"

namespace onnxopt {

// The operand's coordinate along one of its axes is start + step * i, where i is the result's
// coordinate along the axis `from`, or zero if that is -1.
struct MovedAxis {
  int from = -1;
  Dim start = 0;
  Dim step = 1;
  // The coordinate may fall outside the operand. A Concat then takes another, and a Pad its value.
  bool is_partial = false;
};
using Movement = absl::InlinedVector<MovedAxis, 6>;

// Of a Transpose, Slice, Split, Expand or Concat, a Pad with a constant value, or a Gather of one
// constant index. `result` is the shape of the output `output`. It is Unimplemented for any other
// node, and where too little is known.
absl::StatusOr<Movement> ReadMovement(const Operands& in, const Shape& result, int input = 0,
                                      int output = 0);

// How many of such a node's first inputs hold the elements that it moves.
inline int MovedInputs(const Node& node) { return node.Is("Concat") ? node.num_inputs() : 1; }

}  // namespace onnxopt

#endif  // ONNXOPT_MOVEMENT_H_
