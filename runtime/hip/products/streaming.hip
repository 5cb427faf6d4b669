// Products of a few rows, whose time is that of reading their weights once.
//
// A block takes a few tiles of 16 columns, one after another, and its waves divide the depth. Each
// lane asks for just the weights that it will give to the matrix instruction, well ahead of their
// use; for the first even before the kernels ahead of this one have finished. The rows wait in
// shared memory, and may be normalised on the way there.
#ifndef ONNXOPT_RUNTIME_HIP_PRODUCTS_STREAMING_HIP_
#define ONNXOPT_RUNTIME_HIP_PRODUCTS_STREAMING_HIP_

#include "runtime/hip/products/matrix.hip"
#include "runtime/hip/products/problem.hip"

namespace onnxopt::hip {

constexpr int kMostStreamedRows = 8;
constexpr int kUnitChunks = 4;      // What a wave takes of each column at a time.
constexpr int kLevelsInChunk = 32;  // Of 4 bits.

// How the weights are stored: as halves, or as levels with one zero point or with their own. Its
// number is that of the tables.
enum class Streamed : int { kHalves, kLevels, kLevelsAndZeros };

// One product. Each column's weights are a run of whole chunks.
struct StreamedMatrix {
  const void* weights = nullptr;
  Index pitch = 0;  // In chunks.
  int columns = 0;
  int first_tile = 0x7fffffff;
  PackedWeights::Table scales;
  PackedWeights::Table zeros;
  SmallDivisor block;  // In chunks.
  U32 signs = 0;       // For every level of a word.
  int default_zero = 0;
  Epilogue epilogue;
  Plane out;
};

struct StreamedNorm {
  bool applies = false;
  bool centers = false;
  bool rounds = false;
  float epsilon = 0;
  const void* scale = nullptr;  // Both are weights.
  const void* bias = nullptr;
};

struct StreamingParams {
  const void* x = nullptr;  // Dense.
  int rows = 0;
  int x_chunks = 0;  // Of one row.
  int chunks = 0;    // Of one column's weights.
  StreamedNorm norm;
  // The first matrix's `out` gets its results times the second's, and their tiles take turns.
  bool is_gated = false;
  StreamedMatrix matrices[kMaxSegments];

  // Set for each launch.
  int tiles = 0;
  int block_tiles = 0;
  int wave_units = 0;
  int x_pitch = 0;  // In shared memory, in chunks.
  int team = 0;     // The threads that bring in one row.
  int prefetched_tiles = 0;
};

#ifdef ONNXOPT_DEVICE_CODE

// A lane's weights on their way, and entries of its tables: a scale, and a zero point. Nothing is
// read unless `valid`, and then zeros arrive.
#ifdef ONNXOPT_ASYNCHRONOUS_COPIES

// NVIDIA's threads cannot wait for one load into a register without waiting for later ones too, so
// each has places of its own in shared memory.
struct Arrival {
  ONNXOPT_DEVICE void Start(Chunk* place, const Chunk* from, bool valid) {
    Copy().Start(place, from, valid);
  }
  ONNXOPT_DEVICE Chunk Weights(const Chunk* place) const { return *place; }

  // No less than a word can be copied. Tables start on one, and are padded.
  template <typename Stored>
  ONNXOPT_DEVICE void StartEntry(int table, U32* place, const Stored* from, int shift, bool valid) {
    const U64 address = reinterpret_cast<U64>(from);
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(SharedAddress(place)),
                 "l"(address & ~U64(3)), "r"(valid ? 4 : 0)
                 : "memory");
    shifts[table] = U32(address) % 4 * 8 + shift;
  }
  ONNXOPT_DEVICE U32 Entry(int table, const U32* place) const { return *place >> shifts[table]; }

  U32 shifts[2];
};

#else

struct Arrival {
  ONNXOPT_DEVICE void Start(Chunk*, const Chunk* from, bool valid) {
    copy.Start(nullptr, from, valid);
  }
  ONNXOPT_DEVICE Chunk Weights(const Chunk*) const { return copy.held; }

