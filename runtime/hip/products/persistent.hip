// Large products on Hopper. A block stays on its multiprocessor and takes tile after tile, so the
// copy engine fetches the next while the last is being stored.
//
// Two groups of four warps multiply. Either they share a tile, or they take tiles in turn, and one
// applies its epilogue while the other has the tensor cores. The weights of each 32 columns are
// shuffled on their way in, so that a lane ends up with eight neighbouring columns of the result
// and stores them from its registers.
#ifndef ONNXOPT_RUNTIME_HIP_PRODUCTS_PERSISTENT_HIP_
#define ONNXOPT_RUNTIME_HIP_PRODUCTS_PERSISTENT_HIP_

#include "runtime/hip/products/hopper.hip"

namespace onnxopt::hip {

constexpr int kPersistentRows = 128;
constexpr int kPersistentThreads = 384;
constexpr int kShuffledColumns = 32;

#if defined(ONNXOPT_DEVICE_CODE) && defined(ONNXOPT_COPY_ENGINE)

template <typename T, int kTileColumns>
struct PersistentTile {
  using Element = T;
  static constexpr int kRows = kPersistentRows;
  static constexpr int kColumns = kTileColumns;
  static constexpr bool kInTurn = kColumns <= 128;
  static constexpr int kSlabs = kInTurn ? 2 : 1;  // Of 64 rows, for each group.
};

template <typename Tile>
ONNXOPT_DEVICE void CopyAllTiles(const MappedParams& params, Ring<Tile> ring) {
  const ProductParams& p = params.product;
  const int tiles = p.row_tiles.value * p.column_tiles.value;
  asm volatile("prefetch.tensormap [%0];" ::"l"(&params.a));
  asm volatile("prefetch.tensormap [%0];" ::"l"(&params.b));
  AwaitEarlierKernels();
#pragma unroll 1
  for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    int row_tile = tile;
    const int left = Peel(row_tile, p.column_tiles) * Tile::kColumns;
    TapWalk<typename Tile::Element> taps(p, row_tile * Tile::kRows, 0);
#pragma unroll 1
    for (int step = 0; step < p.steps_per_split; ++step, ring.Advance(), taps.Advance(p)) {
      ring.emptied[ring.stage].Await(ring.parity ^ 1);
      Barrier& filled = ring.filled[ring.stage];
      filled.Announce(ring.kStageBytes);
      taps.CopyLeft(params, ring.left(), filled);
      asm volatile(
          "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes "
          "[%0], [%1, {%3, %4, %4, %4, %5}], [%2];" ::"r"(ring.right()),
          "l"(&params.b), "r"(filled.address()), "r"(taps.depth(params)), "r"(0),
          "r"(left / kShuffledColumns)
          : "memory");
    }
  }
}

// Of a slab of 64 rows, a lane has two rows, and in them eight columns of each run.
template <typename T, int kColumns>
class LaneOfSlab {
  static constexpr int kRuns = kColumns / kShuffledColumns;
  using Sums = float[kColumns / 2];

 public:
  ONNXOPT_DEVICE LaneOfSlab(int top, int left)
      : row_(top + threadIdx.x / kLanes % 4 * kFragment + Mma<T>::Row(0)),
        column_(left + Mma<T>::Group() * 8) {}

  // The sums start from the bias and the residual, so the epilogue waits for no load.
  ONNXOPT_DEVICE void Start(const ProductParams& p, Sums& sums) const {
    const Epilogue& e = p.epilogue;
    Loaded<T, 8> bias[kRuns], residuals[kRuns][2];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int column = Least(column_ + run * kShuffledColumns, p.columns - 8);
      bias[run] = LoadFrom<T, 8>(e.bias, column);
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const int row = Least(row_ + 8 * h, p.rows - 1);
        residuals[run][h] = LoadFrom<T, 8>(e.residual, row * e.residual.row + column);
      }
    }
#pragma unroll
    for (int i = 0; i < kRuns * 16; ++i)
      sums[Place(i)] = bias[i / 16][i % 8] + residuals[i / 16][i / 8 % 2][i % 8];
  }

  ONNXOPT_DEVICE void Finish(const ProductParams& p, const Sums& sums) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int column = column_ + run * kShuffledColumns;
      const Segment& segment = SegmentOf(p, column);
      T* out = static_cast<T*>(segment.out.data) + (column - segment.begin);
      float values[16];
