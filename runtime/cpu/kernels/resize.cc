// Resize and Upsample. Every mode is separable, so the axes are resampled one after another.
#include "ir/ops/resize.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "runtime/cpu/convert.h"
#include "runtime/cpu/interpolation.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/registry.h"
#include "runtime/cpu/strided.h"

namespace onnxopt::cpu {
namespace {

bool Crops(const Resize& resize) {
  return resize.coordinates == ResizeCoordinates::kTfCropAndResize;
}

// The axes that change: first those that shrink, and then from the innermost, which is the dearest
// to resample.
Axes ChangedAxes(const Resize& resize) {
  Axes shrinking;
  Axes others;
  for (int axis = static_cast<int>(resize.axes.size()); axis-- > 0;) {
    const ResizeAxis& a = resize.axes[axis];
    const bool whole = !Crops(resize) || (a.roi_start == 0 && a.roi_end == 1);
    if (a.input == a.output && a.scale == 1 && whole) continue;
    (a.output < a.input ? shrinking : others).push_back(axis);
  }
  shrinking.insert(shrinking.end(), others.begin(), others.end());
  return shrinking;
}

// Output position i is the sum over t of weights[i, t] * input[indices[i, t]].
template <typename T>
struct Filter {
  int64_t taps = 0;
  std::vector<int64_t> indices;
  std::vector<T> weights;
};

template <typename T>
Filter<T> MakeFilter(const Resize& resize, int axis) {
  const ResizeAxis& a = resize.axes[axis];
  const bool cubic = resize.mode == ResizeMode::kCubic;
  // Antialiasing stretches the kernel over all the pixels that one output pixel covers.
  const double scale = resize.antialias ? std::min<double>(a.scale, 1) : 1;
  const auto reach = static_cast<int64_t>(std::ceil((cubic ? 2 : 1) / scale));
  Filter<T> filter{2 * reach, {}, {}};
  for (int64_t i = 0; i < a.output; ++i) {
    const double center = Bounded(resize.SourceCoordinate(axis, i));
    const int64_t first = static_cast<int64_t>(std::floor(center)) - reach + 1;
    double total = 0;
    for (int64_t at = first; at < first + filter.taps; ++at) {
      const double distance = std::abs(static_cast<double>(at) - center) * scale;
      double weight = cubic ? CubicWeight(distance, resize.cubic_a) : std::max(1 - distance, 0.0);
      if (resize.exclude_outside && (at < 0 || at >= a.input)) weight = 0;
      filter.indices.push_back(std::clamp<int64_t>(at, 0, a.input - 1));
      filter.weights.push_back(static_cast<T>(weight));
      total += weight;
    }
    if (total == 0) continue;
    for (T& weight : absl::MakeSpan(filter.weights).last(filter.taps)) weight /= total;
  }
  return filter;
}

template <typename T>
void ApplyFilter(const Filter<T>& filter, const Tensor& from, int axis, Tensor& to) {
  const AxisSplit split = SplitAround(from.dims(), axis);
  const int64_t count = to.dims()[axis];
  const int64_t inner = split.inner;
  const int64_t taps = filter.taps;
  ParallelFor(split.outer * count, inner * taps, [&](int64_t begin, int64_t end) {
    const T* x = from.data<T>() + begin / count * split.extent * inner;
    T* y = to.mutable_data<T>() + begin * inner;
    for (int64_t row = begin, i = begin % count; row < end; ++row, y += inner) {
      const int64_t* indices = &filter.indices[i * taps];
      const T* weights = &filter.weights[i * taps];
      if (inner == 1) {
        T sum = 0;
        for (int64_t t = 0; t < taps; ++t) sum += weights[t] * x[indices[t]];
        *y = sum;
      } else {
        std::fill_n(y, inner, T{0});
        for (int64_t t = 0; t < taps; ++t) {
          const T* source = x + indices[t] * inner;
          const T weight = weights[t];
#pragma omp simd
          for (int64_t j = 0; j < inner; ++j) y[j] += weight * source[j];
        }
      }
      if (++i == count) {
        i = 0;
        x += split.extent * inner;
      }
    }
  });
}

void ResampleAxis(const Resize& resize, int axis, const Tensor& from, Tensor& to) {
  if (resize.mode != ResizeMode::kNearest) {
    return WithFloat(to.dtype(), [&]<typename T>(T) {
      ApplyFilter(MakeFilter<T>(resize, axis), from, axis, to);
    });
  }
  std::vector<int64_t> indices(resize.axes[axis].output);
  for (int64_t i = 0; i < std::ssize(indices); ++i) indices[i] = resize.NearestIndex(axis, i);
  CopyIndexed(from, axis, indices, to);
}

// Overwrites what a crop takes from outside the input.
void Extrapolate(Call& call, const Resize& resize, const Axes& axes, Tensor& result) {
  Tensor& cell = call.Temporary(result.dtype(), {});
  const float value = call.output().dtype() == DType::kString ? 0 : resize.extrapolation;
  Convert(&value, DType::kFloat32, cell.mutable_data(), result.dtype(), 1);
  for (int axis : axes) {
    const AxisSplit split = SplitAround(result.dims(), axis);
    for (int64_t i = 0; i < split.extent; ++i) {
      const float at = resize.SourceCoordinate(axis, i);
      if (at >= 0 && at <= static_cast<float>(resize.axes[axis].input - 1)) continue;
      CopyStrided(Width(result),
                  {{split.outer, split.inner}, {0, 0}, {split.extent * split.inner, 1}},
                  cell.data(), MutableAt(result, i * split.inner));
    }
  }
}

absl::Status RunResize(Call& call) {
  ASSIGN_OR_RETURN(const Resize resize, ReadResize(call.context()));
  if (call.input(0).size() == 0)
    return Invalid("an empty tensor cannot be resized to hold elements");
  const DType dtype = call.input(0).dtype();
  const bool nearest = resize.mode == ResizeMode::kNearest;
  const DType as = IsFloat(dtype) ? ComputeType(dtype) : DType::kFloat64;
  const Tensor* current = nearest ? &call.ReadCells(0) : &call.ReadAs(0, as);
  Tensor& result = nearest ? call.WriteCells() : call.WriteAs(0, as);
  const Axes axes = ChangedAxes(resize);
  if (axes.empty()) CopyAll(*current, result);
  for (int axis : axes) {
    Dims dims = current->dims();
    dims[axis] = resize.axes[axis].output;
    Tensor& next = axis == axes.back() ? result : call.Temporary(result.dtype(), dims);
    ResampleAxis(resize, axis, *current, next);
    current = &next;
  }
  if (Crops(resize)) Extrapolate(call, resize, axes, result);
  if (!nearest && IsInteger(dtype)) {
    const auto [low, high] = IntegerRange(dtype);
    // ONNX Runtime truncates a plain linear result. The margin keeps one that is whole, but for
    // the rounding of its weights, from losing a unit.
    const bool truncates = resize.mode == ResizeMode::kLinear && !resize.antialias;
    for (double& value : absl::MakeSpan(result.mutable_data<double>(), result.size())) {
      value =
          std::clamp(truncates ? std::trunc(value * (1 + 1e-12)) : std::nearbyint(value),
                     static_cast<double>(low), static_cast<double>(static_cast<uint64_t>(high)));
    }
  }
  return absl::OkStatus();
}

Prepared PrepareResize(const Node& node, const Shapes& /*shapes*/) {
  RETURN_IF_ERROR(CheckChoice(node, "mode", {"nearest", "linear", "bilinear", "cubic"}));
  RETURN_IF_ERROR(CheckChoice(node, "nearest_mode",
                              {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"}));
  RETURN_IF_ERROR(
      CheckChoice(node, "coordinate_transformation_mode",
                  {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners",
                   "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"}));
  return nullptr;
}

constexpr Operator kResizeOperators[] = {
    {"Resize", RunResize, kTensors & ~kComplex, 1, PrepareResize},
    {"Upsample", RunResize, kTensors & ~kComplex, 1, PrepareResize},
};

}  // namespace

Operators ResizeOperators() { return kResizeOperators; }

}  // namespace onnxopt::cpu
