// The matrix instructions, behind one interface. architectures.cc says which a GPU has.
//
// A wave adds to a fragment of 16 by 16 sums: sums[row, column] += left[row, k] right[column, k],
// where k runs over two chunks. The order of k does not matter so long as both operands agree on
// it, which lets a lane load whole chunks whatever the instruction's own layout.
#ifndef ONNXOPT_RUNTIME_HIP_PRODUCTS_MATRIX_HIP_
#define ONNXOPT_RUNTIME_HIP_PRODUCTS_MATRIX_HIP_

#include "runtime/hip/products/copies.hip"

namespace onnxopt::hip {

constexpr int kFragment = 16;

#ifdef ONNXOPT_DEVICE_CODE

// The lanes stand in kGroups groups. Each lane has the same kRows rows of the sums and of both
// operands. The groups share out the sums' columns in runs of kRun, and the operands' depth too
// unless each holds all of it (kWholeDepth).
template <typename T, int kGroupCount, int kRunLength, bool kHoldsWholeDepth = false>
struct Fragments {
  using Element = T;
  static constexpr int kGroups = kGroupCount;
  static constexpr int kRun = kRunLength;
  static constexpr bool kWholeDepth = kHoldsWholeDepth;
  static constexpr bool kTf32 = false;
  static constexpr int kGroupLanes = kLanes / kGroups;
  static constexpr int kRows = kFragment / kGroupLanes;
  static constexpr int kColumns = kFragment / kGroups;
  static constexpr int kWords = kWholeDepth ? 8 : 8 / kGroups;
  // From a lane to the one with its rows in the next group. A group is contiguous on AMD.
  static constexpr int kGroupStep = kRows == 1 ? kGroupLanes : 1;

  struct Operand {
    U32 at[kRows][kWords];
  };
  struct Sums {
    float at[kRows][kColumns];
  };

  static ONNXOPT_DEVICE int Group() { return threadIdx.x / kGroupStep % kGroups; }
  static ONNXOPT_DEVICE int Row(int h) {
    return threadIdx.x / (kRows == 1 ? 1 : kGroups) % kGroupLanes + h * kGroupLanes;
  }
  template <int kLength = kRun>
  static ONNXOPT_DEVICE int Column(int i, int group = Group()) {
    return (i / kLength * kGroups + group) * kLength + i % kLength;
  }

  // Two operands from four chunks of each row, which chunk_of(row, i) loads.
  template <typename ChunkOf>
  static ONNXOPT_DEVICE void Load(Operand (&to)[2], const ChunkOf& chunk_of) {
#pragma unroll
    for (int h = 0; h < kRows; ++h) {
#pragma unroll
      for (int i = 0; i < kWords / 2; ++i) {
        const Chunk chunk = chunk_of(Row(h), kWholeDepth ? i : i * kGroups + Group());
#pragma unroll
        for (int j = 0; j < 4; ++j)
          to[(4 * i + j) / kWords].at[h][(4 * i + j) % kWords] = chunk.at[j];
      }
    }
  }

  // The same from shared memory, where place_of(row, i) is the chunk's address. Operands that are
  // multiplied must have been loaded by the same one of the two.
  template <bool kLeft, typename PlaceOf>
  static ONNXOPT_DEVICE void LoadShared(Operand (&to)[2], const PlaceOf& place_of) {
    Load(to, [&](int row, int i) { return *place_of(row, i); });
  }

  // Combines over the lanes that have the same rows.
  template <typename Combine>
  static ONNXOPT_DEVICE float AcrossGroups(float value, Combine combine) {
#pragma unroll
    for (int i = 1; i < kGroups; i *= 2) value = combine(value, ShuffleXor(value, i * kGroupStep));
    return value;
  }
};

// Chunk i of the four that one Load() takes. In rows of eight or more they alternate with the next
// four, so that the groups read different banks of shared memory.
template <int kRowChunks>
ONNXOPT_DEVICE int ChunkOfLoad(int load, int i) {
  return kRowChunks < 8 ? i : load / 2 * 8 + 2 * i + load % 2;
}

#ifdef __CUDA_ARCH__

// From Ampere on: two instructions of 16 rows by 8 columns.
template <typename T>
struct Mma : Fragments<T, 4, 2> {
  using typename Fragments<T, 4, 2>::Operand;
  using typename Fragments<T, 4, 2>::Sums;
  static constexpr bool kTf32 = kSame<T, float>;