#pragma unroll
      for (int i = 0; i < 16; ++i) values[i] = sums[Place(run * 16 + i)];
      ApplyCurve</*kWithTanh=*/false>(p.epilogue.curve, values);
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const int row = row_ + 8 * h;
        if (row < p.rows && column < p.columns)
          StoreSums<8>(out + row * segment.out.row, values + 8 * h);
      }
    }
  }

 private:
  // `i` counts columns, then the two rows, then runs.
  static constexpr int Place(int i) { return i / 16 * 16 + i % 8 / 2 * 4 + i / 8 % 2 * 2 + i % 2; }

  int row_;
  int column_;
};

template <typename Tile>
ONNXOPT_DEVICE void MultiplyPersistently(const MappedParams& params) {
  using T = typename Tile::Element;
  constexpr int kSums = Tile::kColumns / 2;
  __shared__ Barrier filled[kMaxStages];
  __shared__ Barrier emptied[kMaxStages];
  __shared__ Barrier turns[2];
  if (threadIdx.x < kMaxStages) {
    filled[threadIdx.x].Init(1);
    emptied[threadIdx.x].Init(Tile::kInTurn ? 4 : 8);
    if (threadIdx.x < 2) turns[threadIdx.x].Init(4);
    PublishShared();
  }
  const ProductParams& p = params.product;
  Ring<Tile> ring = {SharedAddress(SwizzledShared()), params.stages, filled, emptied};
  const int group = __shfl_sync(0xffffffffu, threadIdx.x / 128, 0);
  __syncthreads();
  if (group == 2) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x / kLanes == 8 && IsElected()) CopyAllTiles(params, ring);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    AwaitEarlierKernels();
    const bool leads = threadIdx.x % kLanes == 0;
    const int tiles = p.row_tiles.value * p.column_tiles.value;
    int turn = 0;
#pragma unroll 1
    for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x, ++turn) {
      if (Tile::kInTurn && turn % 2 != group) {
        ring.Advance(p.steps_per_split);
        continue;
      }
      int row_tile = tile;
      const int left = Peel(row_tile, p.column_tiles) * Tile::kColumns;
      const auto lane_of = [&](int slab) {
        const int top = row_tile * Tile::kRows + (Tile::kInTurn ? slab : group) * 64;
        return LaneOfSlab<T, Tile::kColumns>(top, left);
      };
      float sums[Tile::kSlabs][kSums];
#pragma unroll
      for (int slab = 0; slab < Tile::kSlabs; ++slab) lane_of(slab).Start(p, sums[slab]);
#pragma unroll
      for (auto& slab : sums) Pin(slab);
      // Without this, a group could take the other's phase of a barrier for its own.
      if (Tile::kInTurn && turn > 0) turns[group].Await((turn - 1) / 2 % 2);
      int last_stage = 0;
#pragma unroll 1
      for (int step = 0; step < p.steps_per_split; ++step, ring.Advance()) {
        filled[ring.stage].Await(ring.parity);
        BeginGroupProducts();
#pragma unroll
        for (int i = 0; i < kStepChunks / 2 * Tile::kSlabs; ++i) {
          const int slab = i % Tile::kSlabs;
          const int chunk = i / Tile::kSlabs * 2;
          const U32 rows = ring.left() + (Tile::kInTurn ? slab : group) * 64 * kStepBytes;
          GroupMultiply<T, kSums>(sums[slab], MatrixDescriptor(rows, chunk),
                                  MatrixDescriptor(ring.right(), chunk));
        }
        EndGroupProducts();
        AwaitGroupProducts<1>();
        if (step > 0 && leads) emptied[last_stage].Arrive();
        last_stage = ring.stage;
      }
      if (Tile::kInTurn && leads) turns[1 - group].Arrive();
      AwaitGroupProducts<0>();
      if (leads) emptied[last_stage].Arrive();
#pragma unroll
      for (auto& slab : sums) Pin(slab);
      // One copy of the epilogue's code serves both slabs.
#pragma unroll 1
      for (int slab = 0; slab < Tile::kSlabs; ++slab) {
        lane_of(slab).Finish(p, sums[0]);
#pragma unroll
        for (int i = 0; i < kSums; ++i) sums[0][i] = sums[Tile::kSlabs - 1][i];
      }
    }
  }
}

#endif

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_PRODUCTS_PERSISTENT_HIP_
