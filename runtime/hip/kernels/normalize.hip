// Softmax and the normalisations, between two generated chains. A team of threads takes a row and
// keeps it in registers between its passes, so memory is read once. What does not fit there is read
// again.
#ifndef ONNXOPT_RUNTIME_HIP_KERNELS_NORMALIZE_HIP_
#define ONNXOPT_RUNTIME_HIP_KERNELS_NORMALIZE_HIP_

#include "runtime/hip/kernels/elementwise.hip"

namespace onnxopt::hip {

// The threads of a row, each of which then has at most three of its vectors where that can be done.
constexpr int TeamFor(Index vectors) {
  int team = 1;
  while (team < 256 && 3 * team < vectors) team *= 2;
  return team;
}

struct Rows {
  Index count;
  Index vectors;  // In a row.
  int team;
  float epsilon;
  float* mean;  // Either may be null.
  float* inverse_deviation;
};

#ifdef ONNXOPT_DEVICE_CODE

template <typename Form>
ONNXOPT_DEVICE int TeamOf(const Rows& rows) {
  constexpr int kTeam = TeamFor(Form::kRowVectors);
  return Form::kRowVectors > 0 ? kTeam : rows.team;
}

// One thread's share of a row.
template <typename W, typename Before, typename After, typename Form, int N, typename Params>
class RowShare {
  static constexpr int kVectors = Form::kRowVectors;
  static constexpr int kTeam = TeamFor(kVectors);
  static constexpr int kNeeded = kVectors > 0 ? (kVectors - 1) / kTeam + 1 : 0;
  static constexpr int kKept = kNeeded == 0 ? 2 : kNeeded < 4 ? kNeeded : 4;

 public:
  // All reads are started before any is waited for, those of the chain after the sums too.
  ONNXOPT_DEVICE RowShare(const Params& p, Index row)
      : p_(p),
        team_(TeamOf<Form>(p.own)),
        first_(threadIdx.x & (team_ - 1)),
        is_spare_(row >= p.own.count),
        end_(kVectors > 0 ? kVectors : p.own.vectors),
        start_(Position<N>(is_spare_ ? 0 : row) * end_) {
    typename Before::template Held<N> held[kKept];
    ForKept([&](int k, Position<N> at) {
      held[k] = Before::template Locate<N>(p, at);
      later_[k] = After::template Locate<N>(p, at);
    });
    AwaitEarlierKernels();
    ForKept([&](int k, Position<N>) { Before::Read(p, held[k]); });
    ForKept([&](int k, Position<N>) { After::Read(p, later_[k]); });
    ForKept([&](int k, Position<N>) { kept_[k] = Before::Apply(p, held[k], !is_spare_); });
  }

  // Combines map(element) over the whole row.
  template <typename State, typename Map, typename Combine>
  ONNXOPT_DEVICE State Reduce(State result, Map map, Combine combine) const {
    const auto add = [&](const Vec<W, N>& vector) {
#pragma unroll
      for (int i = 0; i < N; ++i) result = combine(result, map(vector.at[i]));
    };
    ForKept([&](int k, Position<N>) { add(kept_[k]); });
    ForRest([&](Position<N> at) { add(Compute(at, false)); });
    return TeamReduce(result, team_, combine);
  }

  // Hands map(element) to the chain that follows.
  template <typename Map>
  ONNXOPT_DEVICE void Finish(Map map) const {
    const auto finish = [&](Vec<W, N> vector, const typename After::template Held<N>& held) {
#pragma unroll
      for (W& x : vector.at) x = map(x);
      After::Apply(p_, held, !is_spare_, vector);
    };
    ForKept([&](int k, Position<N>) { finish(kept_[k], later_[k]); });
    ForRest([&](Position<N> at) { finish(Compute(at, !is_spare_), LoadAt<After, N>(p_, at)); });
  }

