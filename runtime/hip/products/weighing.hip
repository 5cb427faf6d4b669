// Attention's second product, of weights and values. The weights are a fragment of sums, and become
// an operand where they are. The values lie the wrong way round, a key to a row.
#ifndef ONNXOPT_RUNTIME_HIP_PRODUCTS_WEIGHING_HIP_
#define ONNXOPT_RUNTIME_HIP_PRODUCTS_WEIGHING_HIP_

#include "runtime/hip/products/epilogue.hip"
#include "runtime/hip/products/matrix.hip"

#ifdef ONNXOPT_DEVICE_CODE

namespace onnxopt::hip {

// The results of a fragment's queries, for values of kWidth elements in rows of kPitch chunks.
template <typename Matrix, int kWidth, int kPitch>
class WeightedSums {
  using T = typename Matrix::Element;
  using Operand = typename Matrix::Operand;
  using Sums = typename Matrix::Sums;
  static constexpr int kWords = Matrix::kWords;
  // Without a transposing load, a lane reads two neighbouring halves of a value at once. One goes
  // to a fragment of even columns, the other to one of odd columns.
#ifdef ONNXOPT_TRANSPOSING_LOADS
  static constexpr int kInterleaved = 1;
#else
  static constexpr int kInterleaved = sizeof(U32) / sizeof(T);
#endif

 public:
  // An asynchronous copy cannot round on its way.
  static constexpr bool kRoundsLoads = Matrix::kTf32 && kAsynchronousCopies;
  // A lane has kCount results of each of its rows, in runs of kRun neighbouring columns.
  static constexpr int kCount = kWidth / Matrix::kGroups;
  static constexpr int kRun = Matrix::kRun * kInterleaved;

  static ONNXOPT_DEVICE int Column(int i) { return Matrix::template Column<kRun>(i); }
  ONNXOPT_DEVICE float& At(int h, int i) {
    const int column = i / kInterleaved;
    return sums_[column / Matrix::kColumns * kInterleaved + i % kInterleaved]
        .at[h][column % Matrix::kColumns];
  }

  // For the fragment's keys, whose values start at `values`.
  ONNXOPT_DEVICE void Add(const Sums& weights, const Chunk* values) {
    if constexpr (kSame<T, float>) {
      AddFloats(weights, values);
    } else {
      AddHalves(Packed(weights), values);
    }
  }

 private:
  static ONNXOPT_DEVICE U32 Word(const Chunk* values, int key, int index) {
    const U32 word = reinterpret_cast<const U32*>(values + key * kPitch)[index];
    return kRoundsLoads ? RoundToTf32(word) : word;
  }

  ONNXOPT_DEVICE void AddFloats(const Sums& weights, const Chunk* values) {
#pragma unroll
    for (int first = 0; first < Matrix::kColumns; first += kWords) {
      const Operand left = Gather([&](int h, int w) {
        const U32 weight = BitCast<U32>(weights.at[h][first + w]);
        return Matrix::kTf32 ? RoundToTf32(weight) : weight;
      });
#pragma unroll
      for (int n = 0; n < kWidth / kFragment; ++n) {
        Matrix::Multiply(sums_[n], left, Gather([&](int h, int w) {
                           return Word(values, Matrix::Column(first + w),
                                       n * kFragment + Matrix::Row(h));
                         }));
      }
    }
  }

  // Where a lane needs all keys, it has those of the first group and then those of the second.
  static ONNXOPT_DEVICE Operand Packed(const Sums& weights) {
    constexpr int kOwn = Matrix::kColumns / 2;
    Operand left = Gather([&](int h, int w) {
      return PackPair<T>(weights.at[h][w % kOwn * 2], weights.at[h][w % kOwn * 2 + 1]);
    });
    if constexpr (Matrix::kWholeDepth) {
#pragma unroll
      for (int w = 0; w < kOwn; ++w) {
        const U32 own = left.at[0][w];
        const U32 other = ShuffleXor(own, Matrix::kGroupStep);
        left.at[0][w] = Matrix::Group() == 0 ? own : other;
        left.at[0][kOwn + w] = Matrix::Group() == 0 ? other : own;
      }
    }
    return left;
  }
  static ONNXOPT_DEVICE int PackedKey(int i) {
    return Matrix::kWholeDepth ? Matrix::Column(i % Matrix::kColumns, i / Matrix::kColumns)
                               : Matrix::Column(i);
  }

  ONNXOPT_DEVICE void AddHalves(const Operand& left, const Chunk* values) {
#pragma unroll
    for (int n = 0; n < kWidth / kFragment; n += kInterleaved) {
      if constexpr (kInterleaved == 1) {
        Operand right;
        Matrix::LoadTransposed(right, values + 2 * n, kPitch);
        Matrix::Multiply(sums_[n], left, right);
      } else {
        const auto words_of_key = [&](int second) {
          return Gather([&](int h, int w) {
            return Word(values, PackedKey(2 * w + second), n / 2 * kFragment + Matrix::Row(h));
          });
        };
        const Operand low = words_of_key(0);
        const Operand high = words_of_key(1);
        Matrix::Multiply(sums_[n], left, Gather([&](int h, int w) {
                           return (low.at[h][w] & 0xffffu) | high.at[h][w] << 16;
                         }));
        Matrix::Multiply(sums_[n + 1], left, Gather([&](int h, int w) {
                           return low.at[h][w] >> 16 | (high.at[h][w] & 0xffff0000u);
                         }));
      }
    }
  }

  template <typename WordOf>
  static ONNXOPT_DEVICE Operand Gather(const WordOf& word_of) {
    Operand operand;
#pragma unroll
    for (int i = 0; i < Matrix::kRows * kWords; ++i) {
      operand.at[i / kWords][i % kWords] = word_of(i / kWords, i % kWords);
    }
    return operand;
  }

  Sums sums_[kWidth / kFragment] = {};
};

}  // namespace onnxopt::hip

#endif  // ONNXOPT_DEVICE_CODE

#endif  // ONNXOPT_RUNTIME_HIP_PRODUCTS_WEIGHING_HIP_
