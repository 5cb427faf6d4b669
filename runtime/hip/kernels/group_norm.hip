// Normalisation by groups of channels, where those vary fastest.
//
// A block takes a slab of whole groups over a stretch of an image's pixels. Where an image has
// several stretches, a first launch leaves their statistics in `partials`, and a second merges
// those (Chan, Golub and LeVeque, "Updating formulae and a pairwise algorithm for computing sample
// variances", 1979).
#include "runtime/hip/kernels/normalize.hip"

namespace onnxopt::hip {

constexpr int kLargestGroup = 512;

constexpr int GroupThreads(int group) { return group > 256 ? 512 : 256; }

// In channels: whole groups and whole vectors, about 32.
constexpr int SlabOf(int channels, int group, int length) {
  int unit = group;
  while (unit % length != 0) unit += group;
  int slab = unit < 32 ? 32 / unit * unit : unit;
  while (slab > unit && channels % slab != 0) slab -= unit;
  return slab;
}

struct Groups {
  enum Phase : int { kAll, kMeasure, kApply };

  Index blocks;
  Index pixels;
  Index stretch;  // Pixels.
  int stretches;
  Phase phase;
  float epsilon;
  void* partials;
};

#ifdef ONNXOPT_DEVICE_CODE

template <typename W>
struct Moments {
  W mean, deviation;
};

// Of a set of which part(i, moments) returns the share that its part i has. All threads call it.
template <typename W, typename Part>
ONNXOPT_DEVICE Moments<W> MergeMoments(int parts, int team, const Part& part) {
  Moments<W> own;
  Average<W> average = Average<W>::OfNone();
  for (int i = threadIdx.x & (team - 1); i < parts; i += team) {
    const W share = part(i, own);
    if (share > 0) average = typename Average<W>::Merge()(average, {own.mean * share, own.mean, own.mean});
  }
  const W mean = TeamReduce(average, team, typename Average<W>::Merge()).Mean(1);
  const typename Squares<W>::Merge add;
  Squares<W> squares = {};
  for (int i = threadIdx.x & (team - 1); i < parts; i += team) {
    const W share = part(i, own);
    const Squares<W> both = add(Squares<W>::Of(own.deviation), Squares<W>::Of(own.mean - mean));
    if (share > 0) squares = add(squares, both.Times(share));
  }
  squares = TeamReduce(squares, team, add);
  return {mean, squares.plain == Infinity() ? sqrt(squares.shrunk) / Squares<W>::kShrink
                                            : sqrt(squares.plain)};
}

// One thread's elements of a channel, measured from the first of them.
template <typename W>
struct Drift {
  ONNXOPT_DEVICE void Add(W x) {
    sum += x - first;
    squares = typename Squares<W>::Merge()(squares, Squares<W>::Of(x - first));
  }
  ONNXOPT_DEVICE Moments<W> Of(W share) const {
    const W mean = sum * share;
    const Squares<W> whole = squares.Times(share);
    const Squares<W> part = Squares<W>::Of(mean);
    return {first + mean, whole.plain == Infinity()
                              ? sqrt(fmax(whole.shrunk - part.shrunk, W(0))) / Squares<W>::kShrink
                              : sqrt(fmax(whole.plain - part.plain, W(0)))};
  }

