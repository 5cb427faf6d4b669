// Attention by the instructions of matrix.hip. Rows of Q, K, V and the result are whole aligned
// chunks of at most kDepth elements, and there is no past and no soft cap.
//
// Each of a block's waves has a fragment's rows as its queries, and takes kWaveKeys keys of a tile.
// Where there are few queries in all, kSplit waves share theirs and divide the tile, and merge at
// the end.
#include "runtime/hip/products/attention.hip"
#include "runtime/hip/products/weighing.hip"

namespace onnxopt::hip {

constexpr int kAttentionWaves = 4;  // Or kSplit, if that is more.

#ifdef ONNXOPT_DEVICE_CODE

template <typename Matrix, int kDepth, int kSplit, int kWaveKeys>
class MatrixAttentionBlock {
  using T = typename Matrix::Element;
  using Operand = typename Matrix::Operand;
  static constexpr int kWaves = kSplit > kAttentionWaves ? kSplit : kAttentionWaves;
  static constexpr int kThreads = kWaves * kLanes;
  static constexpr int kQueries = kFragment * kWaves / kSplit;
  static constexpr int kTileKeys = kSplit * kWaveKeys;
  static constexpr int kWidth = sizeof(Chunk) / sizeof(T);
  static constexpr int kChunks = kDepth / kWidth;
  static constexpr int kPitch = kChunks + 1;  // The spare chunk spreads rows over the banks.
  static constexpr int kTileChunks = kTileKeys * kPitch;
  static constexpr int kRowsPerPass = kThreads / kChunks;
  static constexpr int kPasses = kTileKeys / kRowsPerPass;
  static_assert(kTileKeys % kRowsPerPass == 0);
  // A lane has kRows queries, and kKeys of the wave's keys for each.
  static constexpr int kRows = Matrix::kRows;
  static constexpr int kKeys = kWaveKeys / Matrix::kGroups;
  using Scores = typename Matrix::Sums[kWaveKeys / kFragment];
  using Results = WeightedSums<Matrix, kDepth, kPitch>;

 public:
  explicit ONNXOPT_DEVICE MatrixAttentionBlock(const AttentionParams& p)
      : block_(p, kQueries),
        part_(threadIdx.x / kLanes % kSplit),
        top_(block_.top + threadIdx.x / kLanes / kSplit * kFragment) {
#pragma unroll
    for (float& maximum : maxima_) maximum = -Infinity();
  }

  ONNXOPT_DEVICE void Run(const AttentionParams& p) {
    const int column = threadIdx.x % kChunks * kWidth;
    const bool is_part = kSplit > 1 && p.partials != nullptr;
    const int first_tile = is_part ? block_.column_tile * p.part_tiles : 0;
    const int last = is_part ? Least(p.keys, (first_tile + p.part_tiles) * kTileKeys) : p.keys;
    keys_ = block_.KeyRow<T>(p.k.latest, first_tile * kTileKeys + threadIdx.x / kChunks) + column;
    values_ = block_.KeyRow<T>(p.v.latest, first_tile * kTileKeys + threadIdx.x / kChunks) + column;
    if (kSplit > 1 && p.prefetches) Prefetch(p, first_tile * kTileKeys, last);
#ifdef ONNXOPT_DEPENDENT_LAUNCH
    // Keeps that arithmetic ahead of the wait, where it costs no time.
    asm volatile("" : "+l"(keys_), "+l"(values_));
#endif
    AwaitEarlierKernels();
    const int end = block_.FilledKeys(p);
    const int stop = Least(end, last);
    FetchTile(p, first_tile, stop);
    LoadQueries(p);
#pragma unroll 1
    for (int tile = first_tile; tile * kTileKeys < stop; ++tile) {
      if (tile > first_tile) __syncthreads();
      DeliverTile();
      FetchTile(p, tile + 1, stop);
      const int first_key = tile * kTileKeys + part_ * kWaveKeys;
      T bias[kRows][kKeys] = {};
      if (p.bias.data != nullptr) LoadBias(Reread(p), first_key, bias);
      AwaitCopyGroups<1>();
      __syncthreads();
      if (first_key >= end || top_ >= p.queries) continue;
      const Chunk* keys = Buffer(tile) + part_ * kWaveKeys * kPitch;
      Scores scores = {};
      Score(keys, scores);
      Mask(Reread(p), first_key, end, bias, scores);
      Weigh(end, scores);
#pragma unroll
      for (int j = 0; j < kWaveKeys / kFragment; ++j) {
        results_.Add(scores[j], keys + kTileChunks + j * kFragment * kPitch);
      }
    }
#pragma unroll
    for (float& total : totals_) total = Matrix::AcrossGroups(total, Sum());
    if constexpr (kSplit == 1) {
      Store(Reread(p));
    } else {
      MergeAndStore(Reread(p));
    }
  }

