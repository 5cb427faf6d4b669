// Normalisation of floats or halves by groups of channels, where those vary fastest.
//
// A block takes a slab of whole groups over a stretch of an image's pixels. Where an image has
// several stretches, a first launch leaves their sums in `partials`, and a second adds those up.
#include "runtime/hip/kernels/normalize.hip"

namespace onnxopt::hip {

constexpr int kGroupThreads = 256;  // Twice as many by single elements, where a group needs them.

constexpr int GroupThreads(int group, int length) {
  return group > kGroupThreads * length ? 2 * kGroupThreads : kGroupThreads;
}

// In channels: whole groups and whole vectors, about 32.
constexpr int SlabOf(int channels, int group, int length) {
  int unit = group;
  while (unit % length != 0) unit += group;
  int slab = unit < 32 ? 32 / unit * unit : unit;
  while (slab > unit && channels % slab != 0) slab -= unit;
  return slab;
}

// Doubles hold the squares of all floats, with enough bits to take the mean's square from theirs.
struct alignas(16) Moments {
  double sum, squares;
};

struct Groups {
  enum Phase : int { kAll, kMeasure, kApply };

  Index blocks;
  Index pixels;
  Index stretch;  // Pixels.
  int stretches;
  Phase phase;
  float epsilon;
  Moments* partials;
};

#ifdef ONNXOPT_DEVICE_CODE

struct AddMoments {
  ONNXOPT_DEVICE Moments operator()(Moments a, Moments b) const {
    return {a.sum + b.sum, a.squares + b.squares};
  }
};

// One thread's elements of a channel, measured from the first of them, so that floats will do.
struct Drift {
  ONNXOPT_DEVICE void Add(float x) {
    sum += x - first;
    squares = Squares<float>::Merge()(squares, Squares<float>::Of(x - first));
  }
  ONNXOPT_DEVICE Moments Of(double count) const {
    constexpr double kGrowth = 1.0 / Squares<float>::kShrink / Squares<float>::kShrink;
    const double own = squares.plain == Infinity() ? squares.shrunk * kGrowth : squares.plain;
    const double total = MultiplyAdd<double>(count, first, sum);
    return {total, MultiplyAdd<double>(total + sum, first, own)};
  }

  float first = 0, sum = 0;
  Squares<float> squares = {};
};

template <typename Before, typename After, int kAll, int kGroup, typename Form, int N,
          typename Params>
ONNXOPT_DEVICE void NormalizeGroups(const Params& p) {
  constexpr int kInFlight = N > 1 ? 3 : 1;
  constexpr int kThreads = GroupThreads(kGroup, N);
  constexpr int kChannels = SlabOf(kAll, kGroup, N);
  constexpr int kSlabs = (kAll + kChannels - 1) / kChannels;
  constexpr int kVectors = kChannels / N;
  constexpr int kGroups = kChannels / kGroup;
  constexpr int kRows = kThreads / kVectors;
  // A spare one after each eight spreads the threads over the banks.
  __shared__ Moments padded[kThreads * N / 8 * 9];
  const auto seen = [&](U32 i) -> Moments& { return padded[i + i / 8]; };
  __shared__ float means[kGroups], inverses[kGroups];
  const Groups& g = p.own;
  const int row = threadIdx.x / kVectors;
  const int column = threadIdx.x % kVectors * N;
  const int team = kThreads >> (32 - __clz(kGroups - 1));
  const int group = threadIdx.x / team;
  const bool leads = group < kGroups && threadIdx.x % team == 0;
  const double count = double(g.pixels) * kGroup;
  for (Position<N> block = blockIdx.x; block < g.blocks; block += gridDim.x) {
    const int stretch = block / kSlabs % g.stretches;
    const Position<N> image = block / kSlabs / g.stretches;
    const Position<N> length = Minimum()(g.stretch, g.pixels - stretch * g.stretch);
    const Position<N> corner =
        (image * g.pixels + stretch * g.stretch) * kAll + block % kSlabs * kChannels + column;
    // Calls visit(x, pixel, k) for this thread's pixels, after start(position, k).
    const auto for_pixels = [&](bool stores, const auto& start, const auto& visit) {
#pragma unroll 1
      for (Position<N> next = row; row < kRows && next < length; next += kInFlight * kRows) {
        typename Before::template Held<N> held[kInFlight];
#pragma unroll
        for (int k = 0; k < kInFlight; ++k) {
          if (next + k * kRows >= length) continue;
          held[k] = LoadAt<Before, N>(p, corner + (next + k * kRows) * kAll);
          start(corner + (next + k * kRows) * kAll, k);
        }
#pragma unroll
        for (int k = 0; k < kInFlight; ++k) {
          if (next + k * kRows < length)
            visit(Before::Apply(p, held[k], stores), next + k * kRows, k);
        }
      }
    };
    Moments* const partials =
        g.partials + ((Index(image) * kSlabs + block % kSlabs) * kGroups + group) * g.stretches;
    const double own_pixels = double((length + kRows - 1 - row) / kRows);
    AwaitEarlierKernels();

    Moments moments = {};
    if (g.phase == Groups::kApply) {
#pragma unroll 1
      for (int i = threadIdx.x % team; group < kGroups && i < g.stretches; i += team)
        moments = AddMoments()(moments, partials[i]);
    } else {
      Drift drifts[N];
      const auto add = [&](const Vec<float, N>& x, Position<N> pixel, int k) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
          if (k == 0 && pixel == row) drifts[i].first = x.at[i];
          drifts[i].Add(x.at[i]);
        }
      };
      for_pixels(false, [](Position<N>, int) {}, add);
#pragma unroll
      for (int i = 0; i < N; ++i) seen(threadIdx.x * N + i) = drifts[i].Of(own_pixels);
      __syncthreads();
#pragma unroll 1
      for (int i = threadIdx.x % team; group < kGroups && i < kRows * kGroup; i += team)
        moments = AddMoments()(moments, seen(i / kGroup * kChannels + group * kGroup + i % kGroup));
    }
    moments = TeamReduce(moments, team, AddMoments());
    if (leads && g.phase == Groups::kMeasure) {
      partials[stretch] = moments;
    } else if (leads) {
      const double mean = moments.sum / count;
      const double variance = (moments.squares - mean * moments.sum) / count;
      means[group] = float(mean);
      inverses[group] = float(rsqrt((variance < 0 ? 0 : variance) + g.epsilon));
    }
    __syncthreads();
    if (g.phase == Groups::kMeasure) continue;

    float mean[N], inverse[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      mean[i] = means[(column + i) / kGroup];
      inverse[i] = inverses[(column + i) / kGroup];
    }
    typename After::template Held<N> later[kInFlight];
    for_pixels(
        true, [&](Position<N> at, int k) { later[k] = LoadAt<After, N>(p, at); },
        [&](Vec<float, N> x, Position<N>, int k) {
#pragma unroll
          for (int i = 0; i < N; ++i) x.at[i] = (x.at[i] - mean[i]) * inverse[i];
          After::Apply(p, later[k], true, x);
        });
    __syncthreads();
  }
}

#endif

}  // namespace onnxopt::hip