  template <typename Stored>
  ONNXOPT_DEVICE void StartEntry(int table, U32*, const Stored* from, int shift, bool valid) {
    entries[table] = LoadGlobal(valid ? from : reinterpret_cast<const Stored*>(&zeros)) >> shift;
  }
  ONNXOPT_DEVICE U32 Entry(int table, const U32*) const { return entries[table]; }

  Copy copy;
  U32 entries[2];
};

#endif

// The weights of the eight levels of `word`. Word i of the result has levels i and i + 4.
template <typename T>
ONNXOPT_DEVICE Chunk WeightsOfLevels(U32 word, U32 zero, U32 scale) {
  Chunk chunk;
#ifdef ONNXOPT_AMPERE_ARITHMETIC
  if constexpr (kSame<T, Half>) {
    // The half with the bits 0x6400 + n is 1024 + n, and that with 0x5400 + 16 n is 64 + n.
    const U32 offsets[2] = {0x64006400u + zero * 0x10001u, 0x54005400u + zero * 0x100010u};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      U32& pair = chunk.at[i];
      asm("lop3.b32 %0, %1, %2, %3, 0xea;"
          : "=r"(pair)
          : "r"(word >> i / 2 * 8), "r"(i % 2 ? 0xf000f0u : 0xf000fu),
            "r"(i % 2 ? 0x54005400u : 0x64006400u));
      asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(offsets[i % 2]));
      asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(scale * 0x10001u));
    }
    return chunk;
  }
#endif
  const auto weight = [&](int i) {
    return float(int(word >> 4 * i & 15) - int(zero)) * Widen(T{U16(scale)});
  };
#pragma unroll
  for (int i = 0; i < 4; ++i) chunk.at[i] = PackPair<T>(weight(i), weight(i + 4));
  return chunk;
}

template <typename Matrix, Streamed kKind, int kThreads, int kHeldChunks>
class StreamingBlock {
  using T = typename Matrix::Element;
  using Operand = typename Matrix::Operand;
  static constexpr bool kLevels = kKind != Streamed::kHalves;
  static constexpr int kWaves = kThreads / kLanes;
  static constexpr int kSpread = kLevels ? 4 : 1;  // The chunks of a row for one of weights.
  static constexpr int kEach = Matrix::kWords / 2;
  static constexpr int kLoads = Matrix::kRows * kEach;
  static constexpr int kAhead = kHeldChunks / kLoads;

  static constexpr int kTables = int(kKind);
  // The places of all arrivals, first of the weights and then of each table's entries.
  static constexpr int kPlaces = kAsynchronousCopies ? kHeldChunks * kThreads : 0;
  using Unit = Arrival[kLoads];

 public:
  explicit ONNXOPT_DEVICE StreamingBlock(const StreamingParams& p)
      : first_tile_(blockIdx.x * p.block_tiles),
        tiles_(Least(p.block_tiles, p.tiles - first_tile_)),
        x_(DynamicShared<Chunk>() + kPlaces + kTables * kPlaces / 4),
        sums_(reinterpret_cast<float*>(x_ + p.rows * p.x_pitch)) {}

  ONNXOPT_DEVICE void Run(const StreamingParams& p) {
    Unit held[kAhead];
    Aim(p);
#pragma unroll
    for (int turn = 0; turn < kAhead; ++turn) Fetch(p, held[turn], turn);
    Prefetch(p);
    AwaitEarlierKernels();
    BringRows(Reread(p));
    __syncthreads();

    typename Matrix::Sums sums = {};
    for (int tile = 0, step = 0; tile < tiles_;) {
#pragma unroll
      for (int turn = 0; turn < kAhead; ++turn) {
        if (tile == tiles_) break;
        AwaitCopyGroups<kAhead - 1>();
        Multiply(p, held[turn], turn, UnitOfStep(step), sums);
        Fetch(p, held[turn], turn);
        if (++step < p.wave_units) continue;
        Spill(p, tile++, sums);
        sums = {};
        step = 0;
      }
    }
    __syncthreads();
    Finish(Reread(p));
  }

