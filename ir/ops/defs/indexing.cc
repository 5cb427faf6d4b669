// Operators that select elements by indices or conditions.
#include <algorithm>
#include <cmath>

#include "ir/ops/defs/family.h"
#include "ir/ops/defs/tracking.h"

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
  return site.Set(site[0].shape);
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
  return site.Set(site[0].shape);
}

absl::Status AdaptScatter(Expansion& b, Node& copy, DType /*dtype*/) {
  if (copy.op == "Scatter" && b.opset() >= 11) copy.op = "ScatterElements";
  const std::string reduction(copy.GetString("reduction", ""));
  if (reduction == "none") copy.RemoveAttribute("reduction");
  return ModeIsMissing(b.opset() < 18 && (reduction == "max" || reduction == "min"));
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
  return site.Set(site[0].shape);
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

Value* ExpandOneHot(Expansion& b) {
  const absl::StatusOr<double> classes = b.in().Real(1);
  const std::optional<std::vector<double>> values = b.in().Reals(2);
  const bool fits = classes.ok() && *classes >= 1 && *classes <= kMaxTableElements;
  const bool exact = values && values->size() == 2 &&
                     std::max(std::abs((*values)[0]), std::abs((*values)[1])) < 0x1p53;
  if (!fits || !exact || b.rank() < 0) return nullptr;
  if (b.dtype() != DType::kInt32 && b.dtype() != DType::kInt64) return nullptr;
  const auto depth = static_cast<int64_t>(*classes);
  const int64_t given = b.node().GetInt("axis", -1);
  const int64_t axis = given < 0 ? given + b.rank() + 1 : given;
  if (axis < 0 || axis > b.rank()) return nullptr;

  Value* index = b.AlongAxes("Unsqueeze", b.input(0), {axis});
  Dims dims(b.rank() + 1 - axis, 1);
  dims[0] = depth;
  const auto matches = [&](int64_t first) {
    std::vector<double> positions(depth);
    std::iota(positions.begin(), positions.end(), static_cast<double>(first));
    return b.Op("Equal", index, b.Constant(b.dtype(), dims, positions));
  };
  Value* from_start = matches(0);
  Value* hot = b.Op("Or", from_start, matches(-depth));
  Value* on = b.Scalar(b.in()[2].dtype, (*values)[1]);
  return b.Where(hot, on, b.Scalar(b.in()[2].dtype, (*values)[0]));
}

Finding DisputeOneHot(const Operands& in) {
  return OverElements(in.opset() < 11, "a negative index before opset 11");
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

Finding DisputeNonZero(const Operands& in) {
  return in[0].rank() == 0 ? OverSizes("a scalar's axes") : std::nullopt;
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
  return site.Set(site[0].shape);
}

}  // namespace

void AddIndexingOps(OpRegistry& ops) {
  // clang-format off
  constexpr OpInputs kByIndices = {.required = 2, .integers = k1};
  constexpr OpInputs kUpdates = {.required = 3, .same_type = k0 | k2, .integers = k1};
  ops.Add({.name = "Gather", .inputs = kByIndices, .infer = Gather, .traits = kMoves | kGathers,
           .cost = {0}, .follow = tracking::Gather});
  ops.Add({.name = "GatherElements", .since = 11, .inputs = kByIndices, .infer = GatherElements,
           .traits = kMoves | kGathers, .cost = {0}});
  ops.Add({.name = "GatherND", .since = 11, .inputs = kByIndices, .infer = GatherNd,
           .traits = kMoves | kGathers, .cost = {0}});
  ops.Add({.name = "Scatter", .since = 9, .inputs = kUpdates, .infer = ScatterElements,
           .adapt = AdaptScatter});
  ops.Add({.name = "ScatterElements", .since = 11, .inputs = kUpdates, .infer = ScatterElements,
           .traits = kSelects, .follow = tracking::Scatter, .adapt = AdaptScatter});
  ops.Add({.name = "ScatterND", .since = 11, .inputs = kUpdates, .infer = ScatterNd,
           .traits = kSelects, .follow = tracking::Scatter, .adapt = AdaptScatter});
  ops.Add({.name = "TensorScatter", .since = 24, .inputs = {2, k0 | k1, k2}, .infer = TensorScatter});
  ops.Add({.name = "ReverseSequence", .since = 10, .inputs = kByIndices, .infer = ReverseSequence,
           .traits = kMoves});
  ops.Add({.name = "OneHot", .since = 9, .inputs = {.required = 3, .host = k1}, .infer = OneHot,
           .expand = ExpandOneHot, .follow = tracking::OneHot, .dispute = DisputeOneHot});
  ops.Add({.name = "Compress", .since = 9, .inputs = {.required = 2, .conditions = k1},
           .infer = Compress, .traits = kMoves});
  ops.Add({.name = "NonZero", .since = 9, .infer = NonZero, .traits = kMoves,
           .dispute = DisputeNonZero});
  ops.Add({.name = "Unique", .since = 11, .infer = Unique, .cost = {32}});
  // clang-format on
}

}  // namespace onnxopt
