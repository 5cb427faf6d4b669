// Operators that read an image at coordinates that data gives: GridSample, RoiAlign, DeformConv.
// AffineGrid makes such coordinates.
#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "ir/ops/window.h"
#include "runtime/cpu/gemm.h"
#include "runtime/cpu/interpolation.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/registry.h"
#include "runtime/cpu/strided.h"
#include "runtime/cpu/vector_math.h"

namespace onnxopt::cpu {
namespace {

enum class Mode : uint8_t { kNearest, kLinear, kCubic };
enum class Outside : uint8_t { kZeros, kBorder, kMirrorAtEdge, kMirrorAtCenter };

// The pixels around one point, with their weights. It is the same for every channel.
class Stencil {
 public:
  Stencil(Mode mode, Outside outside) : mode_(mode), outside_(outside) {}

  void Reset() { points_.assign(1, {0, 1}); }

  // Takes the point's coordinate on the next axis, which has `size` pixels.
  void AddAxis(double coordinate, int64_t size) {
    const double at =
        mode_ == Mode::kNearest ? std::nearbyint(Bounded(coordinate)) : Bounded(coordinate);
    const int taps = mode_ == Mode::kNearest ? 1 : mode_ == Mode::kLinear ? 2 : 4;
    const int64_t first = static_cast<int64_t>(std::floor(at)) - (taps == 4 ? 1 : 0);
    refined_.clear();
    for (int64_t tap = first; tap < first + taps; ++tap) {
      const int64_t pixel = Locate(tap, size);
      if (pixel < 0) continue;
      const double distance = std::abs(static_cast<double>(tap) - at);
      const double weight = taps == 4 ? CubicWeight(distance, -0.75) : 1 - distance;
      for (const Point& p : points_)
        refined_.push_back({p.offset * size + pixel, p.weight * weight});
    }
    points_.swap(refined_);
  }

  template <typename T>
  double Sum(const T* plane) const {
    double sum = 0;
    for (const Point& p : points_) sum += p.weight * plane[p.offset];
    return sum;
  }

  // The greatest of the four terms of a bilinear Sum(). One that has no pixel is zero.
  template <typename T>
  double Greatest(const T* plane) const {
    double best = points_.size() < 4 ? 0 : -std::numeric_limits<double>::infinity();
    for (const Point& p : points_) best = Larger(best, p.weight * plane[p.offset]);
    return best;
  }

 private:
  struct Point {
    int64_t offset;
    double weight;
  };

  // Negative where the pixel counts as zero.
  int64_t Locate(int64_t tap, int64_t size) const {
    if (tap >= 0 && tap < size) return tap;
    if (outside_ == Outside::kZeros || size == 0) return -1;
    if (outside_ == Outside::kBorder || size == 1) return tap < 0 ? 0 : size - 1;
    const int64_t repeats_edge = outside_ == Outside::kMirrorAtEdge ? 1 : 0;
    const int64_t period = 2 * (size - 1 + repeats_edge);
    const int64_t phase = (tap % period + period) % period;
    return phase < size ? phase : period - phase - repeats_edge;
  }

