// Softmax and the normalisations. A team of threads takes a row and keeps it in registers between
// its passes, so memory is read once. What does not fit there is read again.
#include "runtime/hip/kernels/nest.hip"
#include "runtime/hip/kernels/numbers.hip"

namespace onnxopt::hip {

constexpr int kKeptVectors = 4;  // By each thread.

struct Rows {
  Index count;
  Index vectors;  // In a row.
  int team;
};

struct SoftmaxParams {
  Rows rows;
  Divisor inner;  // The stride within a row. It is 1 when vectors have several elements.
  const void* input;
  void* output;
};

struct NormParams {
  enum Slot { kAddend0, kAddend1, kScale, kBias, kSlots };
  // When vectors have several elements, both nests have one axis and the columns are adjacent.
  struct Operand {
    const void* data;  // May be null.
    Strides row_strides;
    Strides column_strides;
  };

  Rows rows;
  Nest row_nest;
  Nest column_nest;
  Operand operands[kSlots];
  float epsilon;
  bool rounds;  // To the result's type, before the scale.
  const void* input;
  void* output;
  float* mean;  // Either may be null.
  float* inverse_deviation;
};

#ifdef ONNXOPT_DEVICE_CODE

// One thread's share of a row. load(column) gives the vector that starts there.
template <typename W, int N, typename Load>
class RowShare {
 public:
  ONNXOPT_DEVICE RowShare(const Rows& rows, bool active, Load load)
      : load_(load),
        first_(threadIdx.x & (rows.team - 1)),
        team_(rows.team),
        end_(active ? rows.vectors : 0) {
#pragma unroll
    for (int k = 0; k < kKeptVectors; ++k) {
      if (first_ + k * team_ < end_) kept_[k] = load_(Index(first_ + k * team_) * N);
    }
  }

  // Calls visit(vector, column, k), where k numbers the kept vectors and is -1 for the rest.
  template <typename Visit>
  ONNXOPT_DEVICE void ForEach(Visit visit) {
#pragma unroll
    for (int k = 0; k < kKeptVectors; ++k) {
      if (first_ + k * team_ < end_) visit(kept_[k], Index(first_ + k * team_) * N, k);
    }
#pragma unroll 1
    for (Index i = first_ + kKeptVectors * team_; i < end_; i += team_) {
      Vec<W, N> vector = load_(i * N);
      visit(vector, i * N, -1);
    }
  }

  // Combines map(element) over the whole row.
  template <typename State, typename Map, typename Combine>
  ONNXOPT_DEVICE State Reduce(State result, Map map, Combine combine) {
    ForEach([&](const Vec<W, N>& vector, Index, int) {
#pragma unroll
      for (int i = 0; i < N; ++i) result = combine(result, map(vector.at[i]));
    });
    return TeamReduce(result, team_, combine);
  }

