// Operators that resize or sample images, and those of detectors.
#include <algorithm>
#include <cmath>
#include <limits>

#include "ir/ops/defs/family.h"
#include "ir/ops/resize.h"
#include "ir/ops/window.h"

namespace onnxopt {
namespace {

constexpr char kCoordinates[] = "coordinate_transformation_mode";

absl::Status InferResize(Site& site) {
  if (site.shape(0) == nullptr) return site.Set(std::nullopt);
  ASSIGN_OR_RETURN(Shape shape, ResizeOutputShape(site));
  return site.Set(std::move(shape));
}

Demand ResizeDemand(const Operands& in, const Fact& result) {
  if (in[0].rank() != result.rank()) return {};
  double widest = 1;  // Axes are resized one by one, and those that grow may come first.
  for (int axis = 0; axis < result.rank(); ++axis) {
    widest *= std::max({1.0, EstimateAxis(in[0], axis), EstimateAxis(result, axis)});
  }
  return {widest * 4 * std::max(result.rank(), 0), widest * 16};
}

Finding DisputeResize(const Operands& in) {
  const Node& node = in.node();
  const std::string_view coordinates = node.GetString(kCoordinates, "");
  const bool aligns = coordinates == "align_corners" || coordinates == "pytorch_half_pixel";
  if (coordinates == "tf_crop_and_resize") {
    return in.has(3) ? OverElements(true, "cropping") : OverSizes("the size of a scaled crop");
  }
  if (in.has(3)) return std::nullopt;
  const int slot = in.opset() < 11 ? 1 : 2;
  std::optional<std::vector<double>> scales = in.Reals(slot);
  if (const auto* attribute = node.Get<std::vector<float>>("scales")) {
    scales.emplace(attribute->begin(), attribute->end());
  }
  if (!scales) return OverElements(coordinates == "align_corners", "align_corners with scales");
  const int64_t rank = in[0].shape ? std::ssize(*in[0].shape) : 0;
  Finding finding;
  for (int64_t i = 0; i < std::ssize(*scales); ++i) {
    const double scale = (*scales)[i];
    int64_t axis = Along(node, "axes", i, i);
    axis += axis < 0 ? rank : 0;
    const auto size = axis >= 0 && axis < rank ? (*in[0].shape)[axis].constant() : std::nullopt;
    const double length = static_cast<double>(size.value_or(1)) * scale;
    if (size && std::floor(length) != std::floor(static_cast<float>(length))) {
      return OverSizes("the precision in which a size is scaled");
    }
    const bool unchanged = size && scale != 1 && std::floor(length) == static_cast<double>(*size);
    const bool fractional = length != std::floor(length);
    if (unchanged ||
        (aligns && fractional && (coordinates == "align_corners" || length < 2 * scale))) {
      finding = OverElements(true, "a scale that gives a fractional length");
    }
  }
  return finding;
}

absl::Status AdaptResize(Expansion& b, Node& copy, DType /*dtype*/) {
  if (b.node().opset() >= 11 || b.opset() < 10) {
    const std::string_view coordinates = copy.GetString(kCoordinates, "");
    return ModeIsMissing((b.opset() < 19 && coordinates == "half_pixel_symmetric") ||
                         (b.Crosses(13) && coordinates == "tf_half_pixel_for_nn"));
  }
  copy.op = "Resize";
  if (b.opset() < 11) return absl::OkStatus();
  Value* scales = copy.input(1);
  copy.SetInput(1, b.opset() < 13 ? b.Constant(DType::kFloat32, {0}, {}) : nullptr);
  copy.SetInput(2, scales);
  copy.SetAttribute({kCoordinates, std::string("asymmetric")});
  if (copy.GetString("mode", "nearest") != "nearest") return absl::OkStatus();
  copy.SetAttribute({"nearest_mode", std::string("floor")});
  if (b.node().op == "Upsample") return absl::OkStatus();
  if (scales != nullptr && scales->constant() != nullptr) {
    ASSIGN_OR_RETURN(const std::vector<double> factors, ReadDoubles(*scales->constant()));
    if (std::ranges::all_of(factors, [](double f) { return f >= 1; })) return absl::OkStatus();
  }
  return Unsupported("it may shrink an axis, and then rounds as no later mode does");
}

absl::Status GridSample(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(1, 3, INT_MAX));
  if (site.shape(1) == nullptr) return site.Set(std::nullopt);
  Shape shape = *site.shape(1);
  RETURN_IF_ERROR(site.CheckRank(0, static_cast<int>(shape.size())));
  shape.front() = site.dim(0, 0);
  shape.back() = std::ssize(shape) - 2;
  RETURN_IF_ERROR(site.CheckShape(1, shape));
  shape.pop_back();
  shape.insert(shape.begin() + 1, site.dim(0, 1));
  return site.Set(std::move(shape));
}

Demand GridSampleDemand(const Operands& /*in*/, const Fact& result) {
  return {Extent(result) * std::pow(4.0, std::max(result.rank(), 0))};
}

absl::Status AdaptGridSample(Expansion& b, Node& copy, DType /*dtype*/) {
  if (!b.Crosses(20)) return absl::OkStatus();
  if (b.opset() < 20 && b.rank() != 4) return Unsupported("only images are sampled there");
  const std::string mode(copy.GetString("mode", ""));
  if (mode.size() < 2 || mode == "nearest") return absl::OkStatus();
  copy.SetAttribute({"mode", b.opset() < 20 ? "bi" + mode : mode.substr(2)});
  return absl::OkStatus();
}

absl::Status AffineGrid(Site& site) {
  std::optional<Shape> shape = site.Ints(1).values;
  if (!shape) return site.Set(std::nullopt);
  const int64_t rank = std::ssize(*shape) - 2;
  if (rank != 2 && rank != 3) return Invalid("size must have 4 or 5 entries");
  RETURN_IF_ERROR(site.CheckShape(0, {shape->front(), rank, rank + 1}));
  shape->erase(shape->begin() + 1);
  shape->emplace_back(rank);
  return site.Set(std::move(shape));
}

absl::Status Col2Im(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(0, 3));
  const IntList image = site.Ints(1);
  const IntList block = site.Ints(2);
  if (!image.values || !block.values) return site.Set(std::nullopt);
  if (site[0].dims() && image.constants() && block.constants()) {
    RETURN_IF_ERROR(ReadCol2Im(site).status());
  }
  Shape shape = {site.dim(0, 0), FloorDiv(site.dim(0, 1), Product(*block.values))};
  shape.insert(shape.end(), image.values->begin(), image.values->end());
  return site.Set(std::move(shape));
}