  Mode mode_;
  Outside outside_;
  std::vector<Point> points_;
  std::vector<Point> refined_;
};

Stencil GridStencil(const Node& node) {
  const std::string_view mode = node.GetString("mode", "linear");
  const std::string_view padding = node.GetString("padding_mode", "zeros");
  const Outside mirror =
      node.GetInt("align_corners", 0) != 0 ? Outside::kMirrorAtCenter : Outside::kMirrorAtEdge;
  return {mode == "nearest"         ? Mode::kNearest
          : mode.ends_with("cubic") ? Mode::kCubic
                                    : Mode::kLinear,
          padding == "zeros"    ? Outside::kZeros
          : padding == "border" ? Outside::kBorder
                                : mirror};
}

absl::Status RunGridSample(Call& call) {
  const Dims& dims = call.input(0).dims();
  const Dims& grid_dims = call.input(1).dims();
  const int rank = call.input(0).rank() - 2;
  if (rank < 1 || grid_dims.size() != dims.size() || grid_dims[0] != dims[0] ||
      grid_dims.back() != rank) {
    return Invalid("its grid needs one coordinate for each spatial axis of each sample");
  }
  const bool corners = call.node().GetInt("align_corners", 0) != 0;
  const int64_t channels = dims[1];
  const int64_t pixels = Product(dims, 2);
  const int64_t points = Product(call.output().dims(), 2);
  WithFloat(call.input(0).dtype(), [&]<typename T>(T) {
    const T* x = call.Read<T>(0);
    const T* grid = call.Read<T>(1);
    T* y = call.Write<T>();
    ParallelFor(dims[0] * points, 8 * channels, [&](int64_t begin, int64_t end) {
      Stencil stencil = GridStencil(call.node());
      for (int64_t i = begin; i < end; ++i) {
        stencil.Reset();
        for (int axis = 0; axis < rank; ++axis) {
          const T unit = grid[i * rank + rank - 1 - axis] + 1;
          const auto size = static_cast<T>(dims[2 + axis]);
          stencil.AddAxis(corners ? unit / 2 * (size - 1) : (unit * size - 1) / 2, dims[2 + axis]);
        }
        for (int64_t plane = i / points * channels, c = 0; c < channels; ++c, ++plane) {
          y[plane * points + i % points] = static_cast<T>(stencil.Sum(x + plane * pixels));
        }
      }
    });
  });
  return absl::OkStatus();
}

Prepared PrepareGridSample(const Node& node, const Shapes& /*shapes*/) {
  RETURN_IF_ERROR(CheckChoice(node, "mode", {"nearest", "linear", "bilinear", "cubic", "bicubic"}));
  RETURN_IF_ERROR(CheckChoice(node, "padding_mode", {"zeros", "border", "reflection"}));
  return nullptr;
}

// ONNX's function body fails on a batch of one, and on an axis of one pixel.
absl::Status RunAffineGrid(Call& call) {
  const Ints dims = call.output().dims();
  const int64_t rank = dims.back();
  const bool corners = call.node().GetInt("align_corners", 0) != 0;
  const double* theta = call.Read<double>(0);
  double* y = call.Write<double>();
  const Dims unused(rank + 1, 0);
  const Walk points{Dims(dims.begin(), dims.end() - 1), unused, unused};
  ParallelFor(Product(points.dims), rank * rank, [&](int64_t begin, int64_t end) {
    Cursor point(points, begin);
    for (int64_t i = begin; i < end; ++i, point.Next()) {
      const double* row = theta + point.index()[0] * rank * (rank + 1);
      for (int64_t r = 0; r < rank; ++r, row += rank + 1) {
        double sum = row[rank];
        for (int64_t c = 0; c < rank; ++c) {
          const auto at = static_cast<double>(point.index()[rank - c]);
          const auto size = static_cast<double>(dims[rank - c]);
          // A lone pixel is both corners; ONNX Runtime takes it for the far one.
          const double unit = !corners ? (at + 0.5) / size : size > 1 ? at / (size - 1) : 1;
          sum += row[c] * (2 * unit - 1);
        }
        y[i * rank + r] = sum;
      }
    }
  });
  return absl::OkStatus();
}

// How one region is cut into bins, and each bin into samples, along one axis.
template <typename T>
struct RegionAxis {
  RegionAxis(const Node& node, T low, T high, int64_t bins, int64_t pixels) : size(pixels) {
    const bool shifted = node.GetString("coordinate_transformation_mode",
                                        node.opset() < 16 ? "" : "half_pixel") == "half_pixel";
    const T scale = node.GetFloat("spatial_scale", 1);
    const T shift = shifted ? T{0.5} : T{0};
    start = low * scale - shift;
    const T length = high * scale - shift - start;
    bin = (shifted ? length : std::max<T>(length, 1)) / static_cast<T>(bins);
    samples = node.GetInt("sampling_ratio", 0);
    if (samples <= 0) samples = std::max<int64_t>(static_cast<int64_t>(Bounded(std::ceil(bin))), 0);
  }

