// Attention without a matrix of scores in memory: keys are taken a tile at a time, and each query
// keeps a running maximum, sum and result (Dao et al., "FlashAttention", 2022).
#ifndef ONNXOPT_RUNTIME_HIP_PRODUCTS_ATTENTION_HIP_
#define ONNXOPT_RUNTIME_HIP_PRODUCTS_ATTENTION_HIP_

#include "runtime/hip/products/epilogue.hip"

namespace onnxopt::hip {

// A matrix for each batch and head. Steps are in elements, and zero where it is broadcast.
struct Heads {
  void* data = nullptr;
  Index batch = 0;
  Index head = 0;
  Index row = 0;
  Index column = 0;
};

// Keys or values: the first `past` rows are in `earlier`.
struct History {
  Heads earlier;
  Heads latest;
};

struct AttentionParams {
  int queries = 0;
  int keys = 0;
  int past = 0;
  int depth = 0;  // Of a query and a key.
  int width = 0;  // Of a value.
  // A block's number counts these three, and then the batch.
  Divisor column_tiles = {1, 0, 0};
  Divisor query_tiles = {};
  Divisor heads = {};
  Index first_block = 0;
  SmallDivisor group;  // The query heads that share a key head.
  float scale = 1;
  float softcap = 0;

  // Keys are hidden from `visible_keys` on and past query + lookahead. That adds -inf to their
  // scores, so a NaN among them still shows. From lengths[batch] on they are padding, and are never
  // read.
  int visible_keys = 0;
  int lookahead = 0;
  const Index* lengths = nullptr;
  // In place of `lookahead`, the queries are the last of those keys.
  bool causal_to_lengths = false;
  float fill = 0;          // The score where `condition` differs from `keeps`.
  bool adds_fill = false;  // To the score, rather than replacing it.
  bool keeps = true;
  // A row whose scores are all -inf gives NaN, or zeros with this.
  bool zeroes_nan = false;
  // A query that sees no key at all, by position or by `condition`, gives the mean of all values.
  bool averages_hidden = false;

  Heads q;
  History k;
  History v;
  Heads out;
  Heads bias;
  Heads second_bias;  // Added after `bias`. Its batch repeats after `period`.
  SmallDivisor period;
  Heads condition;

  // A long cache may be split over blocks, which `column_tiles` then counts. For each query, each
  // leaves its sums, their maximum and their total in a row of `partials`, for MergeParts.
  int part_tiles = 0;
  int partial_pitch = 0;
  float* partials = nullptr;
  bool even_biases = false;  // Their rows are aligned, and may be read in whole chunks.
  bool prefetches = false;   // A block's keys and values are few enough to wait in the cache.
};

constexpr int kPartialExtra = 8;  // The floats of a row of partials after its sums.

struct MergeParams : AttentionParams {
  int parts = 0;
};

// For ONNX's further outputs.
struct ScoresParams : AttentionParams {
  Heads scores;
  int mode = 0;  // After the product, the soft cap, the mask or the softmax.
};
struct JoinParams {
  History from;
  void* to = nullptr;
  Index count = 0;
  Divisor columns = {};
  Divisor rows = {};
  Divisor heads = {};
  int past = 0;
};

constexpr int kScalarQueries = 16;
constexpr int kScalarWidth = 64;

#ifdef ONNXOPT_DEVICE_CODE

// The head and the queries of one block.
struct AttentionBlock {
  ONNXOPT_DEVICE AttentionBlock(const AttentionParams& p, int tile_queries) {
    Index rest = p.first_block + blockIdx.x;
    column_tile = int(Peel(rest, p.column_tiles));
    top = int(Peel(rest, p.query_tiles)) * tile_queries;
    key_head = head = int(Peel(rest, p.heads));
    batch = int(rest);
    Peel(key_head, p.group);
  }

