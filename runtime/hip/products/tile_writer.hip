// From a tile's sums in registers to the result.
//
// The sums pass through shared memory, so that the epilogue reads and writes whole chunks. A
// problem with few tiles splits its depth over gridDim.z blocks, which add their sums in a fixed
// order, each for some of the rows.
#ifndef ONNXOPT_RUNTIME_HIP_PRODUCTS_TILE_WRITER_HIP_
#define ONNXOPT_RUNTIME_HIP_PRODUCTS_TILE_WRITER_HIP_

#include "runtime/hip/products/sums.hip"

#ifdef ONNXOPT_DEVICE_CODE

namespace onnxopt::hip {

// The tile of this block, and its share of the depth.
template <typename Core>
struct TilePlace {
  explicit ONNXOPT_DEVICE TilePlace(const ProductParams& p) {
    int batch = blockIdx.x;
    left = Peel(batch, p.column_tiles) * Core::kColumns;
    top = Peel(batch, p.row_tiles) * Core::kRows;
    first_step = blockIdx.z * p.steps_per_split;
    steps = Least(p.steps_per_split, (p.chunks + kStepChunks - 1) / kStepChunks - first_step);
    end_chunk = Least(p.chunks, (first_step + steps) * kStepChunks);
    at = OffsetsOf(p, batch);
  }

  int left;
  int top;
  int first_step;
  int steps;
  int end_chunk;
  BatchOffsets at;
};

// The rows of its tile that a block finishes, and their way to memory.
template <typename Core>
class TileWriter {
  using T = typename Core::Element;
  using Sum = Wide<T>;
  static constexpr int kWidth = kChunkBytes / sizeof(T);
  static constexpr int kAcross = Core::kColumns / kWidth;
  static constexpr int kRowsPerPass = Core::kThreads / kAcross;
  static constexpr int kPasses = (Core::kRows + kRowsPerPass - 1) / kRowsPerPass;
  // Passes whose residuals are in flight together.
  static constexpr int kBurst = kPasses < 4 ? kPasses : 4;

 public:
  ONNXOPT_DEVICE TileWriter(const ProductParams& p, const TilePlace<Core>& place)
      : p_(p), at_(place.at), top_(place.top), left_(place.left) {
    const int share = (Core::kRows + gridDim.z - 1) / gridDim.z;
    begin_ = blockIdx.z * share;
    end_ = Least(Least(begin_ + share, int(Core::kRows)), p.rows - top_);
  }

  // Called before the products, so that these loads cost no time.
  ONNXOPT_DEVICE void Prefetch() {
    if (!p_.vector_stores || Column() >= p_.columns) return;
    bias_ = LoadFrom<T, kWidth>(p_.epilogue.bias, at_.bias + Column());
    LoadResiduals(begin_ + threadIdx.x / kAcross);
  }

  // Adds up this block's rows of every split's sums, which start at `sums_of(split)`.
  template <typename SumsOf>
  ONNXOPT_DEVICE void AddSplits(Sum* sums, const SumsOf& sums_of) const {
    constexpr int kCount = kChunkBytes / sizeof(Sum);
    constexpr int kPerRow = Core::kColumns / kCount;
#pragma unroll 1
    for (int i = begin_ * kPerRow + threadIdx.x; i < end_ * kPerRow; i += Core::kThreads) {
      const int offset = i / kPerRow * kSumsPitch<Core::kColumns> + i % kPerRow * kCount;
      Vec<Sum, kCount> parts[kMaxSplits] = {};
#pragma unroll
      for (int split = 0; split < kMaxSplits; ++split) {
        if (split < int(gridDim.z)) parts[split] = LoadVec<kCount>(sums_of(split) + offset);
      }
#pragma unroll
      for (int j = kCount; j < kMaxSplits * kCount; ++j) {
        parts[0].at[j % kCount] += parts[j / kCount].at[j % kCount];
      }
      StoreVec(sums + offset, parts[0]);
    }
  }

