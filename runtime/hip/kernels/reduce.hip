// Reductions over any axes, and cumulative sums.
#include "runtime/hip/kernels/loaded.hip"
#include "runtime/hip/kernels/nest.hip"
#include "runtime/hip/kernels/numbers.hip"

namespace onnxopt::hip {

// A team of threads makes each output. Where that would leave the GPU idle, gridDim.y teams each
// leave a state in `partials`, and a second launch, which `merges`, finishes.
// The nests count vectors, which lie along the reduced axes if the team is adjacent.
struct ReduceParams {
  Nest kept;
  Strides kept_strides;
  Nest reduced;
  Strides reduced_strides;
  int team;
  bool team_is_adjacent;  // Else neighbouring threads make neighbouring outputs.
  int splits;
  bool merges;
  const void* input;
  void* output;
  void* partials;
};

constexpr int kMaxStateBytes = 24;
constexpr int kReadsInFlight = 8;  // Of each thread.

struct CumulateParams {
  Index lines, extent;
  Divisor inner;
  int team;  // 1 or the block.
  bool exclusive, reverse;
  const void* input;
  void* output;
};

#ifdef ONNXOPT_DEVICE_CODE

// A reducer makes a State of each element with Of(), combines two with its call operator, and makes
// the result of the last with Finish().
template <typename W, typename Combine>
struct PlainReducer : Combine {
  using State = W;
  static ONNXOPT_DEVICE W Start() {
    if constexpr (kSame<Combine, Maximum>) return Lowest<W>();
    if constexpr (kSame<Combine, Minimum>) return Highest<W>();
    return W(kSame<Combine, Product>);
  }
  static ONNXOPT_DEVICE W Of(W x, Index) { return x; }
  static ONNXOPT_DEVICE W Finish(W state, Index) { return state; }
};

template <typename W>
using ReduceSum = PlainReducer<W, Sum>;
template <typename W>
using ReduceProd = PlainReducer<W, Product>;
template <typename W>
using ReduceMax = PlainReducer<W, Maximum>;
template <typename W>
using ReduceMin = PlainReducer<W, Minimum>;

// Where the result is rounded far more than the sum, a plain one will do.
template <typename W, bool kCareful>
struct ReduceMean : Average<W>::Merge {
  using State = Average<W>;
  static ONNXOPT_DEVICE State Start() { return State::OfNone(); }
  static ONNXOPT_DEVICE State Of(W x, Index) { return State::Of(x); }
  static ONNXOPT_DEVICE W Finish(State state, Index count) {
    return count > 0 ? state.Mean(W(count)) : 0;
  }
};

template <typename W>
struct ReduceMean<W, false> : ReduceSum<W> {
  static ONNXOPT_DEVICE W Finish(W sum, Index count) { return count > 0 ? W(sum / count) : W(0); }
};

template <typename W>
struct ReduceL1 : ReduceSum<W> {
  static ONNXOPT_DEVICE W Of(W x, Index) { return Magnitude(x); }
};

template <typename W>
struct ReduceSumSquare : ReduceSum<W> {
  static ONNXOPT_DEVICE W Of(W x, Index) { return Product()(x, x); }
};

template <typename W>
struct ReduceL2 : ReduceSumSquare<W> {
  static ONNXOPT_DEVICE W Finish(W sum, Index) { return sqrt(sum); }
};

template <typename W>
struct ReduceLogSum : ReduceSum<W> {
  static ONNXOPT_DEVICE W Finish(W sum, Index) { return log(sum); }
};

template <typename W>
struct ReduceLogSumExp {
  struct State {
    W peak, sum;  // The sum is of exp(x - peak).
  };
  static ONNXOPT_DEVICE State Start() { return {Lowest<W>(), 0}; }
  static ONNXOPT_DEVICE State Of(W x, Index) { return {x, 1}; }
  ONNXOPT_DEVICE State operator()(State a, State b) const {
    if (a.peak == b.peak) return {a.peak, a.sum + b.sum};
    if (a.peak > b.peak) return {a.peak, a.sum + b.sum * exp(b.peak - a.peak)};
    return {b.peak, b.sum + a.sum * exp(a.peak - b.peak)};
  }
  static ONNXOPT_DEVICE W Finish(State state, Index) { return state.peak + log(state.sum); }
};

// A NaN beats every number, as in NumPy.
template <typename W, bool kLargest, bool kLast>
struct ArgExtreme {
  struct State {
    W value;
    Index index;  // Negative while there is none.
  };
  static ONNXOPT_DEVICE State Start() { return {W(0), -1}; }
  static ONNXOPT_DEVICE State Of(W x, Index index) { return {x, index}; }
  static ONNXOPT_DEVICE bool Beats(W a, W b) {
    return (kLargest ? a > b : a < b) || (a != a && b == b);
  }
  ONNXOPT_DEVICE State operator()(State a, State b) const {
    if (a.index < 0 || b.index < 0) return a.index < 0 ? b : a;
    if (Beats(a.value, b.value)) return a;
    return !Beats(b.value, a.value) && (a.index > b.index) == kLast ? a : b;
  }
  static ONNXOPT_DEVICE Index Finish(State state, Index) { return state.index; }
};

// Combines the states of the threads that are `outputs` apart, and calls finish(output, i, state).
template <int N, typename State, typename Reducer, typename Finish>
ONNXOPT_DEVICE void ReduceAcross(State (&states)[N], int outputs, Reducer reducer, Finish finish) {
  __shared__ State shared[256 * N];
#pragma unroll 1
  for (int mask = kLanes / 2; mask >= outputs; mask /= 2) {
#pragma unroll
    for (State& state : states) state = reducer(state, ShuffleXor(state, mask));
  }
  // Now a stretch of so many threads has one state for each output.
  const int stretch = outputs > kLanes ? outputs : kLanes;
  if ((threadIdx.x & (stretch - 1)) < outputs) {
#pragma unroll
    for (int i = 0; i < N; ++i) shared[threadIdx.x * N + i] = states[i];
  }
  __syncthreads();
#pragma unroll 1
  for (int i = threadIdx.x; i < outputs * N; i += blockDim.x) {
    State state = shared[i];
#pragma unroll 1
    for (int at = i + stretch * N; at < blockDim.x * N; at += stretch * N)
      state = reducer(state, shared[at]);
    finish(i / N, i % N, state);
  }
  __syncthreads();
}

template <typename T, typename Out, typename Reducer, int N>
ONNXOPT_DEVICE void Reduce(const ReduceParams& p) {
  using State = typename Reducer::State;
  static_assert(sizeof(State) <= kMaxStateBytes);
  const Reducer reducer{};
  const int team_bits = 31 - __clz(p.team);
  const int outputs = blockDim.x >> team_bits;
  const int member =
      p.team_is_adjacent ? threadIdx.x & (p.team - 1) : threadIdx.x >> (31 - __clz(outputs));
  const int local = p.team_is_adjacent ? threadIdx.x >> team_bits : threadIdx.x & (outputs - 1);
  const int width = p.team_is_adjacent ? 1 : N;  // Of an output.
  const Index step = Index(p.team) * p.splits;
  for (Index first = Index(blockIdx.x) * outputs; first < p.kept.count;
       first += Index(gridDim.x) * outputs) {
    const Index output = first + local;
    const T* input = static_cast<const T*>(p.input) + Offset(p.kept, p.kept_strides, output);
    State* const partials = static_cast<State*>(p.partials);
    State states[N];
#pragma unroll
    for (State& state : states) state = Reducer::Start();
    const auto add = [&](const Loaded<T, N>& values, Index at) {
#pragma unroll
      for (int i = 0; i < N; ++i)
        states[i] = reducer(states[i], Reducer::Of(values[i], width == N ? at : at * N + i));
    };
    Index next = output < p.kept.count ? blockIdx.y * p.team + member : p.reduced.count;
    AwaitEarlierKernels();
    if (p.merges) {
#pragma unroll 1
      for (int split = member; output < p.kept.count && split < p.splits; split += p.team) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
          if (i < width)
            states[i] = reducer(states[i], partials[(output * p.splits + split) * width + i]);
        }
      }
    } else if (p.reduced.rank == 1) {
#pragma unroll 1
      for (; next < p.reduced.count; next += kReadsInFlight * step) {
        const T* from = input + next * p.reduced_strides.at[0];
        Loaded<T, N> values[kReadsInFlight];
#pragma unroll
        for (int k = 0; k < kReadsInFlight; ++k, from += step * p.reduced_strides.at[0]) {
          if (k * step < p.reduced.count - next) values[k].Load(from);
        }
#pragma unroll
        for (int k = 0; k < kReadsInFlight; ++k) {
          if (k * step >= p.reduced.count - next) break;
          add(values[k], next + k * step);
        }
      }
    } else {
#pragma unroll 1
      for (; next < p.reduced.count; next += step) {
        Loaded<T, N> values;
        values.Load(input + Offset(p.reduced, p.reduced_strides, next));
        add(values, next);
      }
    }
    const auto finish = [&](int own, int i, const State& state) {
      if (first + own >= p.kept.count) return;
      if (p.splits > 1 && !p.merges) {
        partials[((first + own) * p.splits + blockIdx.y) * width + i] = state;
      } else {
        static_cast<Out*>(p.output)[(first + own) * width + i] =
            Narrow<Out>(Reducer::Finish(state, p.reduced.count * (width == N ? 1 : N)));
      }
    };
    if (p.team_is_adjacent) {
#pragma unroll
      for (int i = 1; i < N; ++i) states[0] = reducer(states[0], states[i]);
      states[0] = TeamReduce(states[0], p.team, reducer);
      if (member == 0) finish(local, 0, states[0]);
    } else {
      ReduceAcross(states, outputs, reducer, finish);
    }
  }
}