 private:
  // Keys, then values. The next tile waits in a second of these, or else in registers.
  static ONNXOPT_DEVICE Chunk* Buffer(int tile) {
    return DynamicShared<Chunk>() + (kAsynchronousCopies ? tile % 2 * 2 * kTileChunks : 0);
  }
  static ONNXOPT_DEVICE Chunk* PlaceOfCopy(int tile, int pass) {
    return Buffer(tile) + (threadIdx.x / kChunks + pass * kRowsPerPass) * kPitch +
           threadIdx.x % kChunks;
  }
  static ONNXOPT_DEVICE float& At(Scores& scores, int h, int i) {
    return scores[i / Matrix::kColumns].at[h][i % Matrix::kColumns];
  }
  ONNXOPT_DEVICE int Query(const AttentionParams& p, int h) const {
    return Least(top_ + Matrix::Row(h), p.queries - 1);
  }

  // Most of a cache was written long ago, and can be on its way while earlier kernels run.
  ONNXOPT_DEVICE void Prefetch(const AttentionParams& p, int first_key, int last) const {
    constexpr int kLine = 128 / sizeof(T);
#pragma unroll 1
    for (int key = first_key + threadIdx.x; key < last; key += kThreads) {
      for (int i = 0; i < p.depth; i += kLine) PrefetchToL2(block_.KeyRow<T>(p.k.latest, key) + i);
      for (int i = 0; i < p.width; i += kLine) PrefetchToL2(block_.KeyRow<T>(p.v.latest, key) + i);
    }
  }

