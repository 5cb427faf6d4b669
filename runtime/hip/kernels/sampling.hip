// GridSample and RoiAlign: one thread for each element of the result.
#include "runtime/hip/kernels/numbers.hip"

namespace onnxopt::hip {

enum class Outside { kZeros, kBorder, kMirrorAtEdge, kMirrorAtCenter };

constexpr int kMaxGridRank = 3;

struct GridSampleParams {
  Index count;
  Divisor points;  // Of one plane of the result.
  Divisor channels;
  Index pixels;  // Of one plane of the input.
  int rank;
  Index sizes[kMaxGridRank];  // Innermost first, as a grid's coordinates are.
  Outside outside;
  bool aligns_corners;
  const void* input;
  const void* grid;
  void* output;
};

struct RoiAlignParams {
  Index count;
  Divisor bins_across, bins_down, channels;
  Index images, height, width;
  float scale;
  int samples;  // Across a bin; zero for one a pixel.
  bool shifted;
  bool averages;
  const void* input;
  const void* regions;
  const Index* owners;
  void* output;
  Fault fault;
};

#ifdef ONNXOPT_DEVICE_CODE

// Negative where the pixel counts as zero.
ONNXOPT_DEVICE Index Locate(Index tap, Index size, Outside outside) {
  if (tap >= 0 && tap < size) return tap;
  if (outside == Outside::kZeros || size == 0) return -1;
  if (outside == Outside::kBorder || size == 1) return tap < 0 ? 0 : size - 1;
  const Index repeats_edge = outside == Outside::kMirrorAtEdge;
  const Index period = 2 * (size - 1 + repeats_edge);
  const Index phase = (tap % period + period) % period;
  return phase < size ? phase : period - phase - repeats_edge;
}

// kTaps is 1 for the nearest pixel, 2 for linear and 4 for cubic interpolation.
template <typename T, typename Coordinate, int kTaps>
ONNXOPT_DEVICE void GridSample(const GridSampleParams& p) {
  using Real = Wide<T>;
  constexpr Real kFar = 1e15;  // Safe to turn into an integer. NaN lies there too.
  ONNXOPT_FOR_EACH(position, p.count) {
    Index plane = position;
    const Index point = Peel(plane, p.points);
    const T* pixels = static_cast<const T*>(p.input) + plane * p.pixels;
    const Coordinate* grid = static_cast<const Coordinate*>(p.grid) +
                             (Quotient(plane, p.channels) * p.points.value + point) * p.rank;
    Real at[kMaxGridRank];
    int taps = 1;
#pragma unroll
    for (int a = 0; a < kMaxGridRank; ++a) {
      if (a >= p.rank) continue;
      const Real unit = Widen(grid[a]) + 1;
      const Real size = p.sizes[a];
      at[a] = p.aligns_corners ? unit / 2 * (size - 1) : (unit * size - 1) / 2;
      at[a] = at[a] > -kFar ? Minimum()(at[a], kFar) : -kFar;
      if (kTaps == 1) at[a] = rint(at[a]);
      taps *= kTaps;
    }
    Real sum = 0;
    for (int tap = 0; tap < taps; ++tap) {
      Index offset = 0;
      Index stride = 1;
      Real weight = 1;
      bool inside = true;
      int rest = tap;
#pragma unroll
      for (int a = 0; a < kMaxGridRank; ++a) {
        if (a >= p.rank) continue;
        const int step = rest % kTaps - (kTaps == 4);
        rest /= kTaps;
        const Index pixel = Locate(Index(floor(at[a])) + step, p.sizes[a], p.outside);
        inside &= pixel >= 0;
        weight *= TapWeight<kTaps, Real>(fabs(floor(at[a]) - at[a] + step), Real(-0.75));
        offset += pixel * stride;
        stride *= p.sizes[a];
      }
      if (inside) sum += weight * Widen(pixels[offset]);
    }
    static_cast<T*>(p.output)[position] = Narrow<T>(sum);
  }
}

// How one bin of a region is cut into samples, along one axis.
template <typename Real>
struct BinAxis {
  // Of one bin. A region that asks for more is so far outside any image that it counts as an index
  // out of range.
  static constexpr int kMostSamples = 1 << 30;

  ONNXOPT_DEVICE BinAxis(const RoiAlignParams& p, Real low, Real high, Index index, Index bins,
                         Index pixels)
      : size(pixels) {
    const Real shift = p.shifted ? Real(0.5) : Real(0);
    const Real first = low * p.scale - shift;
    const Real length = high * p.scale - shift - first;
    bin = (p.shifted || !(length < 1) ? length : Real(1)) / bins;
    start = first + index * bin;
    samples = p.samples > 0 ? p.samples
              : bin > 0     ? int(Minimum()(Real(ceil(bin)), Real(kMostSamples)))
                            : 0;
  }

  // Up to a pixel outside the image, a sample moves to its border. Beyond that it is negative.
  ONNXOPT_DEVICE Real Coordinate(int sample) const {
    const Real at = start + (sample + Real(0.5)) * bin / samples;
    return at >= -1 && at <= size && size > 0 ? Clamp<Real>(at, 0, size - 1) : Real(-1);
  }

  Index size;
  Real start;
  Real bin;
  int samples;
};

template <typename T>
ONNXOPT_DEVICE void RoiAlign(const RoiAlignParams& p) {
  using Real = Wide<T>;
  ONNXOPT_FOR_EACH(position, p.count) {
    Index region = position;
    const Index column = Peel(region, p.bins_across);
    const Index row = Peel(region, p.bins_down);
    const Index channel = Peel(region, p.channels);
    const T* box = static_cast<const T*>(p.regions) + 4 * region;
    const BinAxis<Real> down(p, Widen(box[1]), Widen(box[3]), row, p.bins_down.value, p.height);
    const BinAxis<Real> across(p, Widen(box[0]), Widen(box[2]), column, p.bins_across.value,
                               p.width);
    const Index image = p.owners[region];
    if (image < 0 || image >= p.images ||
        Index(down.samples) * across.samples >= down.kMostSamples) {
      Raise(p.fault);
      continue;
    }
    const T* pixels =
        static_cast<const T*>(p.input) + (image * p.channels.value + channel) * p.height * p.width;
    const int samples = down.samples * across.samples;
    Real total = 0;
    for (int s = 0; s < samples; ++s) {
      const Real y = down.Coordinate(s / across.samples);
      const Real x = across.Coordinate(s % across.samples);
      // ONNX's "max" takes the greatest term of the interpolation.
      Real value = y < 0 || x < 0 || p.averages ? Real(0) : Lowest<Real>();
      for (int tap = 0; y >= 0 && x >= 0 && tap < 4; ++tap) {
        const Index v = Index(y) + tap / 2;
        const Index u = Index(x) + tap % 2;
        // A tap past the last pixel reads that one, with no weight.
        const Index at = Minimum()(v, p.height - 1) * p.width + Minimum()(u, p.width - 1);
        const Real term = (1 - fabs(v - y)) * (1 - fabs(u - x)) * Widen(pixels[at]);
        value = p.averages ? value + term : Maximum()(value, term);
      }
      total = p.averages ? total + value / samples : s == 0 ? value : Maximum()(total, value);
    }
    static_cast<T*>(p.output)[position] = Narrow<T>(total);
  }
}

#endif

}  // namespace onnxopt::hip
