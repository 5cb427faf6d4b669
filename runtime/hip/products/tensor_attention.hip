// Attention on NVIDIA's tensor cores. Rows of Q, K, V and the result are whole aligned chunks of at
// most kDepth elements, and there is no past and no soft cap.
//
// Each of a block's four warps has 16 queries and takes kWarpKeys keys of a tile. Where there are
// few queries in all, kSplit warps share theirs and divide the tile, and merge at the end.
#include "runtime/hip/products/attention.hip"
#include "runtime/hip/products/instructions.hip"

#if defined(ONNXOPT_DEVICE_CODE) && defined(ONNXOPT_AMPERE)

namespace onnxopt::hip {

template <typename T, int kDepth, int kSplit, int kWarpKeys>
class TensorAttentionBlock {
  static constexpr int kThreads = 4 * kLanes;
  static constexpr int kQueries = 16 * 4 / kSplit;
  static constexpr int kTileKeys = kSplit * kWarpKeys;
  static constexpr int kWidth = 16 / sizeof(T);
  static constexpr int kChunks = kDepth / kWidth;
  static constexpr int kPitch = kChunks + 1;  // The spare chunk spreads rows over the banks.
  static constexpr int kTileChunks = kTileKeys * kPitch;
  static constexpr int kScoreFragments = kWarpKeys / 8;
  static constexpr int kSumFragments = kDepth / 8;
  static constexpr bool kTf32 = kSame<T, float>;

 public:
  explicit ONNXOPT_DEVICE TensorAttentionBlock(const AttentionParams& p)
      : p_(p),
        block_(p, kQueries),
        lane_(threadIdx.x % kLanes),
        part_(threadIdx.x / kLanes % kSplit),
        top_(block_.top + threadIdx.x / kLanes / kSplit * 16) {}

  ONNXOPT_DEVICE void Run() {
    const int column = threadIdx.x % kChunks * kWidth;
    keys_ = block_.KeyRow<T>(p_.k.latest, threadIdx.x / kChunks) + column;
    values_ = block_.KeyRow<T>(p_.v.latest, threadIdx.x / kChunks) + column;
    // Keeps that arithmetic ahead of the wait, where it costs no time.
    asm volatile("" : "+l"(keys_), "+l"(values_));
    AwaitEarlierKernels();
    const int end = block_.FilledKeys(p_);
    FetchTile(0, end);
    LoadQueries();
#pragma unroll 1
    for (int tile = 0; tile * kTileKeys < end; ++tile) {
      if (tile > 0) __syncthreads();
      FetchTile(tile + 1, end);
      const int first_key = tile * kTileKeys + part_ * kWarpKeys;
      T bias[kScoreFragments][4] = {};
      if (p_.bias.data != nullptr) LoadBias(first_key, bias);
      AwaitCopyGroups<1>();
      __syncthreads();
      if (first_key >= end || top_ >= p_.queries) continue;
      const Chunk* keys = Buffer(tile) + part_ * kWarpKeys * kPitch;
      float scores[kScoreFragments][4] = {};
      Score(keys, scores);
      Mask(first_key, end, bias, scores);
      Weigh(scores);
      Accumulate(keys + kTileChunks, scores);
    }
#pragma unroll
    for (float& total : totals_) total = TeamReduce(total, 4, Sum());
    if constexpr (kSplit == 1) {
      Store();
    } else {
      MergeAndStore();
    }
  }

 private:
  // Keys, then values. Tiles take turns in two of these.
  static ONNXOPT_DEVICE Chunk* Buffer(int tile) {
    return DynamicShared<Chunk>() + tile % 2 * 2 * kTileChunks;
  }
  // A lane has two rows of each fragment, and two neighbouring columns.
  ONNXOPT_DEVICE int Query(int half) const {
    return Least(top_ + lane_ / 4 + 8 * half, p_.queries - 1);
  }
  ONNXOPT_DEVICE int Column(int fragment, int i) const {
    return 8 * fragment + lane_ % 4 * 2 + i % 2;
  }

  // Called for each tile in turn.
  ONNXOPT_DEVICE void FetchTile(int tile, int end) {
    constexpr int kRowsPerPass = kThreads / kChunks;
    const int column = threadIdx.x % kChunks * kWidth;
    const int rows = end - tile * kTileKeys - threadIdx.x / kChunks;
    if (tile * kTileKeys < end) {
      Chunk* to = Buffer(tile) + threadIdx.x / kChunks * kPitch + threadIdx.x % kChunks;
#pragma unroll
      for (int row = 0; row < kTileKeys; row += kRowsPerPass) {
        CopyChunkAsync(to + row * kPitch, keys_, row < rows && column < p_.depth);
        CopyChunkAsync(to + row * kPitch + kTileChunks, values_, row < rows && column < p_.width);
        keys_ += kRowsPerPass * p_.k.latest.row;
        values_ += kRowsPerPass * p_.v.latest.row;
      }
    }
    CloseCopyGroup();
  }