 private:
  ONNXOPT_DEVICE Vec<W, N> Compute(Position<N> at, bool stores) const {
    return Before::Apply(p_, LoadAt<Before, N>(p_, at), stores);
  }
  template <typename Visit>
  ONNXOPT_DEVICE void ForKept(Visit visit) const {
#pragma unroll
    for (int k = 0; k < kKept; ++k) {
      const Position<N> i = first_ + k * team_;
      if ((k + 1) * kTeam <= kVectors || i < end_) visit(k, (start_ + i) * N);
    }
  }
  template <typename Visit>
  ONNXOPT_DEVICE void ForRest(Visit visit) const {
#pragma unroll 1
    for (Position<N> i = first_ + kKept * team_; kKept != kNeeded && i < end_; i += team_) {
      visit((start_ + i) * N);
    }
  }

  const Params& p_;
  int team_;
  int first_;
  bool is_spare_;    // It reads the first row, and stores nothing.
  Position<N> end_;  // These two count vectors.
  Position<N> start_;
  Vec<W, N> kept_[kKept];
  typename After::template Held<N> later_[kKept];
};

// Calls visit(row) in step over the block, also where a team has no row left.
template <typename Form, typename Visit>
ONNXOPT_DEVICE void ForEachRow(const Rows& rows, Visit visit) {
  const int shift = 31 - __clz(TeamOf<Form>(rows));
  const int per_block = blockDim.x >> shift;
  for (Index first = Index(blockIdx.x) * per_block; first < rows.count;
       first += Index(gridDim.x) * per_block) {
    visit(first + (threadIdx.x >> shift));
  }
}

template <typename W, typename Before, typename After, bool kLog, typename Form, int N,
          typename Params>
ONNXOPT_DEVICE void Softmax(const Params& p) {
  ForEachRow<Form>(p.own, [&](Index row) {
    const RowShare<W, Before, After, Form, N, Params> share(p, row);
    // A NaN is left out here, and spoils the sum.
    const W peak =
        share.Reduce(Lowest<W>(), [](W x) { return x; }, [](W a, W b) { return fmax(a, b); });
    const W sum = share.Reduce(W(0), [&](W x) { return exp(x - peak); }, Sum());
    const W factor = kLog ? log(sum) : 1 / sum;
    share.Finish([&](W x) { return kLog ? x - peak - factor : exp(x - peak) * factor; });
  });
}

// A sum of squares, and the same at a smaller scale for when it overflows.
template <typename W>
struct Squares {
  static constexpr W kShrink = kSame<W, float> ? 0x1p-90 : 0x1p-600;

  static ONNXOPT_DEVICE Squares Of(W x) { return {x * x, (x * kShrink) * (x * kShrink)}; }
  struct Merge {
    ONNXOPT_DEVICE Squares operator()(Squares a, Squares b) const {
      return {a.plain + b.plain, a.shrunk + b.shrunk};
    }
  };
  ONNXOPT_DEVICE W InverseRoot(W share, W epsilon) const {
    return plain == Infinity() ? rsqrt(shrunk * share) * kShrink
                               : rsqrt(MultiplyAdd(plain, share, epsilon));
  }

  W plain, shrunk;
};

template <typename W, typename Before, typename After, bool kCenters, typename Form, int N,
          typename Params>
ONNXOPT_DEVICE void Normalize(const Params& p) {
  const Rows& rows = p.own;
  const W columns = W((Form::kRowVectors > 0 ? Form::kRowVectors : rows.vectors) * N);
  const W share_of_one = 1 / columns;
  ForEachRow<Form>(rows, [&](Index row) {
    const RowShare<W, Before, After, Form, N, Params> share(p, row);
    W mean = 0;
    if constexpr (kCenters) {
      using Seen = Average<W>;
      mean = share.Reduce(
                      Seen::OfNone(), [](W x) { return Seen::Of(x); }, typename Seen::Merge())
                 .Mean(columns);
    }
    using Spread = Squares<W>;
    const W inverse =
        share.Reduce(
                 Spread{}, [&](W x) { return Spread::Of(x - mean); }, typename Spread::Merge())
            .InverseRoot(share_of_one, rows.epsilon);
    share.Finish([&](W x) { return (x - mean) * inverse; });
    if (row < rows.count && (threadIdx.x & (TeamOf<Form>(rows) - 1)) == 0) {
      if (rows.mean != nullptr) rows.mean[row] = mean;
      if (rows.inverse_deviation != nullptr) rows.inverse_deviation[row] = inverse;
    }
  });
}

#endif

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_KERNELS_NORMALIZE_HIP_
