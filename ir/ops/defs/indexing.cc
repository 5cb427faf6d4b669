// Rules for operators that index, search or reduce along axes.
#include <algorithm>
#include <climits>

#include "ir/ops/reduce.h"
#include "ir/shapes/rule.h"
#include "onnxopt/axes.h"

namespace onnxopt {
namespace {

absl::Status Gather(Site& site) {
  if (site.shape(0) == nullptr || site.shape(1) == nullptr) return site.Set(std::nullopt);
  const Shape& data = *site.shape(0);
  ASSIGN_OR_RETURN(const int axis, ReadAxis(site.node(), std::ssize(data), 0));
  Shape shape(data.begin(), data.begin() + axis);
  shape.insert(shape.end(), site.shape(1)->begin(), site.shape(1)->end());
  shape.insert(shape.end(), data.begin() + axis + 1, data.end());
  return site.Set(std::move(shape));
}

absl::Status CheckElementIndices(const Site& site) {
  const Shape* data = site.shape(0);
  if (data == nullptr) return absl::OkStatus();
  ASSIGN_OR_RETURN(const int axis, ReadAxis(site.node(), std::ssize(*data), 0));
  RETURN_IF_ERROR(site.CheckRank(1, static_cast<int>(data->size())));
  for (int i = 0; site.shape(1) != nullptr && i < std::ssize(*data); ++i) {
    if (i != axis && Below((*data)[i], site.dim(1, i))) {
      return Invalid("indices ", site[1].ToString(), " reach outside ", site[0].ToString());
    }
  }
  return absl::OkStatus();
}

absl::Status GatherElements(Site& site) {
  RETURN_IF_ERROR(CheckElementIndices(site));
  return site.Set(site[1].shape);
}

absl::Status ScatterElements(Site& site) {
  RETURN_IF_ERROR(CheckElementIndices(site));
  if (site.shape(1) != nullptr) RETURN_IF_ERROR(site.CheckShape(2, *site.shape(1)));
  return InferSame(site);
}

// The shape of all the slices that the index tuples select.
absl::StatusOr<std::optional<Shape>> SelectedSlices(const Site& site) {
  RETURN_IF_ERROR(site.CheckRank(1, 1, INT_MAX));
  const Shape* data = site.shape(0);
  const Shape* indices = site.shape(1);
  if (data == nullptr || indices == nullptr || !indices->back().is_constant()) return std::nullopt;
  const int64_t batch = site.node().GetInt("batch_dims", 0);
  const int64_t depth = indices->back().lower_bound();
  bool valid = batch >= 0 && batch < std::ssize(*indices) && depth <= std::ssize(*data) - batch;
  for (int axis = 0; valid && axis < batch; ++axis)
    valid = !Differ((*data)[axis], (*indices)[axis]);
  if (!valid) return Invalid("indices ", site[1].ToString(), " do not suit ", site[0].ToString());
  Shape shape(indices->begin(), indices->end() - 1);
  shape.insert(shape.end(), data->begin() + batch + depth, data->end());
  return shape;
}

absl::Status GatherNd(Site& site) {
  ASSIGN_OR_RETURN(std::optional<Shape> shape, SelectedSlices(site));
  return site.Set(std::move(shape));
}

absl::Status ScatterNd(Site& site) {
  ASSIGN_OR_RETURN(const std::optional<Shape> shape, SelectedSlices(site));
  if (shape) RETURN_IF_ERROR(site.CheckShape(2, *shape));
  return InferSame(site);
}

absl::Status TensorScatter(Site& site) {
  if (site.shape(0) == nullptr) return site.Set(std::nullopt);
  Shape update = *site.shape(0);
  ASSIGN_OR_RETURN(const int axis, ReadAxis(site.node(), std::ssize(update), -2));
  RETURN_IF_ERROR(site.CheckRank(1, static_cast<int>(update.size())));
  if (axis == 0 || Below(update[axis], site.dim(1, axis))) {
    return Invalid("update ", site[1].ToString(), " does not fit along axis ", axis, " of ",
                   site[0].ToString());
  }
  update[axis] = site.dim(1, axis);
  RETURN_IF_ERROR(site.CheckShape(1, update));
  RETURN_IF_ERROR(site.CheckShape(2, {update[0]}));
  return InferSame(site);
}

absl::Status OneHot(Site& site) {
  ASSIGN_OR_RETURN(const Dim depth, site.Scalar(1));
  if (Below(depth, 1)) return Invalid("depth must be positive, but is ", depth.ToString());
  RETURN_IF_ERROR(site.CheckShape(2, {2}));
  std::optional<Shape> shape = site[0].shape;
  if (shape) {
    ASSIGN_OR_RETURN(const int axis, ReadAxis(site.node(), std::ssize(*shape) + 1, -1));
    shape->insert(shape->begin() + axis, depth);
  }
  return site.Set(0, site.dtype(2), std::move(shape));
}

Dim UpTo(const Dim& most) { return most == 0 ? 0 : Dim::Unknown(true, 0, most.upper_bound()); }

absl::Status NonZero(Site& site) {
  const Shape* input = site.shape(0);
  // ONNX and its runtimes differ over the rank of a scalar here.
  const bool ranked = input != nullptr && !input->empty();
  return site.Set(0, DType::kInt64,
                  Shape{ranked ? std::ssize(*input) : Dim::Unknown(),
                        input != nullptr ? UpTo(Product(*input)) : Dim::Unknown()});
}

// The input with `count` entries along the axis, or flattened to them where no axis is given.
absl::Status SetSelection(Site& site, const Dim& count) {
  if (site.node().FindAttribute("axis") == nullptr) return site.Set(Shape{count});
  std::optional<Shape> shape = site[0].shape;
  if (shape) {
    ASSIGN_OR_RETURN(const int axis, ReadAxis(site.node(), std::ssize(*shape), 0));
    (*shape)[axis] = count;
  }
  return site.Set(std::move(shape));
}

absl::Status Compress(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(1, 1));
  if (site.dtype(1) != DType::kBool && site.dtype(1) != DType::kUndefined) {
    return Invalid("the condition must hold booleans, but is ", site[1].ToString());
  }
  return SetSelection(site, UpTo(site.dim(1, 0)));
}

absl::Status Unique(Site& site) {
  Dim entries = site.shape(0) != nullptr ? Product(*site.shape(0)) : Dim::Unknown();
  if (site.shape(0) != nullptr && site.node().FindAttribute("axis") != nullptr) {
    ASSIGN_OR_RETURN(const int axis, ReadAxis(site.node(), std::ssize(*site.shape(0)), 0));
    entries = site.dim(0, axis);
  }
  const Dim count = UpTo(entries);
  for (int slot = 1; slot < 4; ++slot) {
    RETURN_IF_ERROR(site.Set(slot, DType::kInt64, Shape{slot == 2 ? entries : count}));
  }
  return SetSelection(site, count);
}

absl::Status ReverseSequence(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(0, 2, INT_MAX));
  const int64_t batch = site.node().GetInt("batch_axis", 1);
  if ((batch != 0 && batch != 1) || site.node().GetInt("time_axis", 0) != 1 - batch) {
    return Invalid("batch_axis and time_axis must be 0 and 1, in either order");
  }
  RETURN_IF_ERROR(site.CheckShape(1, {site.dim(0, static_cast<int>(batch))}));
  return InferSame(site);
}

