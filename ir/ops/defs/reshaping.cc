// Rules for operators that make, rearrange, join or cut tensors.
#include <algorithm>
#include <cmath>
#include <vector>

#include "ir/ops/slice.h"
#include "ir/shapes/rule.h"
#include "onnxopt/axes.h"

namespace onnxopt {
namespace {

std::optional<Shape> UnknownSizes(std::optional<int64_t> rank) {
  if (!rank || *rank < 0) return std::nullopt;
  Shape shape;
  for (int64_t i = 0; i < *rank; ++i) shape.push_back(Dim::Unknown());
  return shape;
}

absl::Status Identity(Site& site) {
  if (Fact* fact = site.output(0)) {
    *fact = site[0];
    if (!site.node().domain.empty()) {
      fact->elements.reset();
      fact->constant.reset();
    }
  }
  return absl::OkStatus();
}

template <typename T>
std::optional<Tensor> ScalarOrList(const Node& node, std::string_view name, DType dtype) {
  if (const T* one = node.Get<T>(name)) return Tensor::Of<T>(dtype, {}, {*one});
  const auto* list = node.Get<std::vector<T>>(absl::StrCat(name, "s"));
  if (list == nullptr) return std::nullopt;
  return Tensor::Of<T>(dtype, {std::ssize(*list)}, *list);
}

absl::Status Constant(Site& site) {
  const Node& node = site.node();
  if (site.output(0) == nullptr) return absl::OkStatus();
  if (const Tensor* tensor = node.Get<Tensor>("value")) {
    *site.output(0) = FactOf(*tensor);
    return absl::OkStatus();
  }
  if (const auto* sparse = node.Get<SparseTensor>("sparse_value")) {
    return site.Set(0, sparse->values.dtype(), ToShape(sparse->dims));
  }
  std::optional<Tensor> tensor = ScalarOrList<int64_t>(node, "value_int", DType::kInt64);
  if (!tensor) tensor = ScalarOrList<float>(node, "value_float", DType::kFloat32);
  if (!tensor) tensor = ScalarOrList<std::string>(node, "value_string", DType::kString);
  if (!tensor) return Invalid("it has no value");
  *site.output(0) = FactOf(*tensor);
  return absl::OkStatus();
}

absl::Status ConstantOfShape(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(0, 0, 1));
  const Tensor* value = site.node().Get<Tensor>("value");
  if (value != nullptr && (value->size() != 1 || !value->has_data())) {
    return Invalid("attribute 'value' must have one element");
  }
  return site.Set(0, value != nullptr ? value->dtype() : DType::kFloat32, site.Ints(0).values);
}

absl::Status ShapeOf(Site& site) {
  if (site.shape(0) == nullptr) return site.Set(0, DType::kInt64, UnknownSizes(1));
  const auto [first, last] = ReadShapeRange(site.node(), static_cast<int>(site.shape(0)->size()));
  return site.Set(0, DType::kInt64, Shape{last - first});
}

absl::Status Size(Site& site) { return site.Set(0, DType::kInt64, Shape()); }

absl::Status Range(Site& site) {
  ASSIGN_OR_RETURN(const Dim start, site.Scalar(0));
  ASSIGN_OR_RETURN(const Dim limit, site.Scalar(1));
  ASSIGN_OR_RETURN(const Dim delta, site.Scalar(2));
  if (!IsFloat(site.dtype(0))) {
    if (delta == 0) return Invalid("delta is zero");
    return site.Set(Shape{Max(CeilDiv(limit - start, delta), 0)});
  }
  const absl::StatusOr<double> real[] = {site.Real(0), site.Real(1), site.Real(2)};
  if (!real[0].ok() || !real[1].ok() || !real[2].ok()) {
    return site.Set(Shape{Dim::Unknown(start.depends_on_data() || limit.depends_on_data() ||
                                       delta.depends_on_data())});
  }
  // The distance is rounded to the operands' precision, so from 0.1 to 0.4 there are four tenths.
  double distance = *real[1] - *real[0];
  if (site.dtype(0) != DType::kFloat64) distance = static_cast<float>(distance);
  const double count = std::ceil(distance / *real[2]);
  if (*real[2] == 0 || !(count < 0x1p62)) return Invalid("the range has no end");
  return site.Set(Shape{static_cast<int64_t>(std::max(count, 0.0))});
}

absl::Status Reshape(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(1, 0, 1));
  const IntList target = site.Ints(1, site.opset() < 5 ? "shape" : "");
  if (!target.given) return Invalid("input 1 is missing");
  const std::optional<Shape>& wanted = target.values;
  if (!wanted) return site.Set(std::nullopt);
  const Shape* input = site.shape(0);
  const auto mismatch = [&] {
    return Invalid("cannot reshape ", site[0].ToString(), " to ", FormatShape(*wanted));
  };
  const bool zero_copies = site.node().GetInt("allowzero", 0) == 0;
  Shape shape = *wanted;
  Axes open;  // The axes that are, or may be, -1.
  std::optional<int> inferred;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    Dim& size = shape[axis];
    if (Below(size, -1) || (size == -1 && inferred)) return mismatch();
    if (size == -1) inferred = axis;
    if (size.lower_bound() < 0) {
      open.push_back(axis);
    } else if (zero_copies && size.lower_bound() == 0) {
      if (input != nullptr && axis >= std::ssize(*input)) {
        if (size == 0) return mismatch();
        size = size.AtLeast(1);
      } else {
        size = NonzeroOr(size, site.dim(0, axis));
      }
    }
  }
  const Dim count = input != nullptr ? Product(*input) : Dim::Unknown();
  for (const int axis : open) {
    if (axis == inferred) continue;
    if (inferred) {  // There is only one -1, so this is a size.
      const Dim size = shape[axis].AtLeast(0);
      const bool copies = zero_copies && (input == nullptr || axis < std::ssize(*input));
      shape[axis] = copies ? NonzeroOr(size, site.dim(0, axis)) : size;
      continue;
    }
    shape[axis] = 1;
    if (open.size() == 1 && Below(0, Product(shape))) {
      inferred = axis;
    } else {
      shape[axis] = Dim::Unknown(count.depends_on_data() || Product(*wanted).depends_on_data() ||
                                 (*wanted)[axis].depends_on_data());
    }
  }
  if (inferred) {
    shape[*inferred] = 1;
    const Dim rest = Product(shape);
    if (rest == 0) return mismatch();
    shape[*inferred] = FloorDiv(count, rest);
  }
  if (const Dim result = Product(shape); Differ(result, count) || result.overflowed()) {
    return mismatch();
  }
  return site.Set(std::move(shape));
}