  static ONNXOPT_DEVICE U32 Rounded(U32 word) { return kTf32 ? RoundToTf32(word) : word; }

  ONNXOPT_DEVICE void LoadQueries() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const U32* row = reinterpret_cast<const U32*>(block_.QueryRow<T>(p_.q, Query(half)));
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        queries_[chunk / 2][chunk % 2 * 2 + half] =
            Rounded(chunk * kWidth < p_.depth ? row[4 * chunk + lane_ % 4] : 0);
      }
    }
  }

  ONNXOPT_DEVICE void LoadBias(int first_key, T (&bias)[kScoreFragments][4]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const T* row = block_.QueryRow<T>(p_.bias, Query(half));
#pragma unroll
      for (int j = 0; j < 2 * kScoreFragments; ++j) {
        const int key = Least(first_key + Column(j / 2, j), p_.visible_keys - 1);
        bias[j / 2][2 * half + j % 2] = row[key * int(p_.bias.column)];
      }
    }
  }

  ONNXOPT_DEVICE void Score(const Chunk* keys, float (&scores)[kScoreFragments][4]) const {
    keys += (lane_ / 16 * 8 + lane_ % 8) * kPitch + lane_ / 8 % 2;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; chunk += 2) {
#pragma unroll
      for (int j = 0; j < kScoreFragments; j += 2) {
        U32 k[4];
        LoadMatrices(k, keys + 8 * j * kPitch + chunk);
        WarpMultiply<T>(scores[j], queries_[chunk / 2], Rounded(k[0]), Rounded(k[1]));
        WarpMultiply<T>(scores[j + 1], queries_[chunk / 2], Rounded(k[2]), Rounded(k[3]));
      }
    }
  }

  ONNXOPT_DEVICE void Mask(int first_key, int end, const T (&bias)[kScoreFragments][4],
                           float (&scores)[kScoreFragments][4]) const {
    // Most tiles hide nothing, not even from the warp's first query.
    if (p_.condition.data == nullptr && first_key + kWarpKeys <= block_.VisibleKeys(p_, top_)) {
#pragma unroll
      for (int i = 0; i < 4 * kScoreFragments; ++i) {
        scores[i / 4][i % 4] = scores[i / 4][i % 4] * p_.scale + Widen(bias[i / 4][i % 4]);
      }
      return;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int visible = block_.VisibleKeys(p_, Query(half)) - first_key;
      U32 filled = 0;
      if (p_.condition.data != nullptr) {
        const bool* row = block_.QueryRow<bool>(p_.condition, Query(half));
#pragma unroll 4
        for (int j = 0; j < 2 * kScoreFragments; ++j) {
          const int key = Least(first_key + Column(j / 2, j), p_.visible_keys - 1);
          filled |= U32(row[key * int(p_.condition.column)] != p_.keeps) << j;
        }
      }
#pragma unroll
      for (int j = 0; j < 2 * kScoreFragments; ++j) {
        float& score = scores[j / 2][2 * half + j % 2];
        const float masked =
            filled >> j & 1 ? (p_.adds_fill ? score * p_.scale : 0) + p_.fill : score * p_.scale;
        const float hidden =
            (Column(j / 2, j) < end - first_key ? score * p_.scale : 0) - Infinity();
        score = Column(j / 2, j) < visible ? masked + Widen(bias[j / 2][2 * half + j % 2]) : hidden;
      }
    }
  }

  // Turns scores into weights against the new maximum, and rescales what was summed before.
  ONNXOPT_DEVICE void Weigh(float (&scores)[kScoreFragments][4]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float raised = maxima_[half];
#pragma unroll
      for (auto& fragment : scores) {
        raised = fmaxf(raised, fmaxf(fragment[2 * half], fragment[2 * half + 1]));
      }
      raised = fmaxf(raised, ShuffleXor(raised, 1));
      raised = fmaxf(raised, ShuffleXor(raised, 2));
      const float decay = Weight(maxima_[half], raised);
      maxima_[half] = raised;
      totals_[half] *= decay;
#pragma unroll
      for (int i = 2 * half; i < 2 * half + 2; ++i) {
#pragma unroll
        for (auto& fragment : scores) totals_[half] += fragment[i] = Weight(fragment[i], raised);
#pragma unroll
        for (auto& fragment : sums_) fragment[i] *= decay;
      }
    }
  }

  ONNXOPT_DEVICE void Accumulate(const Chunk* values, const float (&weights)[kScoreFragments][4]) {
    if constexpr (kTf32) {
      // The instruction wants columns i and i + 4 from lane i, which holds 2 i and 2 i + 1. The
      // rows of V are permuted to match.
      const U32* words = reinterpret_cast<const U32*>(values + lane_ % 4 * 2 * kPitch) + lane_ / 4;
#pragma unroll
      for (int j = 0; j < kScoreFragments; ++j) {
        const auto weight = [&](int i) { return RoundToTf32(BitCast<U32>(weights[j][i])); };
        const U32 w[4] = {weight(0), weight(2), weight(1), weight(3)};
#pragma unroll
        for (int n = 0; n < kSumFragments; ++n) {
          const U32* v = words + 8 * j * kPitch * 4 + 8 * n;
          WarpMultiply<T>(sums_[n], w, RoundToTf32(v[0]), RoundToTf32(v[kPitch * 4]));
        }
      }
    } else {
      values += lane_ % 16 * kPitch + lane_ / 16;
#pragma unroll
      for (int j = 0; j < kScoreFragments; j += 2) {
        const auto pair = [&](int fragment, int i) {
          return PackPair<T>(weights[fragment][i], weights[fragment][i + 1]);
        };
        const U32 w[4] = {pair(j, 0), pair(j, 2), pair(j + 1, 0), pair(j + 1, 2)};
#pragma unroll
        for (int n = 0; n < kSumFragments; n += 2) {
          U32 v[4];
          LoadMatricesTransposed(v, values + 8 * j * kPitch + n);
          WarpMultiply<T>(sums_[n], w, v[0], v[1]);
          WarpMultiply<T>(sums_[n + 1], w, v[2], v[3]);
        }
      }
    }
  }

  ONNXOPT_DEVICE void Store() const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (top_ + lane_ / 4 + 8 * half >= p_.queries) continue;
      T* row = block_.QueryRow<T>(p_.out, Query(half));
      const Normaliser normalise(p_, totals_[half]);