absl::Status RoiAlign(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(0, 4));
  RETURN_IF_ERROR(site.CheckRank(1, 2));
  RETURN_IF_ERROR(site.CheckShape(1, {site.dim(1, 0), 4}));
  RETURN_IF_ERROR(site.CheckShape(2, {site.dim(1, 0)}));
  return site.Set(Shape{site.dim(1, 0), site.dim(0, 1), site.node().GetInt("output_height", 1),
                        site.node().GetInt("output_width", 1)});
}

// A region's coordinates decide how many samples it takes.
Demand RoiAlignDemand(const Operands& /*in*/, const Fact& /*result*/) {
  return {std::numeric_limits<double>::infinity()};
}

Finding DisputeRoiAlign(const Operands& in) {
  return OverElements(in.node().GetString("mode", "avg") == "max", "mode max");
}

absl::Status AdaptRoiAlign(Expansion& b, Node& copy, DType /*dtype*/) {
  const std::string old_mode = "output_half_pixel";
  if (!b.Crosses(16)) return absl::OkStatus();
  if (b.opset() >= 16) {
    copy.SetAttribute({kCoordinates, old_mode});
  } else if (copy.GetString(kCoordinates, "") == old_mode) {
    copy.RemoveAttribute(kCoordinates);
  } else {
    return Unsupported("its half-pixel coordinates do not exist there");
  }
  return absl::OkStatus();
}

absl::Status MaxRoiPool(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(0, 4));
  RETURN_IF_ERROR(site.CheckRank(1, 2));
  RETURN_IF_ERROR(site.CheckShape(1, {site.dim(1, 0), 5}));
  const absl::Span<const int64_t> pooled = site.node().GetInts("pooled_shape");
  if (pooled.size() != 2) return Invalid("pooled_shape must have two entries");
  return site.Set(Shape{site.dim(1, 0), site.dim(0, 1), pooled[0], pooled[1]});
}

Demand MaxRoiPoolDemand(const Operands& in, const Fact& result) {
  return {Extent(result) * Extent(in[0], 2)};
}

absl::Status NonMaxSuppression(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(1, 3));
  RETURN_IF_ERROR(site.CheckShape(0, {site.dim(1, 0), site.dim(1, 2), 4}));
  return site.Set(0, DType::kInt64, Shape{Dim::Unknown(), 3});
}

absl::Status ImageDecoder(Site& site) {
  const bool grey = site.node().GetString("pixel_format", "RGB") == "Grayscale";
  return site.Set(0, DType::kUint8, Shape{Dim::Unknown(), Dim::Unknown(), grey ? 1 : 3});
}

}  // namespace

void AddImageOps(OpRegistry& ops) {
  // clang-format off
  const Cost resize = {.flops = 8, .demand = ResizeDemand};
  ops.Add({.name = "Resize", .since = 10, .inputs = {.integers = k3, .host = k1 | k2 | k3},
           .infer = InferResize, .traits = kTypeBound, .cost = resize, .layout = LayoutRule::kAny,
           .dispute = DisputeResize, .adapt = AdaptResize});
  ops.Add({.name = "Upsample", .inputs = {.host = k1}, .infer = InferResize, .traits = kTypeBound,
           .cost = resize, .layout = LayoutRule::kAny, .dispute = DisputeResize,
           .moved = {{"scales", 9, 1}}, .adapt = AdaptResize});
  ops.Add({.name = "GridSample", .since = 16, .inputs = {2}, .infer = GridSample,
           .cost = {.flops = 32, .demand = GridSampleDemand}, .adapt = AdaptGridSample});
  ops.Add({.name = "AffineGrid", .since = 20, .inputs = WithSizes(2, k1), .infer = AffineGrid});
  ops.Add({.name = "Col2Im", .since = 18, .inputs = WithSizes(3, k1 | k2), .infer = Col2Im});
  ops.Add({.name = "RoiAlign", .since = 10, .inputs = {3, k0 | k1, k2}, .infer = RoiAlign,
           .cost = {.flops = 32, .demand = RoiAlignDemand}, .dispute = DisputeRoiAlign,
           .adapt = AdaptRoiAlign});
  ops.Add({.name = "MaxRoiPool", .inputs = {2, kEverySlot}, .infer = MaxRoiPool,
           .cost = {.demand = MaxRoiPoolDemand}});
  ops.Add({.name = "NonMaxSuppression", .since = 10,
           .inputs = {.required = 2, .same_type = k0 | k1, .integers = k2, .host = k2 | k3 | k4},
           .infer = NonMaxSuppression, .cost = {32}});
  ops.Add({.name = "ImageDecoder", .since = 20, .infer = ImageDecoder});
  // clang-format on
}

}  // namespace onnxopt