  template <typename T>
  ONNXOPT_DEVICE T* QueryRow(const Heads& heads, int row) const {
    return static_cast<T*>(heads.data) + batch * heads.batch + head * heads.head + row * heads.row;
  }
  template <typename T>
  ONNXOPT_DEVICE const T* SecondBiasRow(const AttentionParams& p, int row) const {
    int rest = batch;
    return QueryRow<T>(p.second_bias, row) + (Peel(rest, p.period) - batch) * p.second_bias.batch;
  }
  template <typename T>
  ONNXOPT_DEVICE const T* KeyRow(const Heads& heads, int row) const {
    return static_cast<T*>(heads.data) + batch * heads.batch + key_head * heads.head +
           row * heads.row;
  }
  template <typename T>
  ONNXOPT_DEVICE float KeyAt(const History& history, int past, int row, int column) const {
    const Heads& heads = row < past ? history.earlier : history.latest;
    return Widen(KeyRow<T>(heads, row < past ? row : row - past)[column * heads.column]);
  }

  ONNXOPT_DEVICE int FilledKeys(const AttentionParams& p) const {
    if (p.lengths == nullptr) return p.keys;
    return p.lengths[batch] < 0 ? 0 : int(Least<Index>(p.keys, p.lengths[batch]));
  }
  ONNXOPT_DEVICE int VisibleKeys(const AttentionParams& p, int query) const {
    const int filled = FilledKeys(p);
    const int lookahead = p.causal_to_lengths ? filled - Least(filled, p.queries) : p.lookahead;
    return int(Least<Index>(Least(p.visible_keys, filled), Index(query) + lookahead + 1));
  }
  ONNXOPT_DEVICE float* PartialRow(const AttentionParams& p, int query, int part, int parts) const {
    return p.partials +
           (((Index(batch) * p.heads.value + head) * p.queries + query) * parts + part) *
               p.partial_pitch;
  }

  template <typename T>
  ONNXOPT_DEVICE float Masked(const AttentionParams& p, int query, int key, float score) const {
    if (key >= VisibleKeys(p, query)) return (key < FilledKeys(p) ? score : 0) - Infinity();
    if (p.condition.data != nullptr &&
        QueryRow<bool>(p.condition, query)[key * p.condition.column] != p.keeps) {
      score = (p.adds_fill ? score : 0) + p.fill;
    }
    if (p.bias.data != nullptr) score += Widen(QueryRow<T>(p.bias, query)[key * p.bias.column]);
    if (p.second_bias.data != nullptr)
      score += Widen(SecondBiasRow<T>(p, query)[key * p.second_bias.column]);
    return score;
  }

  ONNXOPT_DEVICE bool SeesNoKey(const AttentionParams& p, int query) const {
#pragma unroll 1
    for (int key = 0; key < VisibleKeys(p, query); ++key) {
      if (p.condition.data == nullptr ||
          QueryRow<bool>(p.condition, query)[key * p.condition.column] == p.keeps) {
        return false;
      }
    }
    return true;
  }

  // Overwrites `count` columns of a query's result, `stride` apart, if its keys were all hidden
  // or its weights of NaN count as zeros. A weight of zero still hands on the NaN of a value.
  template <typename T>
  ONNXOPT_DEVICE void MendHidden(const AttentionParams& p, float total, int query, int first,
                                 int count, int stride = 1) const {
    if (p.keys == 0 || query >= p.queries) return;
    const bool vanishes = p.zeroes_nan && total != total;
    if (!vanishes && !(p.averages_hidden && total == 0 && SeesNoKey(p, query))) return;
    const float weight = vanishes ? 0 : 1;
#pragma unroll 1
    for (int column = first; column < Least(p.width, first + count * stride); column += stride) {
      float sum = 0;
#pragma unroll 1
      for (int key = 0; key < p.keys; ++key) sum += weight * KeyAt<T>(p.v, p.past, key, column);
      QueryRow<T>(p.out, query)[column * p.out.column] = Narrow<T>(sum / p.keys);
    }
  }