 private:
  // Neighbouring waves read neighbouring bytes.
  static ONNXOPT_DEVICE int UnitOfStep(int step) { return step * kWaves + threadIdx.x / kLanes; }
  static ONNXOPT_DEVICE Chunk* PlaceOf(int turn, int load) {
    return DynamicShared<Chunk>() + (turn * kLoads + load) * kThreads + threadIdx.x;
  }
  static ONNXOPT_DEVICE U32* PlaceOfEntry(int table, int turn, int load) {
    return DynamicShared<U32>() + (4 + table) * kPlaces + (turn * kLoads + load) * kThreads + threadIdx.x;
  }
  static ONNXOPT_DEVICE int ChunkInUnit(int i) {
    return Matrix::kWholeDepth ? i : i * Matrix::kGroups + Matrix::Group();
  }

  // Also gives the first of the tile's columns in it.
  ONNXOPT_DEVICE const StreamedMatrix& MatrixOf(const StreamingParams& p, int tile,
                                                int& column) const {
    tile += first_tile_;
    const int index =
        p.is_gated ? tile % 2
                   : int(tile >= p.matrices[1].first_tile) + int(tile >= p.matrices[2].first_tile);
    const StreamedMatrix& matrix = p.matrices[index];
    column = (p.is_gated ? tile / 2 : tile - matrix.first_tile) * kFragment;
    return matrix;
  }

  ONNXOPT_DEVICE void Aim(const StreamingParams& p) {
    int first;
    const StreamedMatrix& m = MatrixOf(p, Least(next_tile_, tiles_ - 1), first);
#pragma unroll
    for (int h = 0; h < Matrix::kRows; ++h) {
      const int column = Least(first + Matrix::Row(h), m.columns - 1);
      weights_[h] = static_cast<const Chunk*>(m.weights) + column * m.pitch;
      scales_[h] = static_cast<const U16*>(m.scales.data) + m.scales.At(0, column);
      zeros_[h] = m.zeros.At(0, column);
    }
    zero_points_ = static_cast<const U8*>(m.zeros.data);
  }

