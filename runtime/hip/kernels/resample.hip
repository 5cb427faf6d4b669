// Resize and Upsample, without antialiasing.
#include "runtime/hip/kernels/nest.hip"
#include "runtime/hip/kernels/numbers.hip"

namespace onnxopt::hip {

// The formulas are those of Resize::SourceCoordinate and Resize::NearestIndex in ir/ops/resize.h.
// They are evaluated step by step as there, since a last bit can decide which element is nearest.
struct ResampleParams {
  // Output position o lies at (o + before) * times / over + after.
  struct Axis {
    float before, times, over, after;
    int rounding;  // As NearestMode.
    bool is_kept;  // Position o reads element o.
    Index size, stride;
  } axes[kMaxRank];
  Nest nest;
  float cubic_a;
  float extrapolation;
  bool extrapolates;
  bool excludes_outside;
  const void* input;
  void* output;
};

#ifdef ONNXOPT_DEVICE_CODE

ONNXOPT_DEVICE float Nearest(float x, int rounding) {
  const float low = floor(x);
  if (rounding == 0) return x - low <= 0.5f ? low : low + 1;
  if (rounding == 1) return x - low < 0.5f ? low : low + 1;
  return rounding == 2 ? low : ceil(x);
}

// kTaps is 1 for the nearest element, 2 for linear and 4 for cubic interpolation.
template <typename T, int kTaps>
ONNXOPT_DEVICE void Resample(const ResampleParams& p) {
  const T* input = static_cast<const T*>(p.input);
  ONNXOPT_FOR_EACH(position, p.nest.count) {
    float source[kMaxRank];
    Index base = 0;
    int taps = 1;
    bool outside = false;
    ForEachAxis(p.nest, position, [&](int a, Index o) {
      const ResampleParams::Axis& axis = p.axes[a];
      if (!axis.is_kept) {
        source[a] = (float(o) + axis.before) * axis.times / axis.over + axis.after;
        outside |= p.extrapolates && (source[a] < 0 || source[a] > axis.size - 1);
        taps *= kTaps;
        o = kTaps > 1 ? 0 : Clamp<Index>(Nearest(source[a], axis.rounding), 0, axis.size - 1);
      }
      base += o * axis.stride;
    });
    T& result = static_cast<T*>(p.output)[position];
    if (outside) {
      result = Narrow<T>(p.extrapolation);
    } else if constexpr (kTaps == 1) {
      result = input[base];
    } else {
      Wide<T> sum = 0;
      float total = 0;
      for (int tap = 0; tap < taps; ++tap) {
        Index offset = base;
        float weight = 1;
        int rest = tap;
#pragma unroll
        for (int a = 0; a < kMaxRank; ++a) {
          if (a >= p.nest.rank || p.axes[a].is_kept) continue;
          const float at = floor(source[a]) + (rest % kTaps + 1 - kTaps / 2);
          rest /= kTaps;
          const Index clamped = Clamp<Index>(at, 0, p.axes[a].size - 1);
          weight *= TapWeight<kTaps, float>(fabs(at - source[a]), p.cubic_a);
          if (p.excludes_outside && clamped != Index(at)) weight = 0;
          offset += clamped * p.axes[a].stride;
        }
        if (weight != 0) sum += weight * Widen(input[offset]);
        total += weight;
      }
      result = Narrow<T>(p.excludes_outside ? sum / total : sum);
    }
  }
}

#endif

}  // namespace onnxopt::hip
