// Attention by the instructions of matrix.hip. Rows of Q, K, V and the result are contiguous and
// have at most kDepth elements, and there is no past and no soft cap.
//
// Each of a block's waves has a fragment's rows as its queries, and takes kWaveKeys keys of a tile.
// Where there are few queries in all, kSplit waves share theirs and divide the tile, and merge at
// the end.
#include "runtime/hip/products/attention.hip"
#include "runtime/hip/products/attention_tiles.hip"

namespace onnxopt::hip {

constexpr int kAttentionWaves = 4;  // Or kSplit, if that is more.
constexpr int kGroupStages = 3;     // The tiles in shared memory, where four warps work together.

#ifdef ONNXOPT_DEVICE_CODE

// Without kMasks, there is neither a bias nor a condition. With kWhole, rows are aligned chunks.
template <typename Tiles, int kSplit, bool kMasks, bool kWhole>
class MatrixAttentionBlock {
  using Matrix = typename Tiles::Matrix;
  using T = typename Matrix::Element;
  static constexpr int kDepth = Tiles::kDepth;
  static constexpr int kWaveKeys = Tiles::kWaveKeys;
  static constexpr int kWaves = kSplit > kAttentionWaves ? kSplit : kAttentionWaves;
  static constexpr int kThreads = kWaves * kLanes;
  static constexpr int kQueries = kFragment * kWaves / kSplit;
  static constexpr int kTileKeys = kSplit * kWaveKeys;
  static constexpr int kWidth = sizeof(Chunk) / sizeof(T);
  static constexpr int kChunks = kDepth / kWidth;
  static constexpr int kTileChunks = Tiles::kTileChunks;
  static constexpr int kRowsPerPass = kThreads / kChunks;
  static constexpr int kPasses = kTileKeys / kRowsPerPass;
  static_assert(kTileKeys % kRowsPerPass == 0);
  // A lane has kRows queries, and kKeys of the wave's keys for each.
  static constexpr int kRows = Matrix::kRows;
  static constexpr int kKeys = kWaveKeys / Matrix::kGroups;
  // Keys change places in a tile, so that a lane's stand in runs whose biases are one load.
  static constexpr int kKeyRun = kKeys < kWidth ? kKeys : kWidth;
  using Biases = Loaded<T, kKeyRun>[kRows][kKeys / kKeyRun];
  static constexpr int kResults = kDepth / Matrix::kGroups;  // Of each of a lane's queries.