  // Called for each unit of each tile in turn. Past the depth, weights are zeros.
  ONNXOPT_DEVICE void Fetch(const StreamingParams& p, Unit& unit, int turn) {
    const StreamedMatrix& m = p.matrices[0];  // All agree on the rest of their tables.
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int h = i / kEach;
      const int chunk = UnitOfStep(next_step_) * kUnitChunks + ChunkInUnit(i % kEach);
      const bool valid = (chunk < p.chunks) & (next_tile_ < tiles_);
      unit[i].Start(PlaceOf(turn, i), weights_[h] + chunk, valid);
      if constexpr (kLevels) {
        int group = chunk;
        Peel(group, m.block);
        unit[i].StartEntry(0, PlaceOfEntry(0, turn, i), scales_[h] + group * int(m.scales.row_step), 0, valid);
        if constexpr (kKind == Streamed::kLevelsAndZeros) {
          const U64 at = zeros_[h] + group * m.zeros.row_step;
          unit[i].StartEntry(1, PlaceOfEntry(1, turn, i), zero_points_ + at / 2, at % 2 * 4, valid);
        }
      }
    }
    CloseCopyGroup();
    if (++next_step_ < p.wave_units) return;
    next_step_ = 0;
    ++next_tile_;
    Aim(p);
  }

  // Memory would otherwise stand idle while small kernels run.
  ONNXOPT_DEVICE void Prefetch(const StreamingParams& p) const {
    constexpr int kLine = 8;  // In chunks.
    const void* const vectors[] = {p.norm.scale, p.norm.bias};
    for (const void* vector : vectors) {
      for (int i = threadIdx.x * kLine; vector != nullptr && i < p.x_chunks;
           i += kThreads * kLine) {
        PrefetchToL2(static_cast<const Chunk*>(vector) + i);
      }
    }
#pragma unroll 1
    for (int tile = next_tile_; tile < Least(tiles_, next_tile_ + p.prefetched_tiles); ++tile) {
      int first;
      const StreamedMatrix& m = MatrixOf(p, tile, first);
      const Chunk* weights = static_cast<const Chunk*>(m.weights) + first * m.pitch;
      const int count = Least(kFragment, m.columns - first) * int(m.pitch);
      for (int i = threadIdx.x * kLine; i < count; i += kThreads * kLine) PrefetchToL2(weights + i);
    }
  }

  static ONNXOPT_DEVICE Loaded<T, 8> LoadRun(const void* vector, int chunk) {
    return LoadFrom<T, 8>({const_cast<void*>(vector)}, chunk * 8);
  }

  // With levels, a row's chunks and their elements stand in the order in which they meet weights.
  ONNXOPT_DEVICE void Place(Chunk* row, int index, Chunk chunk) const {
    if constexpr (kLevels) {
      const Chunk plain = chunk;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        chunk.at[i] = (plain.at[i / 2] >> i % 2 * 16 & 0xffffu) | plain.at[2 + i / 2] >> i % 2 * 16
                                                                                             << 16;
      }
      index = index / 16 * 16 + index % 4 * 4 + index / 4 % 4;
    }
    row[index] = chunk;
  }

  ONNXOPT_DEVICE void BringRows(const StreamingParams& p) const {
    const int row = Least(int(threadIdx.x) / p.team, p.rows - 1);
    const int first = int(threadIdx.x) / p.team < p.rows ? threadIdx.x % p.team : p.x_pitch;
    const Chunk* from = static_cast<const Chunk*>(p.x) + row * p.x_chunks;
    Chunk* to = x_ + row * p.x_pitch;
    for (int i = first + p.x_chunks; i < p.x_pitch - kUnitChunks; i += p.team) Place(to, i, {});
    const StreamedNorm& norm = p.norm;
    if (!norm.applies) {
#pragma unroll 8
      for (int i = first; i < p.x_chunks; i += p.team) Place(to, i, LoadGlobal(from + i));
      return;
    }
    // Often a thread has just one chunk, whose operands then travel together.
    const int own = Least(first, p.x_chunks - 1);
    const Loaded<T, 8> early[3] = {LoadRun(from, own), LoadRun(norm.scale, own),
                                   LoadRun(norm.bias, own)};
    const auto mean_of = [&](const auto& term) {
      float sum = 0;
#pragma unroll 4
      for (int i = first; i < p.x_chunks; i += p.team) {
        const Loaded<T, 8> x = i == first ? early[0] : LoadRun(from, i);
#pragma unroll
        for (int j = 0; j < 8; ++j) sum += term(x[j]);
      }
      return TeamReduce(sum, p.team, Sum()) / float(8 * p.x_chunks);
    };
    const float mean = norm.centers ? mean_of([](float x) { return x; }) : 0;
    const float inverse =
        1 / sqrtf(mean_of([&](float x) { return (x - mean) * (x - mean); }) + norm.epsilon);
#pragma unroll 4
    for (int i = first; i < p.x_chunks; i += p.team) {
      const Loaded<T, 8> x = i == first ? early[0] : LoadRun(from, i);
      const Loaded<T, 8> scale = i == first ? early[1] : LoadRun(norm.scale, i);
      const Loaded<T, 8> bias = i == first ? early[2] : LoadRun(norm.bias, i);
      float y[8];
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        y[j] = (x[j] - mean) * inverse;
        if (norm.rounds) y[j] = RoundTo<T>(y[j]);
        if (norm.scale != nullptr) y[j] *= scale[j];
        y[j] += bias[j];
      }
      Chunk chunk;
#pragma unroll
      for (int j = 0; j < 4; ++j) chunk.at[j] = PackPair<T>(y[2 * j], y[2 * j + 1]);
      Place(to, i, chunk);
    }
  }

  ONNXOPT_DEVICE void Multiply(const StreamingParams& p, const Unit& unit, int turn, int number,
                               typename Matrix::Sums& sums) const {
    const StreamedMatrix& m = p.matrices[0];
    Chunk stored[kLoads];
    U32 scales[kLoads] = {};
    U32 zero_points[kLoads] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      stored[i] = unit[i].Weights(PlaceOf(turn, i));
      if constexpr (kTables > 0) scales[i] = unit[i].Entry(0, PlaceOfEntry(0, turn, i)) & 0xffffu;
      zero_points[i] = m.default_zero;
      if constexpr (kTables > 1) zero_points[i] = (unit[i].Entry(1, PlaceOfEntry(1, turn, i)) ^ m.signs) & 15;
    }