// Each member of a team sums a stretch of the line, then starts from the sum of those before it.
template <typename T, typename Reducer>
ONNXOPT_DEVICE void Cumulate(const CumulateParams& p) {
  __shared__ Wide<T> totals[256];
  const Reducer reducer{};
  const Index stretch = (p.extent + p.team - 1) / p.team;
  ONNXOPT_FOR_EACH(thread, p.lines * p.team) {
    Index outer = p.team == 1 ? thread : thread / 256;
    const Index inner = Peel(outer, p.inner);
    const Index step = p.reverse ? -p.inner.value : p.inner.value;
    const Index first = (outer * p.extent + (p.reverse ? p.extent - 1 : 0)) * p.inner.value + inner;
    const Index begin = p.team == 1 ? 0 : threadIdx.x * stretch;
    const Index end = Minimum()(begin + stretch, p.extent);
    const T* input = static_cast<const T*>(p.input) + first;
    Wide<T> total = Reducer::Start();
    if (p.team > 1) {
      for (Index i = begin; i < end; ++i) total = reducer(total, Widen(input[i * step]));
      __syncthreads();
      totals[threadIdx.x] = total;
      __syncthreads();
      total = Reducer::Start();
      for (int i = 0; i < threadIdx.x; ++i) total = reducer(total, totals[i]);
    }
    for (Index i = begin; i < end; ++i) {
      const Wide<T> next = reducer(total, Widen(input[i * step]));
      static_cast<T*>(p.output)[first + i * step] = Narrow<T>(p.exclusive ? total : next);
      total = next;
    }
  }
}

#endif

}  // namespace onnxopt::hip
