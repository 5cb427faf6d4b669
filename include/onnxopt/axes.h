// Axes, strides and broadcasting.
#ifndef ONNXOPT_AXES_H_
#define ONNXOPT_AXES_H_

#include <cstdint>
#include <optional>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "onnxopt/operands.h"

namespace onnxopt {

using Axes = absl::InlinedVector<int, 6>;

// From [-rank, rank) to [0, rank).
absl::StatusOr<int> NormalizeAxis(int64_t axis, int64_t rank);
// Keeps their order, and refuses a repeated one.
absl::StatusOr<Axes> NormalizeAxes(absl::Span<const int64_t> axes, int64_t rank);
// The attribute "axis", normalised.
absl::StatusOr<int> ReadAxis(const Node& node, int64_t rank, int64_t fallback);

// Transpose: output axis i is input axis result[i].
absl::StatusOr<Axes> ReadPermutation(const Node& node, int rank);
// Ascending axes of the input (Squeeze) or of the output (Unsqueeze). Empty when unknown.
absl::StatusOr<std::optional<Axes>> ReadSqueezeAxes(const Operands& in);
absl::StatusOr<std::optional<Axes>> ReadUnsqueezeAxes(const Operands& in);

// A tensor seen as [outer, extent, inner].
struct AxisSplit {
  int64_t outer = 1;
  int64_t extent = 1;
  int64_t inner = 1;
};
// `extent` covers the axes from `first` up to but not including `last`.
AxisSplit SplitAround(absl::Span<const int64_t> dims, int first, int last);
inline AxisSplit SplitAround(absl::Span<const int64_t> dims, int axis) {
  return SplitAround(dims, axis, axis + 1);
}

// In elements.
Dims RowMajorStrides(absl::Span<const int64_t> dims);
// The strides with which a tensor of `dims` is read as one of `to`: zero along broadcast axes.
Dims BroadcastStrides(absl::Span<const int64_t> dims, absl::Span<const int64_t> to);
absl::StatusOr<Dims> BroadcastDims(absl::Span<const int64_t> a, absl::Span<const int64_t> b);
// Broadcasts `shape` with `other`, in place.
absl::Status BroadcastWith(Shape& shape, absl::Span<const Dim> other);

// One loop nest over several operands, with the axes of size 1 dropped and neighbours merged
// wherever every operand allows it. It has at least one axis.
struct LoopNest {
  Dims dims;
  absl::InlinedVector<Dims, 4> strides;  // For each operand.
};
LoopNest Coalesce(absl::Span<const int64_t> dims, absl::Span<const Dims> strides);

}  // namespace onnxopt

#endif  // ONNXOPT_AXES_H_