 public:
  explicit ONNXOPT_DEVICE MatrixAttentionBlock(const AttentionParams& p)
      : block_(p, kQueries),
        part_(threadIdx.x / kLanes % kSplit),
        top_(block_.top + threadIdx.x / kLanes / kSplit * kFragment),
        place_(Tiles::Place(RowOf(threadIdx.x / kChunks), threadIdx.x % kChunks)) {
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
    asm volatile("" : "+l"(keys_), "+l"(values_), "+r"(place_));
#endif
    AwaitEarlierKernels();
    const int end = block_.FilledKeys(p);
    const int stop = Least(end, last);
    FetchTile(p, first_tile, stop);
    if constexpr (Tiles::kTogether) FetchTile(p, first_tile + 1, stop);
    tiles_.template LoadQueries<kWhole>(
        [&](int row) { return block_.QueryRow<T>(p.q, Least(top_ + row, p.queries - 1)); },
        p.depth);
    // Without a mask, scores are scaled only as they are raised to weights.
    const bool is_plain =
        !HasBias(p) && !HasSecondBias(p) && !HasCondition(p) && p.scale > 0 && p.scale <= 1;
    Biases bias;
    if (HasBias(p) && kAsynchronousCopies && first_tile * kTileKeys < stop)
      LoadBias(p, false, first_tile * kTileKeys + part_ * kWaveKeys, bias);
#pragma unroll 1
    for (int tile = first_tile; tile * kTileKeys < stop; ++tile) {
      const int first_key = tile * kTileKeys + part_ * kWaveKeys;
      if constexpr (Tiles::kTogether) {
        AwaitCopyGroups<1>();
        Tiles::Publish();
        __syncthreads();
        FetchTile(p, tile + 2, stop);
      } else {
        if (tile > first_tile) __syncthreads();
        DeliverTile();
        FetchTile(p, tile + 1, stop);
        if (HasBias(p) && !kAsynchronousCopies) LoadBias(Reread(p), false, first_key, bias);
        AwaitCopyGroups<1>();
        __syncthreads();
        if (first_key >= end || top_ >= p.queries) continue;
      }
      const Chunk* keys = Buffer(tile) + Tiles::Place(part_ * kWaveKeys, 0);
      tiles_.Score(keys);
      Mask(Reread(p), is_plain, first_key, end, bias);
      for (auto& row : bias) {  // Frees their registers.
        for (auto& run : row) run = {};
      }
      if (HasBias(p) && kAsynchronousCopies && (tile + 1) * kTileKeys < stop)
        LoadBias(p, false, first_key + kTileKeys, bias);
      Weigh(end, is_plain ? p.scale * kLog2E : kLog2E);
      tiles_.Add(keys + kTileChunks);
    }
#pragma unroll
    for (float& maximum : maxima_) maximum *= is_plain ? p.scale : 1;
#pragma unroll
    for (float& total : totals_) total = Matrix::AcrossGroups(total, Sum());
    if constexpr (kSplit == 1) {
      Store(Reread(p));
    } else {
      MergeAndStore(Reread(p));
    }
  }

