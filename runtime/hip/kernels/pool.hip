// Pooling over up to three axes, in either layout.
#include "runtime/hip/kernels/numbers.hip"

namespace onnxopt::hip {

enum class PoolKind { kMax, kMaxWithIndices, kAverage, kNorm };

// Tensors are seen as [planes, depth, height, width, lanes]. Channels are planes when row-major,
// and lanes when they come last.
struct PoolParams {
  struct Axis {
    Divisor output;
    Index input, stride, dilation, pad_begin, pad_end;
  } axes[3];
  Divisor vectors;  // Of lanes.
  Index count;
  bool counts_padding;
  bool column_major_indices;
  float power;
  const void* input;
  void* output;
  Index* indices;
};

#ifdef ONNXOPT_DEVICE_CODE

template <typename T, PoolKind kKind>
struct PoolSum {
  using Type = Wide<T>;
};
// Powers of a float can leave its range where their root does not.
template <typename T>
struct PoolSum<T, PoolKind::kNorm> {
  using Type = double;
};

// The window's size is an attribute. Knowing it lets all its reads be in flight at once.
template <typename T, PoolKind kKind, int kDepth, int kHeight, int kWidth, int N>
ONNXOPT_DEVICE void Pool(const PoolParams& p) {
  using W = typename PoolSum<T, kKind>::Type;
  constexpr bool kIsMax = kKind == PoolKind::kMax || kKind == PoolKind::kMaxWithIndices;
  constexpr int kTaps = kDepth * kHeight * kWidth;
  constexpr int kUnroll = kTaps <= 9 ? kTaps : 4;
  const Index lanes = p.vectors.value * N;
  const Index volume = p.axes[0].input * p.axes[1].input * p.axes[2].input;
  ONNXOPT_FOR_EACH(position, p.count) {
    Index plane = position;
    const Index lane = Peel(plane, p.vectors) * N;
    Index start[3];
#pragma unroll
    for (int a = 2; a >= 0; --a) {
      start[a] = Peel(plane, p.axes[a].output) * p.axes[a].stride - p.axes[a].pad_begin;
    }
    const T* input = static_cast<const T*>(p.input) + plane * volume * lanes + lane;
    Vec<W, N> result;
#pragma unroll
    for (W& e : result.at) e = kIsMax ? Lowest<W>() : W(0);
    int counted = 0;
    Index best = -1;
#pragma unroll kUnroll
    for (int tap = 0; tap < kTaps; ++tap) {
      const int taps[3] = {tap / (kHeight * kWidth), tap / kWidth % kHeight, tap % kWidth};
      Index at[3];
      bool inside = true;
      bool in_padding = true;
#pragma unroll
      for (int a = 0; a < 3; ++a) {
        at[a] = start[a] + taps[a] * p.axes[a].dilation;
        inside &= U64(at[a]) < U64(p.axes[a].input);
        in_padding &= at[a] < p.axes[a].input + p.axes[a].pad_end;
      }
      counted += p.counts_padding ? in_padding : inside;
      const Index pixel = (at[0] * p.axes[1].input + at[1]) * p.axes[2].input + at[2];
      // A tap outside reads the first pixel and ignores it, which needs no branch.
      const Vec<Wide<T>, N> x = LoadWide<N>(input + (inside ? pixel : 0) * lanes);
      // The first NaN beats everything.
      const bool beats = result.at[0] == result.at[0] && !(x.at[0] <= result.at[0]);
      if (kKind == PoolKind::kMaxWithIndices && inside && (best < 0 || beats)) {
        best = p.column_major_indices ? (at[2] * p.axes[1].input + at[1]) * p.axes[0].input + at[0]
                                      : pixel;
      }
#pragma unroll
      for (int i = 0; i < N; ++i) {
        W& e = result.at[i];
        if constexpr (kIsMax) e = inside ? Maximum()(x.at[i], e) : e;
        if constexpr (kKind == PoolKind::kAverage) e += inside ? x.at[i] : 0;
        if constexpr (kKind == PoolKind::kNorm) e += inside ? pow(fabs(W(x.at[i])), W(p.power)) : 0;
      }
    }
#pragma unroll
    for (W& e : result.at) {
      if constexpr (kKind == PoolKind::kAverage) e /= Maximum()(counted, 1);
      if constexpr (kKind == PoolKind::kNorm) e = pow(e, 1 / W(p.power));
    }
    StoreNarrow<N>(static_cast<T*>(p.output) + position * N, result);
    if (kKind == PoolKind::kMaxWithIndices)
      p.indices[position] = best < 0 ? best : plane * volume + best;
  }
}

#endif

}  // namespace onnxopt::hip