  int batch;
  int column_tile;
  int top;
  int head;
  int key_head;
};

ONNXOPT_DEVICE float Capped(const AttentionParams& p, float score) {
  return p.softcap > 0 ? p.softcap * tanhf(score / p.softcap) : score;
}

// exp(score - maximum). The difference comes first, since masks hold the lowest finite number.
ONNXOPT_DEVICE float Weight(float score, float maximum, float unit = kLog2E) {
  return QuickExp2((score - (maximum == -Infinity() ? 0.0f : maximum)) * unit);
}

// A power of two that makes the weights of `keys` keys add up to at most one. Then the sums
// overflow only where the result does.
ONNXOPT_DEVICE float ShrinkOfWeights(int keys) {
  return BitCast<float>(U32(127 - 32 + __clz(keys)) << 23);
}

// Divides by the total of a row's weights.
struct Normaliser {
  // With no weight at all the sums are zeros, or the NaN of a value.
  ONNXOPT_DEVICE Normaliser(const AttentionParams& p, float total)
      : inverse((p.zeroes_nan | (p.keys == 0)) & (total == 0) ? 1.0f : QuickInverse(total)) {}
  ONNXOPT_DEVICE float operator()(float sum) const { return sum * inverse; }

  float inverse;
};

// Any sizes and steps, on any GPU. Sixteen threads share a query, and a block takes one tile of
// columns.
template <typename T>
ONNXOPT_DEVICE void ScalarAttention(const AttentionParams& p) {
  constexpr int kTile = kScalarWidth;
  constexpr int kTeam = 16;
  constexpr int kEach = kTile / kTeam;
  constexpr int kThreads = kScalarQueries * kTeam;
  using Four = Vec<float, 4>;
  __shared__ Four left[kScalarQueries][kTile / 4 + 1];  // Queries, then weights.
  __shared__ Four right[kTile][kTile / 4 + 1];          // Keys, then values.

  const AttentionBlock block(p, kScalarQueries);
  const int row = threadIdx.x / kTeam;
  const int member = threadIdx.x % kTeam;
  const int query = Least(block.top + row, p.queries - 1);
  const int end = block.FilledKeys(p);
  const auto load_right = [&](const History& from, int first_key, int first, int columns) {
    const int column = threadIdx.x % kTile;
#pragma unroll 8
    for (int key = threadIdx.x / kTile; key < kTile; key += kThreads / kTile) {
      right[key][column / 4].at[column % 4] =
          first_key + key < end && first + column < columns
              ? block.KeyAt<T>(from, p.past, first_key + key, first + column)
              : 0.0f;
    }
  };

  const float shrink = ShrinkOfWeights(end);
  float maximum = -Infinity();
  float total = 0;
  Four sums = {};
  for (int first_key = 0; first_key < end; first_key += kTile) {
    float scores[kEach] = {};
    for (int first = 0; first < p.depth; first += kTile) {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        const int column = first + member * kEach + i;
        left[row][member].at[i] =
            column < p.depth ? Widen(block.QueryRow<T>(p.q, query)[column * p.q.column]) : 0.0f;
      }
      load_right(Reread(p).k, first_key, first, p.depth);
      __syncthreads();
      for (int d = 0; d < (Least(kTile, p.depth - first) + 3) / 4; ++d) {
        const Four q = left[row][d];
#pragma unroll
        for (int j = 0; j < kEach; ++j) {
          const Four k = right[member + j * kTeam][d];
#pragma unroll
          for (int i = 0; i < 4; ++i) scores[j] = MultiplyAdd(q.at[i], k.at[i], scores[j]);
        }
      }
    }

    const AttentionParams& masks = Reread(p);
    float raised = maximum;
#pragma unroll
    for (int j = 0; j < kEach; ++j) {
      scores[j] = block.Masked<T>(masks, query, first_key + member + j * kTeam,
                                  Capped(masks, scores[j] * masks.scale));
      raised = fmaxf(raised, scores[j]);
    }
    raised = TeamReduce(raised, kTeam, Maximum());
    const float decay = Weight(maximum, raised);
    maximum = raised;
    total *= decay;
    __syncthreads();
#pragma unroll
    for (int j = 0; j < kEach; ++j) {
      const int key = member + j * kTeam;
      total += left[row][key / 4].at[key % 4] = Weight(scores[j], maximum) * shrink;
      sums.at[j] *= decay;
    }
    load_right(Reread(p).v, first_key, block.column_tile * kTile, p.width);
    __syncthreads();
    for (int key = 0; key < Least(kTile, end - first_key); key += 4) {
      const Four weights = left[row][key / 4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const Four v = right[key + j][member];
#pragma unroll
        for (int i = 0; i < 4; ++i) sums.at[i] = MultiplyAdd(weights.at[j], v.at[i], sums.at[i]);
      }
    }
  }