 private:
  // Keys, then values. Later tiles wait in more of these, or else in registers.
  static ONNXOPT_DEVICE Chunk* Buffer(U32 tile) {
    constexpr U32 kStages = Tiles::kTogether ? kGroupStages : kAsynchronousCopies ? 2 : 1;
    return Tiles::Shared() + tile % kStages * 2 * kTileChunks;
  }
  // It shuffles the key's bits.
  static ONNXOPT_DEVICE int RowOf(U32 key) {
    const U32 own = key % kWaveKeys;
    return key - own +
           Matrix::Column(own / (kKeyRun * Matrix::kGroups) * kKeyRun + own % kKeyRun,
                          own / kKeyRun % Matrix::kGroups);
  }
  ONNXOPT_DEVICE Chunk* PlaceOfCopy(int tile, int pass) const {
    return Buffer(tile) + Tiles::Below(place_, RowOf(pass * kRowsPerPass));
  }
  static ONNXOPT_DEVICE bool HasBias(const AttentionParams& p) {
    return kMasks && p.bias.data != nullptr;
  }
  static ONNXOPT_DEVICE bool HasSecondBias(const AttentionParams& p) {
    return kMasks && p.second_bias.data != nullptr;
  }
  static ONNXOPT_DEVICE bool HasCondition(const AttentionParams& p) {
    return kMasks && p.condition.data != nullptr;
  }
  static ONNXOPT_DEVICE int Key(int i) { return Matrix::template Column<kKeyRun>(i); }
  static ONNXOPT_DEVICE int ResultColumn(int i) {
    return Matrix::template Column<Tiles::kResultRun>(i);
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
        const auto start = [&](int which, const T* from, int columns) {
          Copy& copy = copies_[pass][which];
          if constexpr (kWhole) {
            copy.Start(to + which * kTileChunks, from, is_key && column < columns);
          } else {
            copy.StartWith(to + which * kTileChunks,
                           GatherChunk(from, is_key ? columns - column : 0));
          }
        };
        start(0, keys_, p.depth);
        start(1, values_, p.width);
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

  ONNXOPT_DEVICE void LoadBias(const AttentionParams& p, bool is_second, int first_key,
                               Biases& bias) const {
    constexpr int kRuns = kKeys / kKeyRun;
    const T* rows[kRows];
#pragma unroll
    for (int h = 0; h < kRows; ++h) {
      rows[h] = is_second ? block_.SecondBiasRow<T>(p, Query(p, h))
                          : block_.QueryRow<T>(p.bias, Query(p, h));
    }
    if (p.even_biases) {
#pragma unroll
      for (int i = 0; i < kRows * kRuns; ++i) {
        const int first = first_key + Key(i % kRuns * kKeyRun);
        bias[i / kRuns][i % kRuns].Load(rows[i / kRuns] + (first < p.visible_keys ? first : 0));
      }
      return;
    }
    const int step = int(is_second ? p.second_bias.column : p.bias.column);
    Vec<T, kKeyRun> each[kRows * kRuns];
#pragma unroll
    for (int i = 0; i < kRows * kKeys; ++i) {
      each[i / kKeyRun].at[i % kKeyRun] =
          rows[i / kKeys][Least(first_key + Key(i % kKeys), p.visible_keys - 1) * step];
    }
#pragma unroll
    for (int i = 0; i < kRows * kRuns; ++i)
      bias[i / kRuns][i % kRuns].held = BitCast<decltype(bias[0][0].held)>(each[i]);
  }

  // Sets each score to change(score, h, i).
  template <typename Change>
  ONNXOPT_DEVICE void ChangeScores(const Change& change) {
#pragma unroll
    for (int i = 0; i < kRows * kKeys; ++i) {
      float& score = tiles_.ScoreAt(i / kKeys, i % kKeys);
      score = change(score, i / kKeys, i % kKeys);
    }
  }

  ONNXOPT_DEVICE void Mask(const AttentionParams& p, bool is_plain, int first_key, int end,
                           const Biases& bias) {
    const auto bias_at = [&](int h, int i) { return bias[h][i / kKeyRun][i % kKeyRun]; };
    // Most tiles hide nothing, not even from the wave's first query.
    if (!HasCondition(p) && first_key + kWaveKeys <= block_.VisibleKeys(p, top_)) {
      if (is_plain) return;
      ChangeScores(
          [&](float score, int h, int i) { return MultiplyAdd(score, p.scale, bias_at(h, i)); });
    } else {
      int visible[kRows];
      U32 filled[kRows] = {};
#pragma unroll
      for (int h = 0; h < kRows; ++h) {
        visible[h] = block_.VisibleKeys(p, Query(p, h)) - first_key;
        if (!HasCondition(p)) continue;
        const bool* row = block_.QueryRow<bool>(p.condition, Query(p, h));
#pragma unroll 4
        for (int i = 0; i < kKeys; ++i) {
          const int key = Least(first_key + Key(i), p.visible_keys - 1);
          filled[h] |= U32(row[key * int(p.condition.column)] != p.keeps) << i;
        }
      }
      const float scale = is_plain ? 1 : p.scale;
      ChangeScores([&](float score, int h, int i) {
        score *= scale;
        const float masked = filled[h] >> i & 1 ? (p.adds_fill ? score : 0) + p.fill : score;
        const float hidden = (Key(i) < end - first_key ? score : 0) - Infinity();
        return Key(i) < visible[h] ? masked + bias_at(h, i) : hidden;
      });
    }
    if (!HasSecondBias(p)) return;
    Biases second;
    LoadBias(p, true, first_key, second);
    ChangeScores([&](float score, int h, int i) {
      return Key(i) < end - first_key ? score + second[h][i / kKeyRun][i % kKeyRun] : score;
    });
  }

  // Turns scores into weights against the new maximum, and rescales what was summed before.
  ONNXOPT_DEVICE void Weigh(int end, float unit) {
    const auto larger = [](float a, float b) { return QuickMaximum(a, b); };
    // No sum of float16 values comes near to overflowing, and their weights have no range to spare.
    const float shrink = kSame<T, Half> ? 1 : ShrinkOfWeights(end);
#pragma unroll
    for (int h = 0; h < kRows; ++h) {
      float peak = larger(tiles_.ScoreAt(h, 0), tiles_.ScoreAt(h, 1));
#pragma unroll
      for (int i = 2; i < kKeys; i += 2) {
        peak = larger(peak, larger(tiles_.ScoreAt(h, i), tiles_.ScoreAt(h, i + 1)));
      }
      peak = Matrix::AcrossGroups(peak, larger);
      // Where a mask hides all of these keys, only the product is left, which hands on a NaN.
      if (kMasks && Weight(peak, maxima_[h], unit) == 0 && maxima_[h] != -Infinity()) {
#pragma unroll
        for (int i = 0; i < kKeys; ++i) tiles_.ScoreAt(h, i) = 0;
        continue;
      }
      const float raised = fmaxf(maxima_[h], peak);
      const float decay = Weight(maxima_[h], raised, unit);
      maxima_[h] = raised;
      totals_[h] *= decay;
#pragma unroll
      for (int i = 0; i < kKeys; ++i) {
        float& score = tiles_.ScoreAt(h, i);
        totals_[h] += score = Weight(score, raised, unit) * shrink;
      }
#pragma unroll
      for (int i = 0; i < kResults; ++i) tiles_.ResultAt(h, i) *= decay;
    }
  }

  template <int kCount>
  static ONNXOPT_DEVICE void StorePiece(T* to, const float (&piece)[kCount], int room) {
    if (kWhole && room > 0) StoreSums<kCount>(to, piece);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (!kWhole && i < room) to[i] = Narrow<T>(piece[i]);
    }
  }

