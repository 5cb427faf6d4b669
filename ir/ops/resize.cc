#include "ir/ops/resize.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/strings/str_join.h"
#include "onnxopt/axes.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

// Sizes and coordinates are computed in single precision, as ONNX Runtime does: 10 * 0.7f is 7.

struct Geometry {
  Axes axes;  // Those that the operands speak of.
  Shape output;
  std::vector<float> scales;  // For every axis, where the sizes are constants.
};

bool IsOld(const Node& node) { return node.op == "Upsample" || node.opset() < 11; }

bool IsEmpty(const Operands& in, int slot) {
  return !in.has(slot) || (in[slot].shape && Product(*in[slot].shape) == 0);
}

Dim FromFloat(float size) {
  return size < 0x1p62F ? static_cast<int64_t>(size) : Dim(1) + Dim::kNoUpper;
}

Dim Scaled(const Dim& size, float scale) {
  if (scale == 1) return size;
  if (size.is_constant()) return FromFloat(static_cast<float>(size.lower_bound()) * scale);
  // A scale of few binary digits multiplies exactly.
  constexpr int64_t kUnit = 64;
  const float units = scale * kUnit;
  if (units == std::floor(units) && units <= kUnit * kUnit) {
    return FloorDiv(size * static_cast<int64_t>(units), kUnit);
  }
  return Dim::Unknown(size.depends_on_data());
}

void Forget(Geometry& geometry, bool depends_on_data) {
  for (const int axis : geometry.axes) {
    geometry.output[axis] =
        Dim::Unknown(depends_on_data || geometry.output[axis].depends_on_data());
  }
}

absl::Status ApplyScales(const Operands& in, int slot, Geometry& geometry) {
  std::optional<std::vector<double>> scales = in.Reals(slot);
  if (const auto* attribute = in.node().Get<std::vector<float>>("scales")) {
    scales.emplace(attribute->begin(), attribute->end());
  }
  if (!scales) {
    // While inference runs, the elements of a float tensor tell what they depend on.
    const std::optional<Shape>& elements = in[slot].elements;
    Forget(geometry, !elements || std::any_of(elements->begin(), elements->end(),
                                              [](const Dim& e) { return e.depends_on_data(); }));
    return absl::OkStatus();
  }
  for (size_t i = 0; i < std::max(scales->size(), geometry.axes.size()); ++i) {
    if (scales->size() != geometry.axes.size() || !((*scales)[i] > 0) || std::isinf((*scales)[i])) {
      return Invalid("scales [", absl::StrJoin(*scales, ","), "] must be ", geometry.axes.size(),
                     " positive numbers");
    }
    const int axis = geometry.axes[i];
    geometry.scales[axis] = static_cast<float>((*scales)[i]);
    geometry.output[axis] = Scaled(geometry.output[axis], geometry.scales[axis]);
  }
  return absl::OkStatus();
}

absl::Status ApplySizes(const Operands& in, Geometry& geometry) {
  const IntList sizes = in.Ints(3);
  if (!sizes.values) {
    Forget(geometry, true);
    return absl::OkStatus();
  }
  const Shape& input = *in[0].shape;
  if (sizes.values->size() != geometry.axes.size()) {
    return Invalid("sizes ", FormatShape(*sizes.values), " must have ", geometry.axes.size(),
                   " entries");
  }
  bool known = true;
  bool data = false;
  std::vector<float> ratios;
  for (size_t i = 0; i < geometry.axes.size(); ++i) {
    const int axis = geometry.axes[i];
    const Dim& size = geometry.output[axis] = (*sizes.values)[i];
    if (Below(size, 0) || (input[axis] == 0 && Below(0, size))) {
      return Invalid("cannot resize ", in[0].ToString(), " to ", FormatShape(*sizes.values));
    }
    known = known && size.is_constant() && input[axis].is_constant();
    data = data || size.depends_on_data() || input[axis].depends_on_data();
    if (input[axis].lower_bound() > 0) {
      geometry.scales[axis] =
          static_cast<float>(size.lower_bound()) / static_cast<float>(input[axis].lower_bound());
    }
    ratios.push_back(geometry.scales[axis]);
  }
  const std::string_view policy = in.node().GetString("keep_aspect_ratio_policy", "stretch");
  if (policy == "stretch" || ratios.empty()) return absl::OkStatus();
  if (policy != "not_larger" && policy != "not_smaller") {
    return Invalid("keep_aspect_ratio_policy '", policy, "' is unknown");
  }
  if (!known) {
    Forget(geometry, data);
    return absl::OkStatus();
  }
  const auto [least, most] = std::minmax_element(ratios.begin(), ratios.end());
  const float scale = policy == "not_larger" ? *least : *most;
  for (const int axis : geometry.axes) {
    geometry.scales[axis] = scale;
    geometry.output[axis] =
        FromFloat(std::round(scale * static_cast<float>(input[axis].lower_bound())));
  }
  return absl::OkStatus();
}

absl::StatusOr<Geometry> ResolveGeometry(const Operands& in) {
  if (!in[0].shape) return Invalid("the rank of input 0 is not known");
  const size_t rank = in[0].shape->size();
  Geometry geometry{Axes(rank), *in[0].shape, std::vector<float>(rank, 1)};
  std::iota(geometry.axes.begin(), geometry.axes.end(), 0);
  if (const absl::Span<const int64_t> axes = in.node().GetInts("axes"); !axes.empty()) {
    ASSIGN_OR_RETURN(geometry.axes, NormalizeAxes(axes, static_cast<int64_t>(rank)));
  }
  if (IsOld(in.node())) {
    if (!in.has(1) && in.node().FindAttribute("scales") == nullptr) {
      return Invalid("the scales are missing");
    }
    RETURN_IF_ERROR(ApplyScales(in, 1, geometry));
  } else if (!IsEmpty(in, 3)) {
    RETURN_IF_ERROR(ApplySizes(in, geometry));
  } else if (!IsEmpty(in, 2)) {
    RETURN_IF_ERROR(ApplyScales(in, 2, geometry));
  } else {
    return Invalid("either scales or sizes must be given");
  }
  return geometry;
}

