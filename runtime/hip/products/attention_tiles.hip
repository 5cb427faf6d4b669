// Attention's two products over one tile of keys and values in shared memory: by each wave for
// itself, or on Hopper by four warps together, which then read the tile once and not four times.
#ifndef ONNXOPT_RUNTIME_HIP_PRODUCTS_ATTENTION_TILES_HIP_
#define ONNXOPT_RUNTIME_HIP_PRODUCTS_ATTENTION_TILES_HIP_

#include "runtime/hip/products/warp_groups.hip"
#include "runtime/hip/products/weighing.hip"

#ifdef ONNXOPT_DEVICE_CODE

namespace onnxopt::hip {

template <typename Instruction, int kHeadSize, int kTileKeys, int kKeysOfWave>
class WaveTiles {
  static constexpr int kWidth = sizeof(Chunk) / sizeof(typename Instruction::Element);
  static constexpr int kChunks = kHeadSize / kWidth;
  static constexpr int kPitch = kChunks + 1;  // The spare chunk spreads rows over the banks.

 public:
  using Matrix = Instruction;
  using Results = WeightedSums<Matrix, kHeadSize, kPitch>;
  static constexpr int kDepth = kHeadSize;
  static constexpr int kWaveKeys = kKeysOfWave;
  static constexpr int kTileChunks = kTileKeys * kPitch;
  static constexpr bool kTogether = false;
  static constexpr int kResultRun = Results::kRun;

  static ONNXOPT_DEVICE Chunk* Shared() { return DynamicShared<Chunk>(); }
  static ONNXOPT_DEVICE int Place(int row, int chunk) { return row * kPitch + chunk; }
  // The place that is so many rows further, where the two numbers of rows have no bit in common.
  static ONNXOPT_DEVICE int Below(int place, int rows) { return place + Place(rows, 0); }

  // A lane has these scores of each of its rows, and these results.
  ONNXOPT_DEVICE float& ScoreAt(int h, int i) {
    return scores_[i / Matrix::kColumns].at[h][i % Matrix::kColumns];
  }
  ONNXOPT_DEVICE float& ResultAt(int h, int i) { return results_.At(h, i); }

  template <bool kWhole, typename RowOf>
  ONNXOPT_DEVICE void LoadQueries(const RowOf& row_of, int depth) {
#pragma unroll
    for (int load = 0; load < kChunks / 4; ++load) {
      Matrix::Load(queries_[load], [&](int row, int i) {
        const int column = ChunkOfLoad<kChunks>(load, i) * kWidth;
        if constexpr (!kWhole)
          return Rounded<Matrix::kTf32>(GatherChunk(row_of(row) + column, depth - column));
        // Word by word, each lands in the register where it is used. Moving them there would wait
        // for the load, before the next tile is asked for.
        const U32* words = reinterpret_cast<const U32*>(row_of(row) + column);
        Chunk chunk = {};
        if (column < depth) chunk = {{words[0], words[1], words[2], words[3]}};
        return Rounded<Matrix::kTf32>(chunk);
      });
    }
  }

  ONNXOPT_DEVICE void Score(const Chunk* keys) {
#pragma unroll
    for (auto& scores : scores_) scores = {};
#pragma unroll
    for (int load = 0; load < kChunks / 4; ++load) {
#pragma unroll
      for (int j = 0; j < kWaveKeys / kFragment; ++j) {
        typename Matrix::Operand k[2];
        Matrix::Load(k, [&](int row, int i) {
          return Rounded<Results::kRoundsLoads>(
              keys[Place(j * kFragment + row, ChunkOfLoad<kChunks>(load, i))]);
        });
        Matrix::Multiply(scores_[j], queries_[load][0], k[0]);
        Matrix::Multiply(scores_[j], queries_[load][1], k[1]);
      }
    }
  }

  // The scores have become weights.
  ONNXOPT_DEVICE void Add(const Chunk* values) {
#pragma unroll
    for (int j = 0; j < kWaveKeys / kFragment; ++j)
      results_.Add(scores_[j], values + Place(j * kFragment, 0));
  }