  // Up to a pixel outside the image, a sample moves to its border. Beyond that it is zero.
  double Coordinate(int64_t index, int64_t sample) const {
    const T at = start + static_cast<T>(index) * bin +
                 (static_cast<T>(sample) + T{0.5}) * bin / static_cast<T>(samples);
    if (!(at >= -1 && at <= static_cast<T>(size))) return -2;
    return std::max<T>(std::min(at, static_cast<T>(size - 1)), 0);
  }

  int64_t size;
  T start;
  T bin;
  int64_t samples;
};

template <typename T>
void AlignRegion(const RegionAxis<T>& down, const RegionAxis<T>& across, bool averages, Ints dims,
                 const T* x, T* y) {
  const int64_t channels = dims[1];
  const int64_t bins = dims[2] * dims[3];
  const int64_t samples = down.samples * across.samples;
  Stencil stencil(Mode::kLinear, Outside::kZeros);
  std::vector<double> totals;
  for (int64_t bin = 0; bin < bins; ++bin) {
    totals.assign(channels, 0);
    for (int64_t s = 0; s < samples; ++s) {
      stencil.Reset();
      stencil.AddAxis(down.Coordinate(bin / dims[3], s / across.samples), down.size);
      stencil.AddAxis(across.Coordinate(bin % dims[3], s % across.samples), across.size);
      for (int64_t c = 0; c < channels; ++c) {
        const T* plane = x + c * down.size * across.size;
        if (averages) {
          totals[c] += stencil.Sum(plane) / static_cast<double>(samples);
        } else {
          totals[c] = s == 0 ? stencil.Greatest(plane) : Larger(totals[c], stencil.Greatest(plane));
        }
      }
    }
    for (int64_t c = 0; c < channels; ++c) y[c * bins + bin] = static_cast<T>(totals[c]);
  }
}

absl::Status RunRoiAlign(Call& call) {
  const Dims& image = call.input(0).dims();
  const Dims& dims = call.output().dims();
  if (image.size() != 4 || call.input(1).size() != 4 * dims[0] || call.input(2).size() != dims[0]) {
    return Invalid("it needs images of rank 4, and four corners and an index for each region");
  }
  const int64_t* owners = call.Read<int64_t>(2);
  const bool averages = call.node().GetString("mode", "avg") == "avg";
  return WithFloat(call.input(0).dtype(), [&]<typename T>(T) {
    const T* corners = call.Read<T>(1);
    std::vector<std::pair<RegionAxis<T>, RegionAxis<T>>> regions;
    for (int64_t r = 0; r < dims[0]; ++r, corners += 4) {
      if (owners[r] < 0 || owners[r] >= image[0]) {
        return Invalid("index ", owners[r], " is out of range for a batch of ", image[0]);
      }
      regions.push_back({{call.node(), corners[1], corners[3], dims[2], image[2]},
                         {call.node(), corners[0], corners[2], dims[3], image[3]}});
      constexpr int64_t kMostSamples = 1 << 14;
      if (std::max(regions[r].first.samples, regions[r].second.samples) > kMostSamples) {
        return Invalid("region ", r, " needs more than ", kMostSamples, " samples across a bin");
      }
    }
    const T* x = call.Read<T>(0);
    T* y = call.Write<T>();
    ParallelFor(dims[0], 16 * Product(dims, 1), [&](int64_t begin, int64_t end) {
      for (int64_t r = begin; r < end; ++r) {
        AlignRegion(regions[r].first, regions[r].second, averages, dims,
                    x + owners[r] * Product(image, 1), y + r * Product(dims, 1));
      }
    });
    return absl::OkStatus();
  });
}

Prepared PrepareRoiAlign(const Node& node, const Shapes& /*shapes*/) {
  RETURN_IF_ERROR(CheckChoice(node, "mode", {"avg", "max"}));
  RETURN_IF_ERROR(
      CheckChoice(node, "coordinate_transformation_mode", {"half_pixel", "output_half_pixel"}));
  return nullptr;
}

// columns[channel, tap, window] of one sample, each read at its tap's displaced position.
template <typename T>
void DeformedColumns(const Window& w, int64_t offset_groups, const T* x, const T* offsets,
                     const T* mask, T* columns) {
  const int64_t taps = Product(w.kernel);
  const int64_t windows = Product(w.output);
  const int64_t pixels = Product(w.input);
  const int64_t members = w.in_channels / offset_groups;
  const Dims unused(w.rank(), 0);
  const Walk kernel{w.kernel, unused, unused};
  const Walk grid{w.output, unused, unused};
  ParallelFor(offset_groups * taps, 8 * members * windows, [&](int64_t begin, int64_t end) {
    Stencil stencil(Mode::kLinear, Outside::kZeros);
    for (int64_t row = begin; row < end; ++row) {
      const Cursor tap(kernel, row % taps);
      Cursor window(grid);
      for (int64_t i = 0; i < windows; ++i, window.Next()) {
        stencil.Reset();
        for (int axis = 0; axis < w.rank(); ++axis) {
          const int64_t at = window.index()[axis] * w.strides[axis] +
                             tap.index()[axis] * w.dilations[axis] - w.pads_begin[axis];
          stencil.AddAxis(static_cast<T>(at) + offsets[(row * w.rank() + axis) * windows + i],
                          w.input[axis]);
        }
        const T factor = mask != nullptr ? mask[row * windows + i] : 1;
        for (int64_t c = row / taps * members; c < (row / taps + 1) * members; ++c) {
          columns[(c * taps + row % taps) * windows + i] =
              factor * static_cast<T>(stencil.Sum(x + c * pixels));
        }
      }
    }
  });
}

absl::Status RunDeformConv(Call& call) {
  ASSIGN_OR_RETURN(const Window w,
                   ReadWindow(call.node(), call.input(0).dims(), call.input(1).dims()));
  const int64_t offset_groups = call.node().GetInt("offset_group", 1);
  if (offset_groups < 1 || offset_groups > w.in_channels || w.in_channels % offset_groups != 0) {
    return Invalid("offset_group ", offset_groups, " does not divide its channels");
  }
  const int64_t windows = Product(w.output);
  const int64_t points = offset_groups * Product(w.kernel) * windows;
  if (call.input(2).size() != w.batch * points * w.rank() ||
      (call.has_input(3) && call.input(3).size() != w.out_channels) ||
      (call.has_input(4) && call.input(4).size() != w.batch * points)) {
    return Invalid("its offsets, bias or mask do not fit its input and its kernel");
  }
  const GemmShape shape{.m = w.out_channels / w.groups,
                        .n = windows,
                        .k = Product(call.input(1).dims(), 1),
                        .accumulate = true};
  WithFloat(call.input(0).dtype(), [&]<typename T>(T) {
    const T* x = call.Read<T>(0);
    const T* filters = call.Read<T>(1);
    const T* offsets = call.Read<T>(2);
    const T* bias = call.Read<T>(3);
    const T* mask = call.Read<T>(4);
    T* columns = call.Scratch<T>({w.groups, shape.k, windows});
    T* y = call.Write<T>();
    for (int64_t n = 0; n < w.batch; ++n, y += w.out_channels * windows) {
      DeformedColumns(w, offset_groups, x + n * Product(call.input(0).dims(), 1),
                      offsets + n * points * w.rank(),
                      mask != nullptr ? mask + n * points : nullptr, columns);
      for (int64_t c = 0; c < w.out_channels; ++c) {
        std::fill_n(y + c * windows, windows, bias != nullptr ? bias[c] : T{0});
      }
      for (int64_t g = 0; g < w.groups; ++g) {
        Gemm(shape, filters + g * shape.m * shape.k, columns + g * shape.k * windows,
             y + g * shape.m * windows);
      }
    }
  });
  return absl::OkStatus();
}

constexpr Operator kSamplingOperators[] = {
    {"AffineGrid", RunAffineGrid, kFloats, 2},
    {"DeformConv", RunDeformConv, kFloats, 3},
    {"GridSample", RunGridSample, kFloats, 2, PrepareGridSample},
    {"RoiAlign", RunRoiAlign, kFloats, 3, PrepareRoiAlign},
};

}  // namespace

Operators SamplingOperators() { return kSamplingOperators; }

}  // namespace onnxopt::cpu
