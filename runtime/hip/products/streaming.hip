// Products of a few rows, whose time is that of reading their weights once.
//
// The blocks share out the columns evenly. A wave has one tile of up to 16 of them, and the waves
// of a tile divide the depth. Each wave asks for its weights well ahead of their use; for the first
// even before the kernels ahead of this one have finished. The rows wait in shared memory, and may
// be normalised there.
//
// Every read takes whole cache lines, since a multiprocessor can have only so many on their way,
// however little of each it wants. That is why the block's scales come all at once.
#ifndef ONNXOPT_RUNTIME_HIP_PRODUCTS_STREAMING_HIP_
#define ONNXOPT_RUNTIME_HIP_PRODUCTS_STREAMING_HIP_

#include "runtime/hip/kernels/normalize.hip"
#include "runtime/hip/products/matrix.hip"
#include "runtime/hip/products/problem.hip"

namespace onnxopt::hip {

constexpr int kMostStreamedRows = 8;
constexpr int kUnitChunks = 8;      // What a wave takes of each column at a time.
constexpr int kLevelsInChunk = 32;  // Of 4 bits.
constexpr int kScalesInChunk = 8;
constexpr int kSpareChunks =
    4;  // After each row in shared memory, to spread the rows over the banks.

// How the weights are stored: as halves, or as levels with one zero point or with their own. Its
// number is that of the tables.
enum class Streamed : int { kHalves, kLevels, kLevelsAndZeros };

// Scales or zero points. A block copies one run of chunks from its first column on, or one for each
// group where a column's entries do not lie together.
struct StreamedTable {
  const void* data = nullptr;
  int chunks = 0;
  int column_step = 0;  // In entries.
  int group_step = 0;   // The same. A launch changes it to that of the copy.

  // Set for each launch, in chunks.
  int run_step = 0;
  SmallDivisor run;
  int copied = 0;
  int place = 0;
};

// One product. Each column's weights are a run of whole chunks.
struct StreamedMatrix {
  const void* weights = nullptr;
  int pitch = 0;  // In chunks.
  int columns = 0;
  StreamedTable tables[2];
  Epilogue epilogue;
  Plane out;

  // Set for each launch.
  int first_block = 0x7fffffff;
  int block_columns = 0;
  int wider_blocks = 0;  // These first ones have one more.
};

struct StreamedNorm {
  bool applies = false;
  bool centers = false;
  bool rounds = false;
  float epsilon = 0;
  float share = 0;              // Of one element in a mean.
  const void* scale = nullptr;  // Both are weights.
  const void* bias = nullptr;
};

struct StreamingParams {
  const void* x = nullptr;  // Dense.
  int rows = 0;
  int x_chunks = 0;  // Of one row.
  int chunks = 0;    // Of one column's weights.
  StreamedNorm norm;
  SmallDivisor group;  // The chunks of weights that share a scale.
  U32 signs = 0;       // For every level of a word.
  int default_zero = 0;
  // The first matrix's `out` gets its results times the second's. A block has tiles of both.
  bool is_gated = false;
  int count = 0;
  StreamedMatrix matrices[kMaxSegments];

  // Set for each launch.
  SmallDivisor tile_waves;
  int x_place = 0;  // Places and pitches in shared memory are in chunks.
  int x_pitch = 0;
  SmallDivisor team;  // The threads that bring in one row, and store its results.
};

#ifdef ONNXOPT_DEVICE_CODE

// The weights of the eight levels of `word`. Word i of the result has levels i and i + 4.
template <typename T>
ONNXOPT_DEVICE Chunk WeightsOfLevels(U32 word, U32 signs, U32 zero, U32 scale) {
  Chunk chunk;
#ifdef ONNXOPT_AMPERE_ARITHMETIC
  if constexpr (kSame<T, Half>) {
    // The half with the bits 0x6400 + n is 1024 + n, and that with 0x5400 + 16 n is 64 + n.
    const U32 offsets[2] = {0x64006400u + zero * 0x10001u, 0x54005400u + zero * 0x100010u};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      U32& pair = chunk.at[i];
      const U32 mask = i % 2 ? 0xf000f0u : 0xf000fu;
      asm("lop3.b32 %0, %1, %2, %3, 0x6a;"  // (%1 & %2) ^ %3
          : "=r"(pair)
          : "r"(word >> i / 2 * 8), "r"(mask),
            "r"((i % 2 ? 0x54005400u : 0x64006400u) | (signs & mask)));
      asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(offsets[i % 2]));
      asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(scale * 0x10001u));
    }
    return chunk;
  }
