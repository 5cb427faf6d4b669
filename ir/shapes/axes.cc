#include "onnxopt/axes.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "onnxopt/status.h"

namespace onnxopt {

absl::StatusOr<int> NormalizeAxis(int64_t axis, int64_t rank) {
  if (axis < -rank || axis >= rank) {
    return Invalid("axis ", axis, " is out of range for rank ", rank);
  }
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

absl::StatusOr<Axes> NormalizeAxes(absl::Span<const int64_t> axes, int64_t rank) {
  Axes result;
  absl::InlinedVector<bool, 16> seen(rank);
  for (const int64_t given : axes) {
    ASSIGN_OR_RETURN(const int axis, NormalizeAxis(given, rank));
    if (seen[axis]) return Invalid("axis ", axis, " is named twice");
    seen[axis] = true;
    result.push_back(axis);
  }
  return result;
}

absl::StatusOr<int> ReadAxis(const Node& node, int64_t rank, int64_t fallback) {
  return NormalizeAxis(node.GetInt("axis", fallback), rank);
}

absl::StatusOr<Axes> ReadPermutation(const Node& node, int rank) {
  const absl::Span<const int64_t> given = node.GetInts("perm");
  if (given.empty()) {
    Axes reversed;
    for (int axis = rank - 1; axis >= 0; --axis) reversed.push_back(axis);
    return reversed;
  }
  if (std::ssize(given) != rank) {
    return Invalid("perm [", absl::StrJoin(given, ","), "] does not suit rank ", rank);
  }
  return NormalizeAxes(given, rank);
}

absl::StatusOr<std::optional<Axes>> ReadSqueezeAxes(const Operands& in) {
  const IntList list = in.Ints(1, "axes");
  const std::optional<Dims> given = list.constants();
  if (!in[0].shape || (list.given && !given)) return std::nullopt;
  const Shape& shape = *in[0].shape;
  Axes axes;
  if (!given || given->empty()) {
    for (int axis = 0; axis < std::ssize(shape); ++axis) {
      if (shape[axis] == 1) {
        axes.push_back(axis);
      } else if (!Differ(shape[axis], 1)) {
        return std::nullopt;
      }
    }
    return axes;
  }
  for (const int64_t raw : *given) {
    ASSIGN_OR_RETURN(const int axis, NormalizeAxis(raw, std::ssize(shape)));
    if (Differ(shape[axis], 1)) {
      return Invalid("axis ", axis, " of ", in[0].ToString(), " does not have size 1");
    }
    axes.push_back(axis);
  }
  std::sort(axes.begin(), axes.end());
  axes.erase(std::unique(axes.begin(), axes.end()), axes.end());
  return axes;
}

absl::StatusOr<std::optional<Axes>> ReadUnsqueezeAxes(const Operands& in) {
  const IntList list = in.Ints(1, "axes");
  if (!list.given) return Invalid("the axes are missing");
  const std::optional<Dims> given = list.constants();
  if (!in[0].shape || !given) return std::nullopt;
  ASSIGN_OR_RETURN(Axes axes, NormalizeAxes(*given, std::ssize(*in[0].shape) + std::ssize(*given)));
  std::sort(axes.begin(), axes.end());
  return axes;
}

// Unsigned products, because the other sizes of an empty tensor may multiply to anything.
AxisSplit SplitAround(absl::Span<const int64_t> dims, int first, int last) {
  AxisSplit split;
  for (int axis = 0; axis < std::ssize(dims); ++axis) {
    int64_t& part = axis < first ? split.outer : (axis < last ? split.extent : split.inner);
    part = static_cast<int64_t>(static_cast<uint64_t>(part) * static_cast<uint64_t>(dims[axis]));
  }
  return split;
}

Dims RowMajorStrides(absl::Span<const int64_t> dims) {
  Dims strides(dims.size());
  uint64_t stride = 1;
  for (size_t axis = dims.size(); axis-- > 0;) {
    strides[axis] = static_cast<int64_t>(stride);
    stride *= static_cast<uint64_t>(dims[axis]);
  }
  return strides;
}

Dims BroadcastStrides(absl::Span<const int64_t> dims, absl::Span<const int64_t> to) {
  const Dims dense = RowMajorStrides(dims);
  Dims strides(to.size(), 0);
  for (size_t back = 1; back <= std::min(dims.size(), to.size()); ++back) {
    if (dims[dims.size() - back] != 1) strides[to.size() - back] = dense[dims.size() - back];
  }
  return strides;
}

absl::StatusOr<Dims> BroadcastDims(absl::Span<const int64_t> a, absl::Span<const int64_t> b) {
  Shape shape = ToShape(a);
  RETURN_IF_ERROR(BroadcastWith(shape, ToShape(b)));
  return RequireConstants(shape, "the sizes");
}

absl::Status BroadcastWith(Shape& shape, absl::Span<const Dim> other) {
  for (size_t back = 1; back <= std::min(shape.size(), other.size()); ++back) {
    const Dim& a = shape[shape.size() - back];
    const Dim& b = other[other.size() - back];
    if (Differ(a, b) && Differ(a, 1) && Differ(b, 1)) {
      return Invalid("shapes ", FormatShape(shape), " and ", FormatShape(other),
                     " do not broadcast");
    }
  }
  if (shape.size() < other.size()) shape.insert(shape.begin(), other.size() - shape.size(), 1);
  for (size_t back = 1; back <= other.size(); ++back) {
    Dim& size = shape[shape.size() - back];
    size = Broadcast(size, other[other.size() - back]);
  }
  return absl::OkStatus();
}

LoopNest Coalesce(absl::Span<const int64_t> dims, absl::Span<const Dims> strides) {
  LoopNest nest;
  nest.strides.resize(strides.size());
  const bool empty = std::find(dims.begin(), dims.end(), 0) != dims.end();
  for (size_t axis = 0; axis < dims.size() && !empty; ++axis) {
    if (dims[axis] == 1) continue;
    bool merges = !nest.dims.empty();
    for (size_t i = 0; merges && i < strides.size(); ++i) {
      merges = nest.strides[i].back() == strides[i][axis] * dims[axis];
    }
    if (!merges) nest.dims.push_back(1);
    nest.dims.back() *= dims[axis];
    for (size_t i = 0; i < strides.size(); ++i) {
      if (merges) nest.strides[i].pop_back();
      nest.strides[i].push_back(strides[i][axis]);
    }
  }
  if (nest.dims.empty()) {
    nest.dims.push_back(empty ? 0 : 1);
    for (Dims& operand : nest.strides) operand.push_back(0);
  }
  return nest;
}

}  // namespace onnxopt
