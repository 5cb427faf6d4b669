// How a block multiplies one step of its tile, from shared memory into registers.
//
// Spill() writes the sums to rows of kColumns + kSumsPadding.
#ifndef ONNXOPT_RUNTIME_HIP_PRODUCTS_CORES_HIP_
#define ONNXOPT_RUNTIME_HIP_PRODUCTS_CORES_HIP_

#include "runtime/hip/products/loaders.hip"

#ifdef ONNXOPT_DEVICE_CODE

namespace onnxopt::hip {

template <typename T, int kTileRows, int kTileColumns, int kTileThreads, bool kTensorCores>
struct CoreBase {
  using Element = T;
  static constexpr int kRows = kTileRows;
  static constexpr int kColumns = kTileColumns;
  static constexpr int kThreads = kTileThreads;
  static constexpr int kPitch = kColumns + kSumsPadding;
  static constexpr bool kTf32 = kTensorCores && kSame<T, float>;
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
      for (int j = 0; j < kMyColumns; ++j) to[Row(i) * this->kPitch + Column(j)] = sums_[i][j];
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

#ifdef ONNXOPT_AMPERE

// One fragment of 16 rows and 8 columns, whose corner is `to`.
ONNXOPT_DEVICE void SpillFragment(float* to, int pitch, const float* sums) {
  const int lane = threadIdx.x % kLanes;
  to += lane / 4 * pitch + lane % 4 * 2;
  StoreVec(to, Vec<float, 2>{{sums[0], sums[1]}});
  StoreVec(to + 8 * pitch, Vec<float, 2>{{sums[2], sums[3]}});
}

// Tensor cores from Ampere on. Each warp takes 32 rows and half of the columns.
template <typename T, int kRows, int kColumns, int kThreads>
class WarpCore : public CoreBase<T, kRows, kColumns, kThreads, true> {
  static_assert(kThreads == 2 * kRows);
  static constexpr int kFragments = kColumns / 16;

 public:
  ONNXOPT_DEVICE void Multiply(const U8* a, const U8* b) {
    const int lane = threadIdx.x % kLanes;
#pragma unroll
    for (int chunk = 0; chunk < kStepChunks; chunk += 2) {
      U32 left[2][4];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        LoadMatrices(left[i], a + ChunkOffset(Top() + 16 * i + lane % 16, chunk + lane / 16));
      }
#pragma unroll
      for (int j = 0; j < kFragments; j += 2) {
        U32 right[4];
        LoadMatrices(right, b + ChunkOffset(Left() + 8 * j + lane / 16 * 8 + lane % 8,
                                            chunk + lane / 8 % 2));
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          WarpMultiply<T>(sums_[i][j], left[i], right[0], right[1]);
          WarpMultiply<T>(sums_[i][j + 1], left[i], right[2], right[3]);
        }
      }
    }
  }

  ONNXOPT_DEVICE void Spill(float* to) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
#pragma unroll
      for (int j = 0; j < kFragments; ++j) {
        SpillFragment(to + (Top() + 16 * i) * this->kPitch + Left() + 8 * j, this->kPitch,
                      sums_[i][j]);
      }
    }
  }

 private:
  static ONNXOPT_DEVICE int Top() { return threadIdx.x / (2 * kLanes) * 32; }
  static ONNXOPT_DEVICE int Left() { return threadIdx.x / kLanes % 2 * (kColumns / 2); }

  float sums_[2][kFragments][4] = {};
};

#endif

}  // namespace onnxopt::hip

#endif  // ONNXOPT_DEVICE_CODE

#endif  // ONNXOPT_RUNTIME_HIP_PRODUCTS_CORES_HIP_