// The enumerator at the position of the attribute's value in `names`, whose first is the default.
template <typename Enum>
absl::StatusOr<Enum> ReadChoice(const Node& node, std::string_view attribute,
                                absl::Span<const std::string_view> names) {
  std::string_view given = node.GetString(attribute, names[0]);
  if (given == "bilinear") given = "linear";
  const auto found = std::find(names.begin(), names.end(), given);
  if (found != names.end()) return static_cast<Enum>(found - names.begin());
  return Invalid(attribute, " '", given, "' is not one of ", absl::StrJoin(names, ", "));
}

}  // namespace

float Resize::SourceCoordinate(int axis, int64_t index) const {
  const ResizeAxis& along = axes[axis];
  const auto x = static_cast<float>(index);
  const auto input = static_cast<float>(along.input);
  const auto output = static_cast<float>(along.output);
  switch (coordinates) {
    case ResizeCoordinates::kHalfPixel:
      return (x + 0.5F) / along.scale - 0.5F;
    case ResizeCoordinates::kHalfPixelSymmetric:
      return input / 2 * (1 - output / (along.scale * input)) + (x + 0.5F) / along.scale - 0.5F;
    case ResizeCoordinates::kPytorchHalfPixel:
      return along.output > 1 ? (x + 0.5F) / along.scale - 0.5F : 0;
    case ResizeCoordinates::kAlignCorners:
      return along.output > 1 ? x * (input - 1) / (output - 1) : 0;
    case ResizeCoordinates::kAsymmetric:
      return x / along.scale;
    case ResizeCoordinates::kTfHalfPixelForNn:
      return (x + 0.5F) / along.scale;
    case ResizeCoordinates::kTfCropAndResize:
      if (along.output <= 1) return 0.5F * (along.roi_start + along.roi_end) * (input - 1);
      return along.roi_start * (input - 1) +
             x * (along.roi_end - along.roi_start) * (input - 1) / (output - 1);
  }
  return 0;
}

int64_t Resize::NearestIndex(int axis, int64_t index) const {
  const ResizeAxis& along = axes[axis];
  if (along.scale == 1 && coordinates != ResizeCoordinates::kTfCropAndResize) return index;
  const float x = SourceCoordinate(axis, index);
  float nearest = std::floor(x);
  const float fraction = x - nearest;
  if ((along.nearest == NearestMode::kRoundPreferFloor && fraction > 0.5F) ||
      (along.nearest == NearestMode::kRoundPreferCeil && fraction >= 0.5F) ||
      (along.nearest == NearestMode::kCeil && fraction > 0)) {
    nearest += 1;
  }
  if (!(nearest > 0)) return 0;
  return std::min(static_cast<int64_t>(std::min(nearest, 0x1p62F)), along.input - 1);
}

absl::StatusOr<Resize> ReadResize(const Operands& in) {
  const Node& node = in.node();
  ASSIGN_OR_RETURN(const Dims input, in.dims(0));
  ASSIGN_OR_RETURN(const Geometry geometry, ResolveGeometry(in));
  ASSIGN_OR_RETURN(const Dims output, RequireConstants(geometry.output, "the output's sizes"));
  Resize resize;
  ASSIGN_OR_RETURN(resize.mode,
                   ReadChoice<ResizeMode>(node, "mode", {"nearest", "linear", "cubic"}));
  ASSIGN_OR_RETURN(resize.coordinates,
                   ReadChoice<ResizeCoordinates>(
                       node, "coordinate_transformation_mode",
                       {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners",
                        "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"}));
  ASSIGN_OR_RETURN(
      const NearestMode nearest,
      ReadChoice<NearestMode>(node, "nearest_mode",
                              {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"}));
  resize.cubic_a = node.GetFloat("cubic_coeff_a", resize.cubic_a);
  resize.extrapolation = node.GetFloat("extrapolation_value", 0);
  resize.exclude_outside = node.GetInt("exclude_outside", 0) != 0;
  resize.antialias = node.GetInt("antialias", 0) != 0;
  const bool old = IsOld(node);
  if (old) resize.coordinates = ResizeCoordinates::kAsymmetric;
  for (size_t axis = 0; axis < input.size(); ++axis) {
    const float scale = geometry.scales[axis];
    const NearestMode by_scale = scale < 1 ? NearestMode::kCeil : NearestMode::kFloor;
    resize.axes.push_back({input[axis], output[axis], scale, 0, 1, old ? by_scale : nearest});
  }
  if (resize.coordinates == ResizeCoordinates::kTfCropAndResize && !IsEmpty(in, 1)) {
    const std::optional<std::vector<double>> roi = in.Reals(1);
    const size_t count = geometry.axes.size();
    if (!roi || roi->size() != 2 * count) return Invalid("roi must have ", 2 * count, " entries");
    for (size_t i = 0; i < count; ++i) {
      resize.axes[geometry.axes[i]].roi_start = static_cast<float>((*roi)[i]);
      resize.axes[geometry.axes[i]].roi_end = static_cast<float>((*roi)[i + count]);
    }
  }
  return resize;
}

absl::StatusOr<Shape> ResizeOutputShape(const Operands& in) {
  ASSIGN_OR_RETURN(Geometry geometry, ResolveGeometry(in));
  return std::move(geometry.output);
}

}  // namespace onnxopt