  static ONNXOPT_DEVICE void Multiply(Sums& sums, const Operand& left, const Operand& right) {
#define ONNXOPT_MMA(shape, type)                                                        \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                           \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"            \
      : "+f"(sums.at[0][2 * h]), "+f"(sums.at[0][2 * h + 1]), "+f"(sums.at[1][2 * h]),  \
        "+f"(sums.at[1][2 * h + 1])                                                     \
      : "r"(left.at[0][0]), "r"(left.at[1][0]), "r"(left.at[0][1]), "r"(left.at[1][1]), \
        "r"(right.at[h][0]), "r"(right.at[h][1]))
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if constexpr (kSame<T, Half>) {
        ONNXOPT_MMA("m16n8k16", "f16");
      } else if constexpr (kSame<T, BFloat>) {
        ONNXOPT_MMA("m16n8k16", "bf16");
      } else {
        ONNXOPT_MMA("m16n8k8", "tf32");
      }
    }
#undef ONNXOPT_MMA
  }

  // A left operand's registers take turns between its two rows, so whole chunks would have to be
  // shuffled. This reads the same bytes at the same rate, into the right registers.
  template <bool kLeft, typename PlaceOf>
  static ONNXOPT_DEVICE void LoadShared(Operand (&to)[2], const PlaceOf& place_of) {
    const int lane = threadIdx.x % kLanes;
    const int row = kLeft ? lane % 16 : lane / 16 * 8 + lane % 8;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      auto& at = to[i].at;
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(at[0][0]), "=r"(at[kLeft][!kLeft]), "=r"(at[!kLeft][kLeft]),
                     "=r"(at[1][1])
                   : "r"(SharedAddress(place_of(row, 2 * i + (kLeft ? lane / 16 : lane / 8 % 2))))
                   : "memory");
    }
  }

  // A right operand from 16 rows of halves whose *columns* are its rows. Needs transposing loads.
  static ONNXOPT_DEVICE void LoadTransposed(Operand& to, const Chunk* corner, int pitch) {
    const int lane = threadIdx.x % kLanes;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to.at[0][0]), "=r"(to.at[0][1]), "=r"(to.at[1][0]), "=r"(to.at[1][1])
                 : "r"(SharedAddress(corner + lane % 16 * pitch + lane / 16))
                 : "memory");
  }
};

#else

template <typename Element, typename From>
ONNXOPT_DEVICE auto AsVector(const From& from) {
  typedef Element Vector __attribute__((vector_size(sizeof(From))));
  return __builtin_bit_cast(Vector, from);
}

// AMD's instructions give a lane one column of their result, so our right operand is their first.
#define ONNXOPT_ADD_PRODUCT(builtin, Element, ...)                                        \
  sums = __builtin_bit_cast(                                                              \
      Sums, __builtin_amdgcn_##builtin(AsVector<Element>(right), AsVector<Element>(left), \
                                       AsVector<float>(sums), ##__VA_ARGS__))

// CDNA, from the MI200 on.
template <typename T>
struct Mfma : Fragments<T, 4, 4> {
  template <typename Sums, typename Operand>
  static ONNXOPT_DEVICE void Multiply(Sums& sums, const Operand& left, const Operand& right) {
    if constexpr (kSame<T, Half>) {
      ONNXOPT_ADD_PRODUCT(mfma_f32_16x16x16f16, _Float16, 0, 0, 0);
    } else if constexpr (kSame<T, BFloat>) {
      ONNXOPT_ADD_PRODUCT(mfma_f32_16x16x16bf16_1k, short, 0, 0, 0);
    } else {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        sums = __builtin_bit_cast(
            Sums, __builtin_amdgcn_mfma_f32_16x16x4f32(BitCast<float>(right.at[0][i]),
                                                       BitCast<float>(left.at[0][i]),
                                                       AsVector<float>(sums), 0, 0, 0));
      }
    }
  }
};

// CDNA 3.
template <typename T>
struct MfmaTf32 : Fragments<T, 4, 4> {
  static constexpr bool kTf32 = true;

  template <typename Sums, typename Operand>
  static ONNXOPT_DEVICE void Multiply(Sums& sums, const Operand& left, const Operand& right) {
    ONNXOPT_ADD_PRODUCT(mfma_f32_16x16x8_xf32, float, 0, 0, 0);
  }
};

// RDNA 3.
template <typename T>
struct Wmma11 : Fragments<T, 2, 1, true> {
  template <typename Sums, typename Operand>
  static ONNXOPT_DEVICE void Multiply(Sums& sums, const Operand& left, const Operand& right) {
    if constexpr (kSame<T, Half>) {
      ONNXOPT_ADD_PRODUCT(wmma_f32_16x16x16_f16_w32, _Float16);
    } else {
      ONNXOPT_ADD_PRODUCT(wmma_f32_16x16x16_bf16_w32, short);
    }
  }
};

// RDNA 4.
template <typename T>
struct Wmma12 : Fragments<T, 2, 8> {
  template <typename Sums, typename Operand>
  static ONNXOPT_DEVICE void Multiply(Sums& sums, const Operand& left, const Operand& right) {
    if constexpr (kSame<T, Half>) {
      ONNXOPT_ADD_PRODUCT(wmma_f32_16x16x16_f16_w32_gfx12, _Float16);
    } else {
      ONNXOPT_ADD_PRODUCT(wmma_f32_16x16x16_bf16_w32_gfx12, short);
    }
  }
};

#undef ONNXOPT_ADD_PRODUCT

#endif

#endif  // ONNXOPT_DEVICE_CODE

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_PRODUCTS_MATRIX_HIP_