  // Called for each tile in turn.
  ONNXOPT_DEVICE void FetchTile(const AttentionParams& p, int tile, int end) {
    const int column = threadIdx.x % kChunks * kWidth;
    const int rows = end - tile * kTileKeys - threadIdx.x / kChunks;
    if (tile * kTileKeys < end) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        Chunk* to = PlaceOfCopy(tile, pass);
        const bool is_key = pass * kRowsPerPass < rows;
        copies_[pass][0].Start(to, keys_, is_key && column < p.depth);
        copies_[pass][1].Start(to + kTileChunks, values_, is_key && column < p.width);
        keys_ += kRowsPerPass * p.k.latest.row;
        values_ += kRowsPerPass * p.v.latest.row;
      }
    }
    CloseCopyGroup();
  }

  ONNXOPT_DEVICE void DeliverTile() const {
#pragma unroll
    for (int i = 0; i < 2 * kPasses; ++i) {
      copies_[i / 2][i % 2].template Deliver<Matrix::kTf32>(PlaceOfCopy(0, i / 2) +
                                                            i % 2 * kTileChunks);
    }
  }

  ONNXOPT_DEVICE void LoadQueries(const AttentionParams& p) {
#pragma unroll
    for (int load = 0; load < kChunks / 4; ++load) {
      Matrix::Load(queries_[load], [&](int row, int i) {
        const T* query = block_.QueryRow<T>(p.q, Least(top_ + row, p.queries - 1));
        const int column = ChunkOfLoad<kChunks>(load, i) * kWidth;
        // Word by word, each lands in the register where it is used. Moving them there would wait
        // for the load, before the next tile is asked for.
        const U32* words = reinterpret_cast<const U32*>(query + column);
        Chunk chunk = {};
        if (column < p.depth) chunk = {{words[0], words[1], words[2], words[3]}};
        return Rounded<Matrix::kTf32>(chunk);
      });
    }
  }

  ONNXOPT_DEVICE void LoadBias(const AttentionParams& p, int first_key,
                               T (&bias)[kRows][kKeys]) const {
#pragma unroll
    for (int h = 0; h < kRows; ++h) {
      const T* row = block_.QueryRow<T>(p.bias, Query(p, h));
#pragma unroll
      for (int i = 0; i < kKeys; ++i) {
        const int key = Least(first_key + Matrix::Column(i), p.visible_keys - 1);
        bias[h][i] = row[key * int(p.bias.column)];
      }
    }
  }

  ONNXOPT_DEVICE void Score(const Chunk* keys, Scores& scores) const {
#pragma unroll
    for (int load = 0; load < kChunks / 4; ++load) {
#pragma unroll
      for (int j = 0; j < kWaveKeys / kFragment; ++j) {
        Operand k[2];
        Matrix::Load(k, [&](int row, int i) {
          return Rounded<Results::kRoundsLoads>(
              keys[(j * kFragment + row) * kPitch + ChunkOfLoad<kChunks>(load, i)]);
        });
        Matrix::Multiply(scores[j], queries_[load][0], k[0]);
        Matrix::Multiply(scores[j], queries_[load][1], k[1]);
      }
    }
  }

  ONNXOPT_DEVICE void Mask(const AttentionParams& p, int first_key, int end,
                           const T (&bias)[kRows][kKeys], Scores& scores) const {
    // Most tiles hide nothing, not even from the wave's first query.
    if (p.condition.data == nullptr && first_key + kWaveKeys <= block_.VisibleKeys(p, top_)) {
#pragma unroll
      for (int i = 0; i < kRows * kKeys; ++i) {
        float& score = At(scores, i / kKeys, i % kKeys);
        score = score * p.scale + Widen(bias[i / kKeys][i % kKeys]);
      }
      return;
    }
#pragma unroll
    for (int h = 0; h < kRows; ++h) {
      const int visible = block_.VisibleKeys(p, Query(p, h)) - first_key;
      U32 filled = 0;
      if (p.condition.data != nullptr) {
        const bool* row = block_.QueryRow<bool>(p.condition, Query(p, h));
#pragma unroll 4
        for (int i = 0; i < kKeys; ++i) {
          const int key = Least(first_key + Matrix::Column(i), p.visible_keys - 1);
          filled |= U32(row[key * int(p.condition.column)] != p.keeps) << i;
        }
      }
#pragma unroll
      for (int i = 0; i < kKeys; ++i) {
        float& score = At(scores, h, i);
        const float masked =
            filled >> i & 1 ? (p.adds_fill ? score * p.scale : 0) + p.fill : score * p.scale;
        const float hidden =
            (Matrix::Column(i) < end - first_key ? score * p.scale : 0) - Infinity();
        score = Matrix::Column(i) < visible ? masked + Widen(bias[h][i]) : hidden;
      }
    }
  }

  // Turns scores into weights against the new maximum, and rescales what was summed before.
  ONNXOPT_DEVICE void Weigh(int end, Scores& scores) {
    const auto larger = [](float a, float b) { return fmaxf(a, b); };
    // No sum of float16 values comes near to overflowing, and their weights have no range to spare.
    const float shrink = kSame<T, Half> ? 1 : ShrinkOfWeights(end);
#pragma unroll
    for (int h = 0; h < kRows; ++h) {
      float raised = maxima_[h];
#pragma unroll
      for (int i = 0; i < kKeys; i += 2) {
        raised = larger(raised, larger(At(scores, h, i), At(scores, h, i + 1)));
      }
      raised = Matrix::AcrossGroups(raised, larger);
      const float decay = Weight(maxima_[h], raised);
      maxima_[h] = raised;
      totals_[h] *= decay;
#pragma unroll
      for (int i = 0; i < kKeys; ++i) {
        totals_[h] += At(scores, h, i) = Weight(At(scores, h, i), raised) * shrink;
      }
#pragma unroll
      for (int i = 0; i < Results::kCount; ++i) results_.At(h, i) *= decay;
    }
  }

  ONNXOPT_DEVICE void Store(const AttentionParams& p) {
    constexpr int kRun = Results::kRun;
    constexpr int kPiece = kRun < kWidth ? kRun : kWidth;
#pragma unroll
    for (int h = 0; h < kRows; ++h) {
      if (top_ + Matrix::Row(h) >= p.queries) continue;
      T* row = block_.QueryRow<T>(p.out, Query(p, h));
      const Normaliser normalise(p, totals_[h]);
#pragma unroll
      for (int i = 0; i < Results::kCount; i += kPiece) {
        float piece[kPiece];
#pragma unroll
        for (int j = 0; j < kPiece; ++j) piece[j] = normalise(results_.At(h, i + j));
        if (Results::Column(i) < p.width) StoreSums<kPiece>(row + Results::Column(i), piece);
      }
#pragma unroll 1
      for (int i = 0; i < kRun && !(totals_[h] > 0); ++i) {
        block_.MendHidden<T>(p, totals_[h], Query(p, h), Results::Column(i), Results::kCount / kRun,
                             kRun * Matrix::kGroups);
      }
    }
  }

  ONNXOPT_DEVICE void MergeAndStore(const AttentionParams& p) {
    // Each row of each wave: its sums, its maximum and its total.
    constexpr int kRow = kDepth + kPartialExtra;
    float* const shared = DynamicShared<float>();
    __syncthreads();
#pragma unroll
    for (int h = 0; h < kRows; ++h) {
      float* row = shared + (threadIdx.x / kLanes * kFragment + Matrix::Row(h)) * kRow;
#pragma unroll
      for (int i = 0; i < Results::kCount; i += 2) {
        StoreVec(row + Results::Column(i),
                 Vec<float, 2>{{results_.At(h, i), results_.At(h, i + 1)}});
      }
      if (Matrix::Group() == 0) StoreVec(row + kDepth, Vec<float, 2>{{maxima_[h], totals_[h]}});
    }
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < kQueries * kChunks; i += kThreads) {
      const int query = i / kChunks;
      const int column = i % kChunks * kWidth;
      if (block_.top + query >= p.queries || column >= p.width) continue;
      const float* rows =
          shared + (query / kFragment * kSplit * kFragment + query % kFragment) * kRow;
      float maximum = -Infinity();
#pragma unroll
      for (int part = 0; part < kSplit; ++part) {
        maximum = fmaxf(maximum, rows[part * kFragment * kRow + kDepth]);
      }
      float total = 0;
      float sums[kWidth] = {};
#pragma unroll
      for (int part = 0; part < kSplit; ++part) {
        const float* row = rows + part * kFragment * kRow;
        const float weight = Weight(row[kDepth], maximum);
        const Vec<float, kWidth> partial = LoadVec<kWidth>(row + column);
        total += weight * row[kDepth + 1];
#pragma unroll
        for (int j = 0; j < kWidth; ++j) sums[j] = MultiplyAdd(weight, partial.at[j], sums[j]);
      }
      if (p.partials != nullptr) {
        float* row =
            block_.PartialRow(p, block_.top + query, block_.column_tile, int(p.column_tiles.value));
        StoreSums<kWidth>(row + column, sums);
        if (column == 0) StoreVec(row + kDepth, Vec<float, 2>{{maximum, total}});
        continue;
      }
      const Normaliser normalise(p, total);
#pragma unroll
      for (float& sum : sums) sum = normalise(sum);
      StoreSums<kWidth>(block_.QueryRow<T>(p.out, block_.top + query) + column, sums);
      block_.MendHidden<T>(p, total, block_.top + query, column, kWidth);
    }
  }

  const AttentionBlock block_;
  const int part_;
  const int top_;
  const T* keys_;  // The next chunks that this thread copies.
  const T* values_;
  Copy copies_[kPasses][2];
  Operand queries_[kChunks / 4][2];
  Results results_;
  float maxima_[kRows];
  float totals_[kRows] = {};
};

template <typename Matrix, int kDepth, int kSplit, int kWaveKeys>
ONNXOPT_DEVICE void MatrixAttention(const AttentionParams& p) {
  MatrixAttentionBlock<Matrix, kDepth, kSplit, kWaveKeys>(p).Run(p);
}

#endif  // ONNXOPT_DEVICE_CODE

}  // namespace onnxopt::hip