#pragma unroll
      for (int n = 0; n < kSumFragments; ++n) {
        const float pair[2] = {normalise(sums_[n][2 * half]), normalise(sums_[n][2 * half + 1])};
        if (Column(n, 0) < p_.width) StoreSums<2>(row + Column(n, 0), pair);
      }
#pragma unroll 1
      for (int i = 0; i < 2 && !(totals_[half] > 0); ++i) {
        block_.MendHidden<T>(p_, totals_[half], Query(half), Column(0, i), kSumFragments, 8);
      }
    }
  }

  ONNXOPT_DEVICE void MergeAndStore() const {
    // Each row of each warp: its sums, its maximum and its total.
    constexpr int kRow = kDepth + 8;
    float* const shared = DynamicShared<float>();
    __syncthreads();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float* row = shared + (threadIdx.x / kLanes * 16 + lane_ / 4 + 8 * half) * kRow;
#pragma unroll
      for (int n = 0; n < kSumFragments; ++n) {
        StoreVec(row + Column(n, 0), Vec<float, 2>{{sums_[n][2 * half], sums_[n][2 * half + 1]}});
      }
      if (lane_ % 4 == 0) StoreVec(row + kDepth, Vec<float, 2>{{maxima_[half], totals_[half]}});
    }
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < kQueries * kChunks; i += kThreads) {
      const int query = i / kChunks;
      const int column = i % kChunks * kWidth;
      if (block_.top + query >= p_.queries || column >= p_.width) continue;
      const float* rows = shared + (query / 16 * kSplit * 16 + query % 16) * kRow;
      float maximum = -Infinity();
#pragma unroll
      for (int part = 0; part < kSplit; ++part) {
        maximum = fmaxf(maximum, rows[part * 16 * kRow + kDepth]);
      }
      float total = 0;
      float sums[kWidth] = {};
#pragma unroll
      for (int part = 0; part < kSplit; ++part) {
        const float* row = rows + part * 16 * kRow;
        const float weight = Weight(row[kDepth], maximum);
        const Vec<float, kWidth> partial = LoadVec<kWidth>(row + column);
        total += weight * row[kDepth + 1];
#pragma unroll
        for (int j = 0; j < kWidth; ++j) sums[j] = MultiplyAdd(weight, partial.at[j], sums[j]);
      }
      const Normaliser normalise(p_, total);
#pragma unroll
      for (float& sum : sums) sum = normalise(sum);
      StoreSums<kWidth>(block_.QueryRow<T>(p_.out, block_.top + query) + column, sums);
      block_.MendHidden<T>(p_, total, block_.top + query, column, kWidth);
    }
  }

  const AttentionParams& p_;
  const AttentionBlock block_;
  const int lane_;
  const int part_;
  const int top_;
  const T* keys_;  // The next chunks that this thread copies.
  const T* values_;
  U32 queries_[kChunks / 2][4];
  float sums_[kSumFragments][4] = {};
  float maxima_[2] = {-Infinity(), -Infinity()};
  float totals_[2] = {};
};

template <typename T, int kDepth, int kSplit, int kWarpKeys>
ONNXOPT_DEVICE void TensorAttention(const AttentionParams& p) {
  TensorAttentionBlock<T, kDepth, kSplit, kWarpKeys>(p).Run();
}

}  // namespace onnxopt::hip

#endif