#endif
  const auto weight = [&](int i) {
    return float(int((word ^ signs) >> 4 * i & 15) - int(zero)) * Widen(T{U16(scale)});
  };
#pragma unroll
  for (int i = 0; i < 4; ++i) chunk.at[i] = PackPair<T>(weight(i), weight(i + 4));
  return chunk;
}

template <typename Matrix, Streamed kKind, int kThreads, int kAhead>
class StreamingBlock {
  using T = typename Matrix::Element;
  using Operand = typename Matrix::Operand;
  static constexpr int kTables = int(kKind);
  static constexpr bool kLevels = kTables > 0;
  static constexpr int kWaves = kThreads / kLanes;
  static constexpr int kSpread = kLevels ? 4 : 1;  // The chunks of a row for one of weights.
  static constexpr int kCopies = kFragment * kUnitChunks / kLanes;
  using Unit = Copy[kCopies];

  struct Addends {
    Loaded<T, 1> bias;
    Loaded<T, 1> residual;
  };

 public:
  explicit ONNXOPT_DEVICE StreamingBlock(const StreamingParams& p)
      : matrix_(int(int(blockIdx.x) >= p.matrices[1].first_block) +
                int(int(blockIdx.x) >= p.matrices[2].first_block)),
        x_(DynamicShared<Chunk>() + p.x_place),
        sums_(reinterpret_cast<float*>(x_ + (p.rows + (p.norm.applies ? 2 : 0)) * p.x_pitch)) {
    const StreamedMatrix& m = p.matrices[matrix_];
    const int block = blockIdx.x - m.first_block;
    first_column_ = block * m.block_columns + Least(block, m.wider_blocks);
    columns_ = m.block_columns + int(block < m.wider_blocks);
  }

  ONNXOPT_DEVICE void Run(const StreamingParams& p) {
    int unit = Aim(p);
    const int stride = p.tile_waves.value;
    if (p.norm.applies) BringNormWeights(p);
    CloseCopyGroup();
    if constexpr (kLevels) BringTables(p);
    Unit held[kAhead];
#pragma unroll
    for (int turn = 0; turn < kAhead; ++turn) Fetch(p, held[turn], turn, unit + turn * stride);
    AwaitEarlierKernels();
    int row = threadIdx.x;
    const int member = Peel(row, p.team);
    const Addends early =
        AddendsAt(Reread(p).matrices[matrix_], Least(row, p.rows - 1), Least(member, columns_ - 1));
    BringRows(Reread(p), row, row < p.rows ? member : p.x_pitch);
    AwaitCopyGroups<kAhead - 1>();
    __syncthreads();

    typename Matrix::Sums sums = {};
    while (unit * kUnitChunks < p.chunks) {
#pragma unroll
      for (int turn = 0; turn < kAhead; ++turn, unit += stride) {
        if (unit * kUnitChunks >= p.chunks) break;
        AwaitCopyGroups<kAhead - 1>();
#pragma unroll
        for (int i = 0; i < kCopies; ++i)
          held[turn][i].template Deliver<false>(PlaceOfCopy(turn, i));
        SyncLanes();
        Multiply(p, turn, unit, sums);
        SyncLanes();
        Fetch(p, held[turn], turn, unit + kAhead * stride);
      }
    }
    Spill(p, sums);
    __syncthreads();
    if (row < p.rows) Finish(Reread(p), row, member, early);
  }

 private:
  // Of a chunk of the tile's unit. Neighbouring columns are read from different banks.
  static ONNXOPT_DEVICE Chunk* PlaceOf(int turn, int column, int chunk) {
    const int unit = (kAsynchronousCopies ? turn * kWaves : 0) + threadIdx.x / kLanes;
    return DynamicShared<Chunk>() + (unit * kFragment + column) * kUnitChunks +
           (chunk ^ column % 2 * 4);
  }
  static ONNXOPT_DEVICE int ColumnOfCopy(int i) {
    return (i * kLanes + threadIdx.x % kLanes) / kUnitChunks;
  }
  static ONNXOPT_DEVICE Chunk* PlaceOfCopy(int turn, int i) {
    return PlaceOf(turn, ColumnOfCopy(i), threadIdx.x % kUnitChunks);
  }
  // Of a byte of the tables, likewise. It stays among its 128.
  static ONNXOPT_DEVICE U8* PlaceInTables(int byte) {
    return DynamicShared<U8>() + (byte ^ ((byte >> 3 ^ byte >> 6) & 0x70));
  }