  total = TeamReduce(total, kTeam, Sum());
  const AttentionParams& last = Reread(p);
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int column = block.column_tile * kTile + member * kEach + i;
    if (block.top + row < p.queries && column < p.width) {
      block.QueryRow<T>(last.out, query)[column * last.out.column] =
          Narrow<T>(Normaliser(last, total)(sums.at[i]));
    }
  }
  block.MendHidden<T>(last, total, block.top + row, block.column_tile * kTile + member * kEach,
                      kEach);
}

// One query a block, and one column a thread.
template <typename T>
ONNXOPT_DEVICE void MergeParts(const MergeParams& p) {
  const AttentionBlock block(p, 1);
  const float* rows = block.PartialRow(p, block.top, 0, p.parts);
  const int column = threadIdx.x;
  if (column >= p.width) return;
  float maximum = -Infinity();
  float total = 0;
  float sum = 0;
#pragma unroll 8
  for (int part = 0; part < p.parts; ++part) {
    const float* row = rows + part * p.partial_pitch;
    const Vec<float, 2> own = LoadVec<2>(row + p.partial_pitch - kPartialExtra);
    const float raised = fmaxf(maximum, own.at[0]);
    const float decay = Weight(maximum, raised);
    const float weight = Weight(own.at[0], raised);
    maximum = raised;
    total = MultiplyAdd(weight, own.at[1], total * decay);
    sum = MultiplyAdd(weight, row[column], sum * decay);
  }
  block.QueryRow<T>(p.out, block.top)[column] = Narrow<T>(Normaliser(p, total)(sum));
  block.MendHidden<T>(p, total, block.top, column, 1);
}

// One query a block of one wave.
template <typename T>
ONNXOPT_DEVICE void AttentionScores(const ScoresParams& p) {
  const AttentionBlock block(p, 1);
  const auto score_of = [&](int key) {
    float score = 0;
    for (int d = 0; d < p.depth; ++d) {
      score += Widen(block.QueryRow<T>(p.q, block.top)[d * p.q.column]) *
               block.KeyAt<T>(p.k, p.past, key, d);
    }
    score *= p.scale;
    if (p.mode >= 1) score = Capped(p, score);
    return p.mode >= 2 ? block.Masked<T>(p, block.top, key, score) : score;
  };
  float maximum = -Infinity();
  float total = 0;
  if (p.mode == 3) {
    for (int key = threadIdx.x; key < p.keys; key += kLanes)
      maximum = fmaxf(maximum, score_of(key));
    maximum = TeamReduce(maximum, kLanes, Maximum());
    for (int key = threadIdx.x; key < p.keys; key += kLanes)
      total += Weight(score_of(key), maximum);
    total = TeamReduce(total, kLanes, Sum());
  }
  const bool is_even = total == 0 && block.SeesNoKey(p, block.top);
  for (int key = threadIdx.x; key < p.keys; key += kLanes) {
    const float score = score_of(key);
    const float weight = is_even ? 1.0f / p.keys : Weight(score, maximum) / total;
    block.QueryRow<T>(p.scores, block.top)[key] = Narrow<T>(p.mode == 3 ? weight : score);
  }
}

// A history as one row-major tensor.
template <typename T>
ONNXOPT_DEVICE void JoinHistory(const JoinParams& p) {
  ONNXOPT_FOR_EACH(i, p.count) {
    Index batch = i;
    const Index column = Peel(batch, p.columns);
    const Index row = Peel(batch, p.rows);
    const Index head = Peel(batch, p.heads);
    const Heads& from = row < p.past ? p.from.earlier : p.from.latest;
    static_cast<T*>(p.to)[i] =
        static_cast<const T*>(from.data)[batch * from.batch + head * from.head +
                                         (row < p.past ? row : row - p.past) * from.row + column];
  }
}

#endif  // ONNXOPT_DEVICE_CODE

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_PRODUCTS_ATTENTION_HIP_
