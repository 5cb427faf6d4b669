// Reductions over any axes, and cumulative sums.
#include "runtime/hip/kernels/nest.hip"
#include "runtime/hip/kernels/numbers.hip"

namespace onnxopt::hip {

// A team of threads makes each output. Where that would leave the GPU idle, gridDim.y teams each
// leave a state in `partials`, and a second launch, which `merges`, finishes.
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

template <typename W, bool kReal = kIsFloat<W>>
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

// Combines the states of the threads that are `outputs` apart, for the first of them.
template <typename State, typename Reducer>
ONNXOPT_DEVICE State ReduceAcross(State state, int outputs, Reducer reducer) {
  __shared__ State states[256];
  for (int half = blockDim.x / 2; half >= outputs; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) states[threadIdx.x] = state;
    __syncthreads();
    if (threadIdx.x < half) state = reducer(state, states[threadIdx.x + half]);
  }
  __syncthreads();
  return state;
}

template <typename T, typename Out, typename Reducer>
ONNXOPT_DEVICE void Reduce(const ReduceParams& p) {
  using State = typename Reducer::State;
  static_assert(sizeof(State) <= kMaxStateBytes);
  constexpr int kInFlight = 4;
  const Reducer reducer{};
  const int outputs = blockDim.x / p.team;
  const int member = p.team_is_adjacent ? threadIdx.x % p.team : threadIdx.x / outputs;
  const int local = p.team_is_adjacent ? threadIdx.x / p.team : threadIdx.x % outputs;
  State* partials = static_cast<State*>(p.partials);
  for (Index first = Index(blockIdx.x) * outputs; first < p.kept.count;
       first += Index(gridDim.x) * outputs) {
    const Index output = first + local;
    State state = Reducer::Start();
    if (output < p.kept.count && p.merges) {
      for (int i = member; i < p.splits; i += p.team) {
        state = reducer(state, partials[output * p.splits + i]);
      }
    } else if (output < p.kept.count) {
      const T* input = static_cast<const T*>(p.input) + Offset(p.kept, p.kept_strides, output);
      const Index step = Index(p.team) * p.splits;
      for (Index i = blockIdx.y * p.team + member; i < p.reduced.count; i += kInFlight * step) {
        T values[kInFlight];
#pragma unroll
        for (int k = 0; k < kInFlight; ++k) {
          const Index at = i + k * step < p.reduced.count ? i + k * step : i;
          values[k] = input[p.reduced.rank == 1 ? at * p.reduced_strides.at[0]
                                                : Offset(p.reduced, p.reduced_strides, at)];
        }
#pragma unroll
        for (int k = 0; k < kInFlight; ++k) {
          if (i + k * step >= p.reduced.count) break;
          state = reducer(state, Reducer::Of(Widen(values[k]), i + k * step));
        }
      }
    }
    state = p.team_is_adjacent ? TeamReduce(state, p.team, reducer)
                               : ReduceAcross(state, outputs, reducer);
    if (member != 0 || output >= p.kept.count) continue;
    if (p.splits > 1 && !p.merges) {
      partials[output * p.splits + blockIdx.y] = state;
    } else {
      static_cast<Out*>(p.output)[output] = Narrow<Out>(Reducer::Finish(state, p.reduced.count));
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