  static ONNXOPT_DEVICE int EntriesInChunk(int table) {
    return table == 0 ? kScalesInChunk : kLevelsInChunk;
  }

  // Returns the wave's first unit, which is past the depth if it has no tile.
  ONNXOPT_DEVICE int Aim(const StreamingParams& p) {
    int tile = threadIdx.x / kLanes;
    const int unit = Peel(tile, p.tile_waves);
    const StreamedMatrix& m = p.matrices[p.is_gated ? tile % 2 : matrix_];
    const int first = (p.is_gated ? tile / 2 : tile) * kFragment;
    tile_columns_ = columns_ - first;
    weights_ = static_cast<const Chunk*>(m.weights) + (first_column_ + first) * Index(m.pitch);
    pitch_ = m.pitch;
#pragma unroll
    for (int t = 0; t < kTables; ++t) {
      const StreamedTable& table = m.tables[t];
      const int start =
          table.place * EntriesInChunk(t) + first_column_ * table.column_step % EntriesInChunk(t);
      group_steps_[t] = table.group_step;
#pragma unroll
      for (int h = 0; h < Matrix::kRows; ++h) {
        entries_[t][h] = start + Least(first + Matrix::Row(h), columns_ - 1) * table.column_step;
      }
    }
    return tile_columns_ > 0 ? unit : p.chunks;
  }

  static ONNXOPT_DEVICE void Bring(Chunk* place, const void* chunks, int index, bool valid) {
    Copy copy;
    copy.Start(place, static_cast<const Chunk*>(chunks) + index, valid);
    copy.Deliver<false>(place);
  }

  ONNXOPT_DEVICE void BringTables(const StreamingParams& p) const {
#pragma unroll 1
    for (int index = 0; index < (p.is_gated ? 2 : 1) * kTables; ++index) {
      const StreamedTable& table = p.matrices[matrix_ + index / kTables].tables[index % kTables];
      const int first = first_column_ * table.column_step / EntriesInChunk(index % kTables);
#pragma unroll 2
      for (int i = threadIdx.x; i < table.copied; i += kThreads) {
        int run = i;
        int chunk = first + Peel(run, table.run);
        chunk += run * table.run_step;
        Bring(reinterpret_cast<Chunk*>(PlaceInTables((table.place + i) * sizeof(Chunk))),
              table.data, chunk, chunk < table.chunks);
      }
    }
  }