absl::Status Flatten(Site& site) {
  const Shape* input = site.shape(0);
  if (input == nullptr) return site.Set(UnknownSizes(2));
  int64_t axis = site.node().GetInt("axis", 1);
  if (axis != std::ssize(*input)) {
    ASSIGN_OR_RETURN(axis, NormalizeAxis(axis, std::ssize(*input)));
  }
  const absl::Span<const Dim> sizes = *input;
  return site.Set(Shape{Product(sizes.first(axis)), Product(sizes.subspan(axis))});
}

// The rank after adding or removing as many axes as the list has.
std::optional<int64_t> ChangedRank(const Site& site, int sign) {
  const IntList axes = site.Ints(1, "axes");
  if (site.shape(0) == nullptr || !axes.values || axes.values->empty()) return std::nullopt;
  return std::ssize(*site.shape(0)) + sign * std::ssize(*axes.values);
}

absl::Status Squeeze(Site& site) {
  ASSIGN_OR_RETURN(const std::optional<Axes> axes, ReadSqueezeAxes(site));
  if (!axes) return site.Set(UnknownSizes(ChangedRank(site, -1)));
  Shape shape = *site.shape(0);
  for (auto axis = axes->rbegin(); axis != axes->rend(); ++axis) shape.erase(shape.begin() + *axis);
  return site.Set(std::move(shape));
}

absl::Status Unsqueeze(Site& site) {
  ASSIGN_OR_RETURN(const std::optional<Axes> axes, ReadUnsqueezeAxes(site));
  if (!axes) return site.Set(UnknownSizes(ChangedRank(site, 1)));
  Shape shape = *site.shape(0);
  for (const int axis : *axes) shape.insert(shape.begin() + axis, 1);
  return site.Set(std::move(shape));
}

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

template <absl::StatusOr<Shape> (*kRead)(const Operands&)>
absl::Status ByReader(Site& site) {
  if (site.shape(0) == nullptr) return site.Set(std::nullopt);
  ASSIGN_OR_RETURN(Shape shape, kRead(site));
  return site.Set(std::move(shape));
}

absl::Status Expand(Site& site) {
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
  return InferSame(site);
}

constexpr Slots kSecond = SlotsOf(1);
constexpr Rule kReshapingRules[] = {
    {"CenterCropPad", CenterCropPad, 2, 0, kSecond},
    {"Concat", Concat, -1, kEverySlot},
    {"Constant", Constant, 0},
    {"ConstantOfShape", ConstantOfShape, 1, 0, SlotsOf(0)},
    {"DepthToSpace", MoveBlocks},
    {"Expand", Expand, 2, 0, kSecond},
    {"Flatten", Flatten},
    {.op = "Identity", .infer = Identity, .containers = true},
    {"Pad", ByReader<PadOutputShape>, 1, SlotsOf(0, 2), SlotsOf(1, 3)},
    {"Range", Range, 3, kEverySlot},
    {"Reshape", Reshape, 1, 0, kSecond},
    {"Shape", ShapeOf},
    {"Size", Size},
    {"Slice", ByReader<SliceOutputShape>, 1, 0, SlotsOf(1, 2, 3, 4)},
    {"SpaceToDepth", MoveBlocks},
    {"Split", Split, 1, 0, kSecond},
    {"Squeeze", Squeeze, 1, 0, kSecond},
    {"Tile", Tile, 2, 0, kSecond},
    {"Transpose", Transpose},
    {"Trilu", Trilu, 1, 0, kSecond},
    {"Unsqueeze", Unsqueeze, 1, 0, kSecond},
};

}  // namespace

absl::Span<const Rule> ReshapingRules() { return kReshapingRules; }

}  // namespace onnxopt