#pragma unroll
    for (int part = 0; part < kSpread; ++part) {
      Operand weights[2];
      Operand x[2];
      int next = 0;
      Matrix::Load(weights, [&](int, int) {
        const int i = next++;
        if constexpr (!kLevels) return stored[i];
        return WeightsOfLevels<T>(stored[i].at[part] ^ m.signs, zero_points[i], scales[i]);
      });
      Matrix::Load(x, [&](int row, int i) {
        return x_[Least(row % kMostStreamedRows, p.rows - 1) * p.x_pitch +
                  (number * kSpread + part) * kUnitChunks + i];
      });
      Matrix::Multiply(sums, weights[0], x[0]);
      Matrix::Multiply(sums, weights[1], x[1]);
    }
  }

  ONNXOPT_DEVICE float& SumAt(const StreamingParams& p, int tile, int wave, int row,
                              int column) const {
    return sums_[((tile * kWaves + wave) * p.rows + row) * kFragment + column];
  }

  ONNXOPT_DEVICE void Spill(const StreamingParams& p, int tile,
                            const typename Matrix::Sums& sums) const {
#pragma unroll
    for (int h = 0; h < Matrix::kRows; ++h) {
#pragma unroll
      for (int i = 0; i < Matrix::kColumns; ++i) {
        if (Matrix::Column(i, 0) >= kMostStreamedRows || Matrix::Column(i) >= p.rows) continue;
        SumAt(p, tile, threadIdx.x / kLanes, Matrix::Column(i), Matrix::Row(h)) = sums.at[h][i];
      }
    }
  }

  ONNXOPT_DEVICE float ResultAt(const StreamingParams& p, const StreamedMatrix& m, int tile,
                                int row, int column) const {
    const Epilogue& e = m.epilogue;
    const auto load = [&](const Plane& plane) {
      return LoadFrom<T, 1>(plane, row * plane.row + column * plane.column);
    };
    const Loaded<T, 1> bias = load(e.bias);
    const Loaded<T, 1> residual = load(e.residual);
    float sum[1] = {};
#pragma unroll
    for (int wave = 0; wave < kWaves; ++wave)
      sum[0] += SumAt(p, tile, wave, row, column % kFragment);
    ApplyEpilogue(e, bias, residual, sum);
    return RoundTo<T>(sum[0]);
  }

  ONNXOPT_DEVICE void Finish(const StreamingParams& p) const {
    const int step = p.is_gated ? 2 : 1;
#pragma unroll 1
    for (int i = threadIdx.x / kFragment; i < tiles_ / step * p.rows; i += kThreads / kFragment) {
      const int tile = i / p.rows * step;
      const int row = i % p.rows;
      int column;
      const StreamedMatrix& m = MatrixOf(p, tile, column);
      column += threadIdx.x % kFragment;
      if (column >= m.columns) continue;
      float result = ResultAt(p, m, tile, row, column);
      if (p.is_gated) result *= ResultAt(p, p.matrices[1], tile + 1, row, column);
      static_cast<T*>(m.out.data)[row * m.out.row + column] = Narrow<T>(result);
    }
  }

  const int first_tile_;
  const int tiles_;
  Chunk* const x_;
  float* const sums_;

  // What is fetched next.
  int next_tile_ = 0;
  int next_step_ = 0;
  const Chunk* weights_[Matrix::kRows];
  const U16* scales_[Matrix::kRows];
  const U8* zero_points_;
  Index zeros_[Matrix::kRows];
};

template <typename Matrix, Streamed kKind, int kThreads, int kHeldChunks>
ONNXOPT_DEVICE void StreamedProduct(const StreamingParams& p) {
  StreamingBlock<Matrix, kKind, kThreads, kHeldChunks>(p).Run(p);
}

#endif  // ONNXOPT_DEVICE_CODE

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_PRODUCTS_STREAMING_HIP_
