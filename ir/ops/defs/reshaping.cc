// Operators that make a tensor, measure it, or give it another shape.
#include <algorithm>
#include <array>
#include <cmath>

#include "ir/ops/defs/family.h"
#include "ir/ops/defs/tracking.h"
#include "ir/ops/slice.h"
#include "onnxopt/weights.h"

namespace onnxopt {
namespace {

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

absl::Status Constant(Site& site) {
  for (const Attribute& attribute : site.node().attributes()) {
    if (const auto* sparse = std::get_if<SparseTensor>(&attribute.data)) {
      return site.Set(0, sparse->values.dtype(), ToShape(sparse->dims));
    }
    if (const std::optional<Tensor> tensor = DenseValue(attribute)) {
      if (site.output(0) != nullptr) *site.output(0) = FactOf(*tensor);
      return absl::OkStatus();
    }
  }
  return Invalid("it has no value");
}

absl::Status ConstantOfShape(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(0, 0, 1));
  const Tensor* value = site.node().Get<Tensor>("value");
  if (value != nullptr && (value->size() != 1 || !value->has_data())) {
    return Invalid("attribute 'value' must have one element");
  }
  return site.Set(0, value != nullptr ? value->dtype() : DType::kFloat32, site.Ints(0).values);
}

Value* ExpandConstantOfShape(Expansion& b) {
  const Tensor* value = b.node().Get<Tensor>("value");
  if (value != nullptr && value->size() != 1) return nullptr;
  Value* scalar = value ? b.Constant(value->Reshaped({})) : b.Scalar(DType::kFloat32, 0);
  return b.Op("Expand", scalar, b.input(0));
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

// Floats are added up in ONNX Runtime and multiplied in ONNX, which agree only where both are
// exact.
Finding DisputeRange(const Operands& in) {
  const absl::StatusOr<double> start = in.Real(0);
  const absl::StatusOr<double> limit = in.Real(1);
  const absl::StatusOr<double> delta = in.Real(2);
  if (!start.ok() || !limit.ok() || !delta.ok()) return std::nullopt;
  bool exact = false;
  if (IsFloat(in[0].dtype)) {
    int exponent = 0;
    std::frexp(std::abs(*start) + std::abs(*limit) + std::abs(*delta), &exponent);
    const double unit = std::ldexp(1, exponent - (in[0].dtype == DType::kFloat64 ? 53 : 24));
    exact = std::ranges::all_of(std::array{*start, *limit, *delta},
                                [&](double value) { return std::fmod(value, unit) == 0; });
  } else {
    exact = std::abs(*limit - *start) < std::ldexp(1, std::min(BitWidth(in[0].dtype) - 1, 53));
  }
  return exact ? Finding() : OverSizes("a range whose steps round or overflow");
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
    shape[*inferred] = FloorDiv(count, rest).AtLeast(count.lower_bound() > 0 ? 1 : 0);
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

}  // namespace

void AddReshapingOps(OpRegistry& ops) {
  // clang-format off
  ops.Add({.name = "Constant", .inputs = {0}, .infer = Constant, .traits = kNoWork,
           .follow = tracking::Constant});
  ops.Add({.name = "ConstantOfShape", .since = 9, .inputs = WithSizes(1, k0),
           .infer = ConstantOfShape, .traits = kOnlyMoves, .cost = {0},
           .expand = ExpandConstantOfShape, .follow = tracking::ConstantOfShape});
  ops.Add({.name = "Range", .since = 11,
           .inputs = {.required = 3, .same_type = kEverySlot, .host = k0 | k1 | k2}, .infer = Range,
           .traits = kTypeBound, .follow = tracking::Range, .dispute = DisputeRange});
  ops.Add({.name = "Shape", .inputs = {.shape_only = k0}, .infer = ShapeOf,
           .traits = kNoWork | kOnlyMoves, .follow = tracking::ShapeOf});
  ops.Add({.name = "Size", .inputs = {.shape_only = k0}, .infer = Size,
           .traits = kNoWork | kOnlyMoves, .follow = tracking::Size});

  ops.Add({.name = "Identity", .infer = Identity,
           .traits = kView | kContainers | kOnlyMoves | kTimeless, .follow = tracking::Copy});
  ops.Add({.name = "Flatten", .infer = Flatten, .traits = kView | kMoves, .follow = tracking::Copy});
  ops.Add({.name = "Reshape", .inputs = WithSizes(1, k1), .infer = Reshape, .traits = kView | kMoves,
           .follow = tracking::Copy});
  ops.Add({.name = "Squeeze", .inputs = WithSizes(1, k1), .infer = Squeeze, .traits = kView | kMoves,
           .follow = tracking::Copy, .moved = {{"axes", 13, 1}}});
  ops.Add({.name = "Unsqueeze", .inputs = WithSizes(1, k1), .infer = Unsqueeze,
           .traits = kView | kMoves, .follow = tracking::Copy, .moved = {{"axes", 13, 1}}});

  // What lowering adds. To any other runtime, each is an Identity.
  AddEach(ops, "onnxopt:MemcpyFromHost onnxopt:MemcpyToHost onnxopt:MemcpyPeer",
          {.infer = Identity, .traits = kContainers, .follow = tracking::Copy});
  ops.Add({.name = "onnxopt:Relayout", .infer = Identity, .traits = kContainers,
           .layout = LayoutRule::kAny, .follow = tracking::Copy});
  ops.Add({.name = "onnxopt:HostWait", .inputs = {.shape_only = kEverySlot}, .infer = Identity,
           .traits = kContainers | kNoWork});
  // clang-format on
}

}  // namespace onnxopt