absl::Status Reduce(Site& site) {
  const bool positions = site.node().op.starts_with("Arg");
  const DType dtype = positions ? DType::kInt64 : site.dtype(0);
  const Shape* input = site.shape(0);
  const bool keep = site.node().GetInt("keepdims", 1) != 0;
  if (input == nullptr) {
    const bool all = !positions && !keep && !site.Ints(1, "axes").given &&
                     site.node().GetInt("noop_with_empty_axes", 0) == 0;
    return site.Set(0, dtype, all ? std::optional(Shape()) : std::nullopt);
  }
  Shape shape;
  if (site.has(1) && !site.Ints(1).constants()) {
    for (const Dim& size : *input) shape.push_back(size == 1 ? size : Dim::Unknown());
    return site.Set(0, dtype, keep ? std::optional(shape) : std::nullopt);
  }
  ASSIGN_OR_RETURN(const Reduction reduction, ReadReduction(site));
  if (positions && std::ranges::count(*input, Dim(0)) == 1 && site[0].dims() &&
      (*input)[reduction.axes[0]] == 0) {
    return Invalid("axis ", reduction.axes[0], " of ", site[0].ToString(), " is empty");
  }
  for (int axis = 0; axis < std::ssize(*input); ++axis) {
    if (!std::binary_search(reduction.axes.begin(), reduction.axes.end(), axis)) {
      shape.push_back((*input)[axis]);
    } else if (keep) {
      shape.emplace_back(1);
    }
  }
  return site.Set(0, dtype, std::move(shape));
}