  // Past the depth and the block's columns, weights are zeros.
  ONNXOPT_DEVICE void Fetch(const StreamingParams& p, Unit& unit, int turn, int number) {
    const int chunk = number * kUnitChunks + threadIdx.x % kUnitChunks;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      unit[i].StartInRun(PlaceOfCopy(turn, i), weights_ + (ColumnOfCopy(i) * pitch_ + chunk),
                         (chunk < p.chunks) & (ColumnOfCopy(i) < tile_columns_));
    }
    CloseCopyGroup();
  }

  // With levels, a row's chunks and their elements stand in the order in which they meet weights.
  static ONNXOPT_DEVICE int Ordered(int index) {
    return kLevels ? index / 16 * 16 + index % 4 * 4 + index / 4 % 4 : index;
  }
  static ONNXOPT_DEVICE Chunk Ordered(const Chunk& plain) {
    Chunk chunk = plain;
#pragma unroll
    for (int i = 0; kLevels && i < 4; ++i) {
      const int shift = i % 2 * 16;
      chunk.at[i] = (plain.at[i / 2] >> shift & 0xffffu) | plain.at[2 + i / 2] >> shift << 16;
    }
    return chunk;
  }

  // The scale and the bias follow the rows in shared memory, in their own order.
  ONNXOPT_DEVICE void BringNormWeights(const StreamingParams& p) const {
#pragma unroll 1
    for (int i = threadIdx.x; i < p.x_chunks; i += kThreads) {
      Bring(x_ + p.rows * p.x_pitch + i, p.norm.scale, i, p.norm.scale != nullptr);
      Bring(x_ + (p.rows + 1) * p.x_pitch + i, p.norm.bias, i, p.norm.bias != nullptr);
    }
  }

  // A thread has the same chunks throughout.
  ONNXOPT_DEVICE void BringRows(const StreamingParams& p, int row, int first) const {
    constexpr int kAtOnce = 4;
    const int team = p.team.value;
    const int padded = p.x_pitch - kSpareChunks;
    const Chunk* from = static_cast<const Chunk*>(p.x) + row * p.x_chunks;
    Chunk* to = x_ + row * p.x_pitch;
#pragma unroll 1
    for (int i = first; i < padded; i += kAtOnce * team) {
      Chunk chunks[kAtOnce] = {};
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) {
        if (i + j * team < p.x_chunks) chunks[j] = LoadGlobal(from + i + j * team);
      }
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) {
        if (i + j * team < padded) to[Ordered(i + j * team)] = Ordered(chunks[j]);
      }
    }
    if (p.norm.applies) Normalise(p, to, first);
  }

  ONNXOPT_DEVICE void Normalise(const StreamingParams& p, Chunk* row, int first) const {
    const auto elements = [](const Chunk& chunk) {
      return __builtin_bit_cast(Vec<T, 8>, Chunk(chunk));
    };
    const auto reduce = [&](auto total, const auto& term, auto combine) {
#pragma unroll 1
      for (int i = first; i < p.x_chunks; i += p.team.value) {
        const Vec<T, 8> x = elements(row[Ordered(i)]);
#pragma unroll
        for (const T element : x.at) total = combine(total, term(Widen(element)));
      }
      return TeamReduce(total, p.team.value, combine);
    };
    using Seen = Average<float>;
    const float mean = p.norm.centers
                           ? reduce(
                                 Seen::OfNone(), [](float x) { return Seen::Of(x); }, Seen::Merge())
                                 .Mean(float(8 * p.x_chunks))
                           : 0;
    // Only norms of float16 are joined, and their squares cannot overflow.
    const float squares = reduce(0.0f, [&](float x) { return (x - mean) * (x - mean); }, Sum());
    const float inverse = rsqrt(MultiplyAdd(squares, p.norm.share, p.norm.epsilon));
    AwaitCopyGroups<kAhead>();
    __syncthreads();
#pragma unroll 1
    for (int i = first; i < p.x_chunks; i += p.team.value) {
      Chunk& chunk = row[Ordered(i)];
      const Vec<T, 8> x = elements(chunk);
      const Vec<T, 8> scale = elements(Ordered(x_[p.rows * p.x_pitch + i]));
      const Vec<T, 8> bias = elements(Ordered(x_[(p.rows + 1) * p.x_pitch + i]));
      const auto normal = [&](int j) {
        const float y = (Widen(x.at[j]) - mean) * inverse;
        return (p.norm.rounds ? RoundTo<T>(y) : y) *
                   (p.norm.scale != nullptr ? Widen(scale.at[j]) : 1) +
               Widen(bias.at[j]);
      };
      Chunk result;
#pragma unroll
      for (int j = 0; j < 4; ++j) result.at[j] = PackPair<T>(normal(2 * j), normal(2 * j + 1));
      chunk = result;
    }
  }

  ONNXOPT_DEVICE void Multiply(const StreamingParams& p, int turn, int unit,
                               typename Matrix::Sums& sums) const {
    constexpr int kEach = Matrix::kWords / 2;  // The chunks of a column that a lane loads at once.
#pragma unroll
    for (int half = 0; half < kUnitChunks; half += 4) {
      Chunk stored[Matrix::kRows * kEach];
      U32 scales[Matrix::kRows * kEach];
      U32 zero_points[Matrix::kRows * kEach];
#pragma unroll
      for (int i = 0; i < Matrix::kRows * kEach; ++i) {
        const int h = i / kEach;
        const int chunk =
            half +
            (Matrix::kWholeDepth ? i % kEach : i % kEach * Matrix::kGroups + Matrix::Group());
        stored[i] = *PlaceOf(turn, Matrix::Row(h), chunk);
        if constexpr (kLevels) {
          int group = Least(unit * kUnitChunks + chunk, p.chunks - 1);
          Peel(group, p.group);
          const auto entry = [&](int t) { return entries_[t][h] + group * group_steps_[t]; };
          scales[i] = *reinterpret_cast<const U16*>(PlaceInTables(2 * entry(0)));
          zero_points[i] = p.default_zero;
          if constexpr (kTables > 1)
            zero_points[i] = (*PlaceInTables(entry(1) >> 1) >> (entry(1) & 1) * 4 ^ p.signs) & 15;
        }
      }
#pragma unroll
      for (int part = 0; part < kSpread; ++part) {
        Operand weights[2];
        Operand x[2];
        int next = 0;
        Matrix::Load(weights, [&](int, int) {
          const int i = next++;
          if constexpr (!kLevels) return stored[i];
          return WeightsOfLevels<T>(stored[i].at[part], p.signs, zero_points[i], scales[i]);
        });
        Matrix::Load(x, [&](int row, int i) {
          return x_[Least(row % kMostStreamedRows, p.rows - 1) * p.x_pitch +
                    (unit * kUnitChunks + half) * kSpread + part * 4 + i];
        });
        Matrix::Multiply(sums, weights[0], x[0]);
        Matrix::Multiply(sums, weights[1], x[1]);
      }
    }
  }

  ONNXOPT_DEVICE float& SumAt(int wave, int row, int column) const {
    return sums_[(row * kWaves + wave) * kFragment + column];
  }

  ONNXOPT_DEVICE void Spill(const StreamingParams& p, const typename Matrix::Sums& sums) const {
#pragma unroll
    for (int h = 0; h < Matrix::kRows; ++h) {
#pragma unroll
      for (int i = 0; i < Matrix::kColumns; ++i) {
        if (Matrix::Column(i, 0) >= kMostStreamedRows || Matrix::Column(i) >= p.rows) continue;
        SumAt(threadIdx.x / kLanes, Matrix::Column(i), Matrix::Row(h)) = sums.at[h][i];
      }
    }
  }

  // From here on, columns are counted in the block.
  ONNXOPT_DEVICE Addends AddendsAt(const StreamedMatrix& m, int row, int column) const {
    const auto load = [&](const Plane& plane) {
      return LoadFrom<T, 1>(plane, row * plane.row + (first_column_ + column) * plane.column);
    };
    return {load(m.epilogue.bias), load(m.epilogue.residual)};
  }

  ONNXOPT_DEVICE float ResultAt(const StreamingParams& p, const Epilogue& epilogue,
                                const Addends& addends, int tile, int row, int column) const {
    float sum[1] = {};
#pragma unroll
    for (int wave = 0; wave < kWaves; ++wave) {
      if (wave < p.tile_waves.value)
        sum[0] += SumAt(tile * p.tile_waves.value + wave, row, column % kFragment);
    }
    ApplyEpilogue(epilogue, addends.bias, &addends.residual, sum);
    return RoundTo<T>(sum[0]);
  }

  // `addends` are those of the first column.
  ONNXOPT_DEVICE void Finish(const StreamingParams& p, int row, int column, Addends addends) const {
    const StreamedMatrix& m = p.matrices[matrix_];
#pragma unroll 1
    while (column < columns_) {
      const int tile = column / kFragment * (p.is_gated ? 2 : 1);
      float result = ResultAt(p, m.epilogue, addends, tile, row, column);
      if (p.is_gated) {
        const StreamedMatrix& second = p.matrices[1];
        result *=
            ResultAt(p, second.epilogue, AddendsAt(second, row, column), tile + 1, row, column);
      }
      static_cast<T*>(m.out.data)[row * m.out.row + first_column_ + column] = Narrow<T>(result);
      column += p.team.value;
      if (column < columns_) addends = AddendsAt(m, row, column);
    }
  }

  const int matrix_;
  int first_column_;
  int columns_;
  Chunk* const x_;
  float* const sums_;

  // Of the wave's tile.
  int tile_columns_;
  const Chunk* weights_;
  int pitch_;
  int entries_[2][Matrix::kRows];  // The first of each table, for the lane's columns.
  int group_steps_[2];
};

template <typename Matrix, Streamed kKind, int kThreads, int kAhead>
ONNXOPT_DEVICE void StreamedProduct(const StreamingParams& p) {
  StreamingBlock<Matrix, kKind, kThreads, kAhead>(p).Run(p);
}

#endif  // ONNXOPT_DEVICE_CODE

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_PRODUCTS_STREAMING_HIP_