 private:
  typename Matrix::Operand queries_[kChunks / 4][2];
  typename Matrix::Sums scores_[kWaveKeys / kFragment];
  Results results_;
};

#ifdef ONNXOPT_COPY_ENGINE

// A tile is panels of 64 keys by 64 columns, swizzled as the tensor cores want them.
template <typename T, int kHeadSize>
class GroupTiles {
  static constexpr int kPanels = kHeadSize / 64;
  static constexpr int kPanelChunks = 64 * 8;

 public:
  using Matrix = Mma<T>;
  static constexpr int kDepth = kHeadSize;
  static constexpr int kWaveKeys = 64;
  static constexpr int kTileChunks = kPanels * kPanelChunks;
  static constexpr bool kTogether = true;
  static constexpr int kResultRun = 2;

  static ONNXOPT_DEVICE Chunk* Shared() { return reinterpret_cast<Chunk*>(SwizzledShared()); }
  static ONNXOPT_DEVICE int Place(int row, int chunk) {
    return chunk / 8 * kPanelChunks + row * 8 + ((chunk ^ row) & 7);
  }
  static ONNXOPT_DEVICE int Below(int place, int rows) { return place ^ Place(rows, 0); }
  static ONNXOPT_DEVICE void Publish() { PublishShared(); }

  ONNXOPT_DEVICE float& ScoreAt(int h, int i) { return scores_[i / 2 * 4 + 2 * h + i % 2]; }
  ONNXOPT_DEVICE float& ResultAt(int h, int i) { return results_[i / 2 * 4 + 2 * h + i % 2]; }

  template <bool kWhole, typename RowOf>
  ONNXOPT_DEVICE void LoadQueries(const RowOf& row_of, int depth) {
    static_assert(kWhole);
#pragma unroll
    for (int i = 0; i < kDepth / 4; ++i) {
      const int column = i / 2 * 8;
      const U32* words = reinterpret_cast<const U32*>(row_of(Matrix::Row(i % 2)) + column);
      queries_[i / 4][i % 4] = column < depth ? words[Matrix::Group()] : 0;
    }
  }

  ONNXOPT_DEVICE void Score(const Chunk* keys) {
#pragma unroll
    for (float& score : scores_) score = 0;
    Pin(scores_);
    BeginGroupProducts();
#pragma unroll
    for (int i = 0; i < kDepth / 16; ++i) {
      GroupMultiplyHeld<T, false>(
          scores_, queries_[i],
          MatrixDescriptor(SharedAddress(keys), i / 4 * kPanelChunks + i % 4 * 2));
    }
    EndGroupProducts();
    AwaitGroupProducts<0>();
    Pin(scores_);
  }

  ONNXOPT_DEVICE void Add(const Chunk* values) {
    U32 weights[4][4];
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      weights[i / 4][i % 4] = PackPair<T>(scores_[2 * i], scores_[2 * i + 1]);
      asm volatile("" : "+r"(weights[i / 4][i % 4])::"memory");
    }
    Pin(results_);
    BeginGroupProducts();
#pragma unroll
    for (int i = 0; i < 4 * kPanels; ++i) {
      GroupMultiplyHeld<T, true>(
          results_ + i % kPanels * 32, weights[i / kPanels],
          MatrixDescriptor(SharedAddress(values),
                           i % kPanels * kPanelChunks + i / kPanels * 16 * 8));
    }
    EndGroupProducts();
    AwaitGroupProducts<0>();
    Pin(results_);
  }

 private:
  U32 queries_[kDepth / 16][4];
  float scores_[32];
  float results_[kDepth / 2] = {};
};

#endif

}  // namespace onnxopt::hip

#endif  // ONNXOPT_DEVICE_CODE

#endif  // ONNXOPT_RUNTIME_HIP_PRODUCTS_ATTENTION_TILES_HIP_