 private:
  Load load_;
  int first_;
  int team_;
  Index end_;
  Vec<W, N> kept_[kKeptVectors];
};

// Calls visit(row, active) in step over the block, also where a team has no row left.
template <typename Visit>
ONNXOPT_DEVICE void ForEachRow(const Rows& rows, Visit visit) {
  const int per_block = blockDim.x / rows.team;
  for (Index first = Index(blockIdx.x) * per_block; first < rows.count;
       first += Index(gridDim.x) * per_block) {
    const Index row = first + threadIdx.x / rows.team;
    visit(row, row < rows.count);
  }
}

template <typename T, bool kLog, int N>
ONNXOPT_DEVICE void Softmax(const SoftmaxParams& p) {
  using W = Wide<T>;
  const Index stride = N == 1 ? p.inner.value : 1;
  ForEachRow(p.rows, [&](Index row, bool active) {
    const Index inner = N == 1 ? Peel(row, p.inner) : 0;
    const Index start = row * p.rows.vectors * N * stride + inner;
    const auto load = [&](Index column) {
      return LoadWide<N>(static_cast<const T*>(p.input) + start + column * stride);
    };
    RowShare<W, N, decltype(load)> share(p.rows, active, load);
    // A NaN is left out here, and spoils the sum.
    const W peak =
        share.Reduce(Lowest<W>(), [](W x) { return x; }, [](W a, W b) { return fmax(a, b); });
    const W sum = share.Reduce(W(0), [&](W x) { return exp(x - peak); }, Sum());
    const W factor = kLog ? log(sum) : 1 / sum;
    share.ForEach([&](Vec<W, N> x, Index column, int) {
#pragma unroll
      for (W& e : x.at) e = kLog ? e - peak - factor : exp(e - peak) * factor;
      StoreNarrow<N>(static_cast<T*>(p.output) + start + column * stride, x);
    });
  });
}

template <typename T, int N>
ONNXOPT_DEVICE Vec<T, N> LoadOperand(const NormParams& p, int slot, Index row, Index column) {
  const NormParams::Operand& operand = p.operands[slot];
  const Index offset = N > 1 ? row * operand.row_strides.at[0] + column
                             : Offset(p.row_nest, operand.row_strides, row) +
                                   Offset(p.column_nest, operand.column_strides, column);
  return LoadVec<N>(static_cast<const T*>(operand.data) + offset);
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

// The scale, the bias and the output have the type S. Bit i of kPresent says that slot i is there.
template <typename T, typename S, bool kCenters, int kPresent, int N>
ONNXOPT_DEVICE void Normalize(const NormParams& p) {
  using W = Wide<T>;
  constexpr bool kScales = kPresent >> NormParams::kScale & 1;
  constexpr bool kShifts = kPresent >> NormParams::kBias & 1;
  const W columns = W(p.rows.vectors * N);
  const W share_of_one = 1 / columns;
  ForEachRow(p.rows, [&](Index row, bool active) {
    const Index start = row * p.rows.vectors * N;
    const auto load = [&](Index column) {
      Vec<W, N> x = LoadWide<N>(static_cast<const T*>(p.input) + start + column);
#pragma unroll
      for (int slot = NormParams::kAddend0; slot <= NormParams::kAddend1; ++slot) {
        if (!(kPresent >> slot & 1)) continue;
        const Vec<T, N> addend = LoadOperand<T, N>(p, slot, row, column);
#pragma unroll
        for (int i = 0; i < N; ++i) x.at[i] += Widen(addend.at[i]);
      }
      return x;
    };
    struct Affine {
      Vec<S, N> scale, bias;
    };
    const auto load_affine = [&](Index column) {
      Affine affine;
      if (kScales) affine.scale = LoadOperand<S, N>(p, NormParams::kScale, row, column);
      if (kShifts) affine.bias = LoadOperand<S, N>(p, NormParams::kBias, row, column);
      return affine;
    };
    // These reads are issued first, so that they travel with the row's and not after its sums.
    Affine early[kKeptVectors];
#pragma unroll
    for (int k = 0; k < kKeptVectors; ++k) {
      const int vector = (threadIdx.x & (p.rows.team - 1)) + k * p.rows.team;
      if (N > 1 && active && vector < p.rows.vectors) early[k] = load_affine(vector * N);
    }
    RowShare<W, N, decltype(load)> share(p.rows, active, load);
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
            .InverseRoot(share_of_one, p.epsilon);
    share.ForEach([&](Vec<W, N> x, Index column, int k) {
      const Affine affine = N > 1 && k >= 0 ? early[k] : load_affine(column);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        x.at[i] = (x.at[i] - mean) * inverse;
        if (p.rounds) x.at[i] = RoundTo<S>(x.at[i]);
        if (kScales) x.at[i] *= Widen(affine.scale.at[i]);
        if (kShifts) x.at[i] += Widen(affine.bias.at[i]);
      }
      StoreNarrow<N>(static_cast<S*>(p.output) + start + column, x);
    });
    if (active && (threadIdx.x & (p.rows.team - 1)) == 0) {
      if (p.mean != nullptr) p.mean[row] = mean;
      if (p.inverse_deviation != nullptr) p.inverse_deviation[row] = inverse;
    }
  });
}

#endif

}  // namespace onnxopt::hip