  ONNXOPT_DEVICE void Store(const AttentionParams& p) {
    constexpr int kRun = Tiles::kResultRun;
    constexpr int kPiece = kRun < kWidth ? kRun : kWidth;
#pragma unroll
    for (int h = 0; h < kRows; ++h) {
      if (top_ + Matrix::Row(h) >= p.queries) continue;
      T* row = block_.QueryRow<T>(p.out, Query(p, h));
      const Normaliser normalise(p, totals_[h]);
#pragma unroll
      for (int i = 0; i < kResults; i += kPiece) {
        float piece[kPiece];
#pragma unroll
        for (int j = 0; j < kPiece; ++j) piece[j] = normalise(tiles_.ResultAt(h, i + j));
        StorePiece(row + ResultColumn(i), piece, p.width - ResultColumn(i));
      }
#pragma unroll 1
      for (int i = 0; i < kRun && !(totals_[h] > 0); ++i) {
        block_.MendHidden<T>(p, totals_[h], Query(p, h), ResultColumn(i), kResults / kRun,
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
      for (int i = 0; i < kResults; i += 2) {
        StoreVec(row + ResultColumn(i),
                 Vec<float, 2>{{tiles_.ResultAt(h, i), tiles_.ResultAt(h, i + 1)}});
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
      StorePiece(block_.QueryRow<T>(p.out, block_.top + query) + column, sums, p.width - column);
      block_.MendHidden<T>(p, total, block_.top + query, column, kWidth);
    }
  }

  const AttentionBlock block_;
  const int part_;
  const int top_;
  int place_;      // Of this thread's first copy.
  const T* keys_;  // The next chunks that this thread copies.
  const T* values_;
  Copy copies_[kPasses][2];
  Tiles tiles_;
  float maxima_[kRows];
  float totals_[kRows] = {};
};

template <typename Tiles, int kSplit, bool kMasks, bool kWhole>
ONNXOPT_DEVICE void MatrixAttention(const AttentionParams& p) {
  MatrixAttentionBlock<Tiles, kSplit, kMasks, kWhole>(p).Run(p);
}

#endif  // ONNXOPT_DEVICE_CODE

}  // namespace onnxopt::hip
