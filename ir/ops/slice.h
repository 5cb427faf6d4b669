// Operators that cut or extend a tensor: Slice, Split, Pad, and Shape's range.
#ifndef ONNXOPT_IR_OPS_SLICE_H_
#define ONNXOPT_IR_OPS_SLICE_H_

#include <cstdint>
#include <optional>
#include <utility>

#include "absl/status/statusor.h"
#include "onnxopt/movement.h"
#include "onnxopt/operands.h"

namespace onnxopt {

// One entry for every axis of the input. Output index i reads input index start + i*step. The step
// is 1 along an axis of which at most one element is taken.
struct SliceBounds {
  Dims starts;
  Dims steps;
  Dims output;
};
absl::StatusOr<SliceBounds> ReadSlice(const Operands& in);
// These four need the input's rank.
absl::StatusOr<Shape> SliceOutputShape(const Operands& in);

struct SplitSizes {
  int axis = 0;
  Dims sizes;  // One an output.
};
absl::StatusOr<SplitSizes> ReadSplit(const Operands& in);
absl::StatusOr<Shape> SplitOutputSizes(const Operands& in, int axis);

enum class PadMode : uint8_t { kConstant, kReflect, kEdge, kWrap };

// One entry for every axis of the input. A negative amount crops, before anything is mirrored.
struct Padding {
  PadMode mode = PadMode::kConstant;
  Dims begin;
  Dims end;
  // The fill is the one element of this slot where it is set, else `value`.
  std::optional<int> value_slot;
  float value = 0;
};
absl::StatusOr<Padding> ReadPad(const Operands& in);
absl::StatusOr<Shape> PadOutputShape(const Operands& in);

// For ReadMovement: these change a `movement` that leaves every axis as it is.
absl::Status ReadSlicing(const Operands& in, Movement& movement);
absl::Status ReadPadding(const Operands& in, Movement& movement);

// The axes that a Shape node returns, as a half-open range.
std::pair<int, int> ReadShapeRange(const Node& node, int rank);

}  // namespace onnxopt

#endif  // ONNXOPT_IR_OPS_SLICE_H_
