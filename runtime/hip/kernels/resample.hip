// Resize and Upsample, without antialiasing.
#include "runtime/hip/kernels/loaded.hip"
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
    Index size, stride, output_stride;
  } axes[kMaxRank];
  Nest nest;
  // A thread takes several of the channels, which share their taps. The nest counts such vectors.
  int channel_axis;  // -1 if there is none that is kept.
  bool packed_output;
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

// kTaps is 1 for the nearest element, 2 for linear and 4 for cubic interpolation. With kMoving, the
// nest has two axes that are kept and so many others, from kFirst on, whose taps are unrolled.
// Channels before those are whole aligned vectors.
template <typename T, int kTaps, int N, int kFirst, int kMoving>
ONNXOPT_DEVICE void Resample(const ResampleParams& p) {
  constexpr int kAllTaps = kMoving == 1   ? kTaps
                           : kMoving == 2 ? kTaps * kTaps
                                          : kTaps * kTaps * kTaps;
  [[maybe_unused]] constexpr int kUnrolled = kMoving > 0 ? kAllTaps : 1;
  const int rank = kMoving > 0 ? kMoving + 2 : p.nest.rank;
  const auto has_taps = [&](int a) {
    return kMoving > 0 ? a >= kFirst && a < kFirst + kMoving : a < rank && !p.axes[a].is_kept;
  };
  ONNXOPT_FOR_EACH(position, p.nest.count) {
    const T* input = static_cast<const T*>(p.input);
    T* output = static_cast<T*>(p.output);
    float source[kMaxRank] = {};
    int taps = 1;
    int channels = 1;
    Index input_step = 0, output_step = 0;
    bool outside = false;
    Index rest = position;
#pragma unroll
    for (int a = 0; a < kMaxRank; ++a) {
      if (a >= rank) break;
      Index o = a + 1 < rank ? Peel(rest, p.nest.dims[a]) : rest;
      const ResampleParams::Axis& axis = p.axes[a];
      if (!has_taps(a) && a == p.channel_axis) {
        o *= N;
        channels = int(Minimum()(Index(N), axis.size - o));
        input_step = axis.stride;
        output_step = axis.output_stride;
      }
      output += o * axis.output_stride;
      if (has_taps(a) && !axis.is_kept) {
        source[a] = (float(o) + axis.before) * axis.times / axis.over + axis.after;
        outside |= p.extrapolates && (source[a] < 0 || source[a] > axis.size - 1);
        taps *= kTaps;
        o = kTaps > 1 ? 0 : Clamp<Index>(Nearest(source[a], axis.rounding), 0, axis.size - 1);
      }
      input += o * axis.stride;
    }
    // A branch between the taps would have each wait for the one before it.
    const auto load = [&](Index offset) {
      if constexpr (kFirst > 0) return LoadWide<N>(input + offset);
      Vec<Wide<T>, N> x;
#pragma unroll
      for (int i = 0; i < N; ++i)
        x.at[i] = Widen(input[offset + (i < channels ? i : 0) * input_step]);
      return x;
    };
    Vec<Wide<T>, N> sums = {};
    if (outside) {
#pragma unroll
      for (Wide<T>& sum : sums.at) sum = Wide<T>(p.extrapolation);
    } else if constexpr (kTaps == 1) {
      sums = load(0);
    } else {
      float total = 0;
#pragma unroll kUnrolled
      for (int tap = 0; tap < (kMoving > 0 ? kAllTaps : taps); ++tap) {
        Index offset = 0;
        float weight = 1;
        int digits = tap;
#pragma unroll
        for (int a = 0; a < kMaxRank; ++a) {
          if (!has_taps(a)) continue;
          const float at = floor(source[a]) + (digits % kTaps + 1 - kTaps / 2);
          digits /= kTaps;
          const Index clamped = Clamp<Index>(at, 0, p.axes[a].size - 1);
          weight *= TapWeight<kTaps, float>(fabs(at - source[a]), p.cubic_a);
          if (p.excludes_outside && clamped != Index(at)) weight = 0;
          offset += p.axes[a].is_kept ? 0 : clamped * p.axes[a].stride;
        }
        const Vec<Wide<T>, N> x = load(offset);
#pragma unroll
        for (int i = 0; i < N; ++i) sums.at[i] += weight != 0 ? weight * x.at[i] : 0;
        total += weight;
      }
      if (p.excludes_outside) {
#pragma unroll
        for (Wide<T>& sum : sums.at) sum /= total;
      }
    }
    if (p.packed_output) StoreSums<N>(output, sums.at);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (!p.packed_output && i < channels) output[i * output_step] = Narrow<T>(sums.at[i]);
    }
  }
}

#endif

}  // namespace onnxopt::hip