absl::Status Softmax(Site& site) {
  if (const Shape* input = site.shape(0)) {
    RETURN_IF_ERROR(ReadSoftmaxAxes(site.node(), static_cast<int>(input->size())).status());
  }
  return InferSame(site);
}

absl::Status Cumulate(Site& site) {
  ASSIGN_OR_RETURN(const Dim axis, site.Scalar(1));
  if (axis.is_constant() && site.shape(0) != nullptr)
    RETURN_IF_ERROR(ReadCumulation(site).status());
  return InferSame(site);
}

absl::Status InferTopK(Site& site) {
  ASSIGN_OR_RETURN(const Dim k, ReadTopKCount(site));
  std::optional<Shape> shape = site[0].shape;
  if (shape) {
    ASSIGN_OR_RETURN(const int axis, ReadAxis(site.node(), std::ssize(*shape), -1));
    (*shape)[axis] = k;
  }
  RETURN_IF_ERROR(site.Set(1, DType::kInt64, shape));
  return site.Set(std::move(shape));
}

constexpr Slots kSecondSlot = SlotsOf(1);
constexpr Rule Reducer(std::string_view op) { return {op, Reduce, 1, 0, kSecondSlot}; }

constexpr Rule kIndexingRules[] = {
    {"ArgMax", Reduce},
    {"ArgMin", Reduce},
    {"Compress", Compress, 2},
    {"CumProd", Cumulate, 2, 0, kSecondSlot},
    {"CumSum", Cumulate, 2, 0, kSecondSlot},
    {"Gather", Gather, 2, 0, kSecondSlot},
    {"GatherElements", GatherElements, 2, 0, kSecondSlot},
    {"GatherND", GatherNd, 2, 0, kSecondSlot},
    {"Hardmax", Softmax},
    {"LogSoftmax", Softmax},
    {"NonZero", NonZero},
    {"OneHot", OneHot, 3},
    Reducer("ReduceL1"),
    Reducer("ReduceL2"),
    Reducer("ReduceLogSum"),
    Reducer("ReduceLogSumExp"),
    Reducer("ReduceMax"),
    Reducer("ReduceMean"),
    Reducer("ReduceMin"),
    Reducer("ReduceProd"),
    Reducer("ReduceSum"),
    Reducer("ReduceSumSquare"),
    {"ReverseSequence", ReverseSequence, 2, 0, kSecondSlot},
    {"Scatter", ScatterElements, 3, SlotsOf(0, 2), kSecondSlot},
    {"ScatterElements", ScatterElements, 3, SlotsOf(0, 2), kSecondSlot},
    {"ScatterND", ScatterNd, 3, SlotsOf(0, 2), kSecondSlot},
    {"Softmax", Softmax},
    {"TensorScatter", TensorScatter, 2, SlotsOf(0, 1), SlotsOf(2)},
    {"TopK", InferTopK, 1, 0, kSecondSlot},
    {"Unique", Unique},
};

}  // namespace

absl::Span<const Rule> IndexingRules() { return kIndexingRules; }

}  // namespace onnxopt