  ONNXOPT_DEVICE void Write(const Sum* sums) {
    if (!p_.vector_stores) return WriteElements(sums);
    if (Column() >= p_.columns) return;
    const Segment& segment = SegmentOf(p_, Column());
    T* out = static_cast<T*>(segment.out.data) + at_.out + (Column() - segment.begin);
    const Index image_step = segment.out.image;
    const Index row_step = segment.out.row;
#pragma unroll 1
    for (int first = begin_ + threadIdx.x / kAcross; first < end_; first += kBurst * kRowsPerPass) {
#pragma unroll
      for (int i = 0; i < kBurst; ++i) {
        const int row = first + i * kRowsPerPass;
        if (row >= end_) return;
        Vec<Sum, kWidth> values =
            LoadVec<kWidth>(sums + SumOffset<Core::kColumns>(row, Column() - left_));
        ApplyEpilogue(p_.epilogue, bias_, residuals_ + i, values.at);
        int image = top_ + row;
        const int pixel = Peel(image, p_.pixels);
        StoreSums<kWidth>(out + image * image_step + pixel * row_step, values.at);
      }
      if constexpr (kBurst < kPasses) LoadResiduals(first + kBurst * kRowsPerPass);
    }
  }

 private:
  ONNXOPT_DEVICE int Column() const { return left_ + threadIdx.x % kAcross * kWidth; }

  ONNXOPT_DEVICE void LoadResiduals(int first) {
    const Plane& plane = p_.epilogue.residual;
    if (plane.data == nullptr) return;
    const T* column = static_cast<const T*>(plane.data) + at_.residual + Column();
#pragma unroll
    for (int i = 0; i < kBurst; ++i) {
      const int row = first + i * kRowsPerPass;
      if (row < end_) residuals_[i].Load(column + (top_ + row) * plane.row);
    }
  }

  // Neighbouring threads take whichever neighbours are close in the result.
  ONNXOPT_DEVICE void WriteElements(const Sum* sums) const {
    const bool along_rows = p_.segments[0].out.column != 1;
#pragma unroll 1
    for (int i = threadIdx.x; i < Core::kRows * Core::kColumns; i += Core::kThreads) {
      const int row = along_rows ? i % Core::kRows : i / Core::kColumns;
      const int column = along_rows ? i / Core::kRows : i % Core::kColumns;
      if (row >= begin_ && row < end_ && left_ + column < p_.columns) {
        FinishElement<T>(p_, at_, top_ + row, left_ + column,
                         sums[SumOffset<Core::kColumns>(row, column)]);
      }
    }
  }

  const ProductParams& p_;
  const BatchOffsets& at_;
  int top_;
  int left_;
  int begin_;
  int end_;
  Loaded<T, kWidth> bias_;
  Loaded<T, kWidth> residuals_[kBurst];
};

// Overwrites the operands' tiles in `shared`.
template <typename Core>
ONNXOPT_DEVICE void FinishTile(const ProductParams& p, const Core& core, TileWriter<Core>& writer,
                               U8* shared) {
  using Sum = Wide<typename Core::Element>;
  constexpr int kTileSums = Core::kRows * kSumsPitch<Core::kColumns>;
  Sum* const sums = reinterpret_cast<Sum*>(shared);
  Sum* const partials = static_cast<Sum*>(p.partials) + Index(blockIdx.x) * gridDim.z * kTileSums;
  if (p.gathering == Gathering::kSpill) return core.Spill(partials + blockIdx.z * kTileSums);
  __syncthreads();
  if (p.gathering == Gathering::kFromSpill) {
    writer.AddSplits(sums, [&](int split) { return partials + split * kTileSums; });
  } else {
    core.Spill(sums);
  }
#ifdef ONNXOPT_CLUSTERS
  if (p.gathering == Gathering::kCluster) {
    ClusterReleaseShared();
    ClusterArrive();
    ClusterWait();
    writer.AddSplits(sums, [&](int split) { return InBlock(sums, split); });
    ClusterArrive();
  }
#endif
  __syncthreads();
  writer.Write(sums);
#ifdef ONNXOPT_CLUSTERS
  // A block's shared memory must last until the others have read it.
  if (p.gathering == Gathering::kCluster) ClusterWait();
#endif
}

}  // namespace onnxopt::hip

#endif  // ONNXOPT_DEVICE_CODE

#endif  // ONNXOPT_RUNTIME_HIP_PRODUCTS_TILE_WRITER_HIP_