  W first = 0, sum = 0;
  Squares<W> squares = {};
};

template <typename W, typename Before, typename After, int kAll, int kGroup, typename Form, int N,
          typename Params>
ONNXOPT_DEVICE void NormalizeGroups(const Params& p) {
  constexpr int kInFlight = N > 1 ? 3 : 1;
  constexpr int kThreads = GroupThreads(kGroup);
  constexpr int kChannels = SlabOf(kAll, kGroup, N);
  constexpr int kSlabs = (kAll + kChannels - 1) / kChannels;
  constexpr int kVectors = kChannels / N;
  constexpr int kGroups = kChannels / kGroup;
  constexpr int kRows = kThreads / kVectors;
  __shared__ Moments<W> seen[kThreads * N];
  __shared__ Moments<W> merged[kGroups];
  const Groups& g = p.own;
  const int row = threadIdx.x / kVectors;
  const int column = threadIdx.x % kVectors * N;
  const int team = kThreads >> (32 - __clz(kGroups - 1));
  const int group = threadIdx.x / team;
  const bool leads = group < kGroups && threadIdx.x % team == 0;
  AwaitEarlierKernels();
  for (Position<N> block = blockIdx.x; block < g.blocks; block += gridDim.x) {
    const int stretch = block / kSlabs % g.stretches;
    const Position<N> image = block / kSlabs / g.stretches;
    const Position<N> slab = image * kSlabs + block % kSlabs;
    const auto length_of = [&](int i) {
      return Position<N>(Minimum()(g.stretch, g.pixels - i * g.stretch));
    };
    const Position<N> length = length_of(stretch);
    const Position<N> first_pixel = image * g.pixels + stretch * g.stretch;
    const Position<N> corner = (first_pixel * kSlabs + block % kSlabs) * kChannels + column;
    const auto position_of = [&](Position<N> pixel) { return corner + pixel * kSlabs * kChannels; };
    // Calls visit(x, pixel, k) for this thread's pixels, after start(pixel, k).
    const auto for_pixels = [&](bool stores, const auto& start, const auto& visit) {
      for (Position<N> next = row; row < kRows && next < length; next += kInFlight * kRows) {
        typename Before::template Held<N> held[kInFlight];
#pragma unroll
        for (int k = 0; k < kInFlight; ++k) {
          if (next + k * kRows >= length) continue;
          held[k] = LoadAt<Before, N>(p, position_of(next + k * kRows));
          start(next + k * kRows, k);
        }
#pragma unroll
        for (int k = 0; k < kInFlight; ++k) {
          if (next + k * kRows < length)
            visit(Before::Apply(p, held[k], stores), next + k * kRows, k);
        }
      }
    };
    Moments<W>* partials =
        static_cast<Moments<W>*>(g.partials) + (Index(slab) * kGroups + group) * g.stretches;

    Moments<W> moments;
    if (g.phase == Groups::kApply) {
      const W unit = 1 / W(g.pixels);
      moments = MergeMoments<W>(group < kGroups ? g.stretches : 0, team, [&](int i, Moments<W>& own) {
        own = partials[i];
        return W(length_of(i)) * unit;
      });
    } else {
      Drift<W> drifts[N];
      for_pixels(false, [](Position<N>, int) {}, [&](const Vec<W, N>& x, Position<N> pixel, int) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
          if (pixel == row) drifts[i].first = x.at[i];
          drifts[i].Add(x.at[i]);
        }
      });
      const Position<N> whole = length / kRows;
      const int longer = length % kRows;  // So many rows have one pixel more.
      const W share = 1 / W(whole + (row < longer));
#pragma unroll
      for (int i = 0; i < N; ++i) seen[threadIdx.x * N + i] = drifts[i].Of(share);
      __syncthreads();
      const W unit = 1 / (W(length) * W(kGroup));
      moments = MergeMoments<W>(group < kGroups ? kRows * kGroup : 0, team, [&](int i, Moments<W>& own) {
        own = seen[i / kGroup * kChannels + group * kGroup + i % kGroup];
        return W(whole + (i / kGroup < longer)) * unit;
      });
    }
    if (leads && g.phase == Groups::kMeasure) partials[stretch] = moments;
    if (leads) {
      merged[group] = {moments.mean, Squares<W>::Of(moments.deviation).InverseRoot(1, g.epsilon)};
    }
    __syncthreads();
    if (g.phase == Groups::kMeasure) continue;

    Moments<W> own[N];  // With the inverse of the deviation.
#pragma unroll
    for (int i = 0; i < N; ++i) own[i] = merged[(column + i) / kGroup];
    typename After::template Held<N> later[kInFlight];
    for_pixels(
        true, [&](Position<N> pixel, int k) { later[k] = LoadAt<After, N>(p, position_of(pixel)); },
        [&](Vec<W, N> x, Position<N>, int k) {
#pragma unroll
          for (int i = 0; i < N; ++i) x.at[i] = (x.at[i] - own[i].mean) * own[i].deviation;
          After::Apply(p, later[k], true, x);
        });
    __syncthreads();
  }
}

#endif

}  // namespace onnxopt::hip
