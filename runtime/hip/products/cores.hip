// How a block multiplies one step of its tile, from shared memory into registers.
//
// Spill() writes the sums in the order of SumOffset().
#ifndef ONNXOPT_RUNTIME_HIP_PRODUCTS_CORES_HIP_
#define ONNXOPT_RUNTIME_HIP_PRODUCTS_CORES_HIP_

#include "runtime/hip/products/loaders.hip"
#include "runtime/hip/products/matrix.hip"
#include "runtime/hip/products/sums.hip"

#ifdef ONNXOPT_DEVICE_CODE

namespace onnxopt::hip {

template <typename T, int kTileRows, int kTileColumns, int kTileThreads, bool kRoundsToTf32>
struct CoreBase {
  using Element = T;
  static constexpr int kRows = kTileRows;
  static constexpr int kColumns = kTileColumns;
  static constexpr int kThreads = kTileThreads;
  static constexpr bool kTf32 = kRoundsToTf32;
};

// Plain multiply-adds, for every GPU. The threads stand 16 abreast.
template <typename T, int kRows, int kColumns, int kThreads>
class ScalarCore : public CoreBase<T, kRows, kColumns, kThreads, false> {
  static constexpr int kAcross = 16;
  static constexpr int kDown = kThreads / kAcross;
  static constexpr int kMyRows = kRows / kDown;
  static constexpr int kMyColumns = kColumns / kAcross;
  static constexpr int kWidth = kChunkBytes / sizeof(T);

 public:
  ONNXOPT_DEVICE void Multiply(const U8* a, const U8* b) {
#pragma unroll 2
    for (int chunk = 0; chunk < kStepChunks; ++chunk) {
      Vec<Wide<T>, kWidth> right[kMyColumns];
#pragma unroll
      for (int j = 0; j < kMyColumns; ++j) right[j] = Read(b, Column(j), chunk);
#pragma unroll
      for (int i = 0; i < kMyRows; ++i) {
        const Vec<Wide<T>, kWidth> left = Read(a, Row(i), chunk);
#pragma unroll
        for (int k = 0; k < kWidth; ++k) {
#pragma unroll
          for (int j = 0; j < kMyColumns; ++j) {
            sums_[i][j] = MultiplyAdd(left.at[k], right[j].at[k], sums_[i][j]);
          }
        }
      }
    }
  }

  ONNXOPT_DEVICE void Spill(Wide<T>* to) const {
#pragma unroll
    for (int i = 0; i < kMyRows; ++i) {
#pragma unroll
      for (int j = 0; j < kMyColumns; ++j) to[SumOffset<kColumns>(Row(i), Column(j))] = sums_[i][j];
    }
  }

 private:
  static ONNXOPT_DEVICE int Row(int i) { return threadIdx.x / kAcross + i * kDown; }
  static ONNXOPT_DEVICE int Column(int j) { return threadIdx.x % kAcross + j * kAcross; }
  static ONNXOPT_DEVICE Vec<Wide<T>, kWidth> Read(const U8* tile, int row, int chunk) {
    return LoadWide<kWidth>(reinterpret_cast<const T*>(tile + ChunkOffset(row, chunk)));
  }

  Wide<T> sums_[kMyRows][kMyColumns] = {};
};

// Stores a lane's share of the fragment whose corner is at `top` and `left` in a tile of sums.
template <typename Matrix, int kColumns>
ONNXOPT_DEVICE void SpillFragment(float* to, int top, int left, const typename Matrix::Sums& sums) {
#pragma unroll
  for (int h = 0; h < Matrix::kRows; ++h) {
#pragma unroll
    for (int i = 0; i < Matrix::kColumns; i += Matrix::kRun) {
      Vec<float, Matrix::kRun> run;
#pragma unroll
      for (int j = 0; j < Matrix::kRun; ++j) run.at[j] = sums.at[h][i + j];
      StoreVec(to + SumOffset<kColumns>(top + Matrix::Row(h), left + Matrix::Column(i)), run);
    }
  }
}

// The least power of two whose square is at least `n`.
constexpr int RootOf(int n) { return n <= 1 ? 1 : 2 * RootOf((n + 3) / 4); }

// An instruction of matrix.hip. The waves take parts of the tile that are as square as can be,
// since those need the fewest loads. In a tile with too few fragments, some only help to copy.
template <typename Matrix, int kRows, int kColumns, int kThreads>
class MatrixCore
    : public CoreBase<typename Matrix::Element, kRows, kColumns, kThreads, Matrix::kTf32> {
  static constexpr int kFragments = kRows / kFragment * (kColumns / kFragment);
  static constexpr int kWaves = kThreads / kLanes < kFragments ? kThreads / kLanes : kFragments;
  // A wave's fragments.
  static constexpr int kAcross = RootOf(kFragments / kWaves);
  static constexpr int kDown = kFragments / kWaves / kAcross;
  static constexpr int kWavesAcross = kColumns / kFragment / kAcross;
  static_assert(kWavesAcross > 0 && kDown * kFragment <= kRows);

 public:
  ONNXOPT_DEVICE void Multiply(const U8* a, const U8* b) {
    if (IsIdle()) return;
#pragma unroll
    for (int load = 0; load < kStepChunks / 4; ++load) {
      typename Matrix::Operand left[kDown][2];
#pragma unroll
      for (int i = 0; i < kDown; ++i) Load<true>(left[i], a, Top(i), load);
#pragma unroll
      for (int j = 0; j < kAcross; ++j) {
        typename Matrix::Operand right[2];
        Load<false>(right, b, Left(j), load);
#pragma unroll
        for (int k = 0; k < 2; ++k) {
#pragma unroll
          for (int i = 0; i < kDown; ++i) Matrix::Multiply(sums_[i][j], left[i][k], right[k]);
        }
      }
    }
  }

  ONNXOPT_DEVICE void Spill(float* to) const {
    if (IsIdle()) return;
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
#pragma unroll
      for (int j = 0; j < kAcross; ++j) {
        SpillFragment<Matrix, kColumns>(to, Top(i), Left(j), sums_[i][j]);
      }
    }
  }

 private:
  static ONNXOPT_DEVICE bool IsIdle() {
    return kWaves * kLanes < kThreads && threadIdx.x >= kWaves * kLanes;
  }
  static ONNXOPT_DEVICE int Top(int i) {
    return (threadIdx.x / kLanes / kWavesAcross * kDown + i) * kFragment;
  }
  static ONNXOPT_DEVICE int Left(int j) {
    return (threadIdx.x / kLanes % kWavesAcross * kAcross + j) * kFragment;
  }
  template <bool kLeft>
  static ONNXOPT_DEVICE void Load(typename Matrix::Operand (&to)[2], const U8* tile, int top,
                                  int load) {
    Matrix::template LoadShared<kLeft>(to, [&](int row, int i) {
      return reinterpret_cast<const Chunk*>(tile + top * kStepBytes +
                                            ChunkOffset(row, ChunkOfLoad<kStepChunks>(load, i)));
    });
  }

  typename Matrix::Sums sums_[kDown][kAcross] = {};
};

}  // namespace onnxopt::hip

#endif  // ONNXOPT_DEVICE_CODE

#endif  // ONNXOPT_RUNTIME_HIP_PRODUCTS_CORES_HIP_
