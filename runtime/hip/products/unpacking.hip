// The loader of a right operand whose weights are packed into a few bits. They become numbers on
// their way into shared memory, so the cores multiply them as they do any others.
#ifndef ONNXOPT_RUNTIME_HIP_PRODUCTS_UNPACKING_HIP_
#define ONNXOPT_RUNTIME_HIP_PRODUCTS_UNPACKING_HIP_

#include "runtime/hip/products/loaders.hip"

#ifdef ONNXOPT_DEVICE_CODE

namespace onnxopt::hip {

// With kRuns, the levels of a chunk are neighbours in one aligned word, and share their scale.
// Otherwise each is looked up by itself.
template <int kBits, PackedWeights::Kind kKind, bool kRuns>
struct Unpacked {
  template <typename Core, int kRows>
  class Loader : ChunkCopier<Core, kRows, false> {
    using Base = ChunkCopier<Core, kRows, false>;
    using T = typename Core::Element;
    using Bits = typename BitsOf<sizeof(T)>::Type;
    static constexpr int kWidth = kChunkBytes / sizeof(T);
    static constexpr int kMask = (1 << kBits) - 1;
    using Word = typename BitsOf<kWidth * kBits / 8>::Type;

    // As they were loaded: to take them apart would be to wait for them.
    struct Loads {
      typename BitsOf<sizeof(Word) < 4 ? 4 : sizeof(Word)>::Type levels;
      U32 scale;
      U32 zero;
    };

   public:
    static constexpr bool kConstant = false;
    struct Held {
      Loads loads[kRuns ? Base::kPasses : 1];
      int first;  // Along the depth.
    };

    ONNXOPT_DEVICE Loader(const ProductParams& p, const Slab& slab)
        : w_(p.packed),
          first_row_(w_.first_column + slab.first_row),
          last_row_(w_.first_column + slab.rows - 1),
          next_((slab.first_step * kStepChunks + threadIdx.x % kStepChunks) * kWidth),
          end_(Least(slab.end_chunk * kWidth, p.run)) {}

    ONNXOPT_DEVICE void Fetch(const ProductParams&, U8*, Held& held) {
      held.first = next_;
      next_ += kStepChunks * kWidth;
      if constexpr (kRuns) {
        const int k = held.first < end_ ? held.first : 0;
#pragma unroll
        for (int pass = 0; pass < Base::kPasses; ++pass) {
          held.loads[pass] = LoadTables(k, Column(pass));
          const Index at = w_.levels.At(k, Column(pass)) / kWidth;
          held.loads[pass].levels = LoadGlobal(static_cast<const Word*>(w_.levels.data) + at);
        }
      }
    }

    ONNXOPT_DEVICE void Deliver(U8* tile, const Held& held) const {
      if constexpr (!kRuns) return DeliverEach(tile, held.first);
#pragma unroll
      for (int pass = 0; pass < (kRuns ? Base::kPasses : 0); ++pass) {
        const Loads& loads = held.loads[pass];
        float values[kWidth];
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          const float weight =
              Weight(U32(loads.levels >> Order(i) * kBits), loads, held.first, Column(pass));
          values[i] = held.first + i < end_ ? weight : 0;
        }
        Chunk chunk;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if constexpr (sizeof(T) == 2) {
            chunk.at[i] = PackPair<T>(values[2 * i], values[2 * i + 1]);
          } else {
            chunk.at[i] = BitCast<U32>(values[i]);
          }
        }
        *Base::Place(tile, pass) = Rounded<Core::kTf32>(chunk);
      }
    }

    static ONNXOPT_DEVICE bool IsPlain(const ProductParams&) { return false; }
    template <int kSteps>
    ONNXOPT_DEVICE void FetchPlain(Held (&)[kSteps]) {}

   private:
    ONNXOPT_DEVICE void DeliverEach(U8* tile, int first) const {
#pragma unroll 1
      for (int i = 0; i < Base::kPasses * kWidth; ++i) {
        const int k = first + i % kWidth;
        const int n = Column(i / kWidth);
        float value = 0;
        if (k < end_) {
          const Index at = Order(w_.levels.At(k, n));
          value = Weight(ByteOf(w_.levels, at) >> ShiftOf(at), LoadTables(k, n), k, n);
        }
        if constexpr (Core::kTf32) value = BitCast<float>(RoundToTf32(BitCast<U32>(value)));
        reinterpret_cast<T*>(Base::Place(tile, i / kWidth))[i % kWidth] = Narrow<T>(value);
      }
    }

    template <typename I>
    static ONNXOPT_DEVICE I Order(I level) {
      return kKind == PackedWeights::kCodes ? level ^ 1 : level;
    }
    static ONNXOPT_DEVICE U32 ByteOf(const PackedWeights::Table& table, Index at) {
      return LoadGlobal(static_cast<const U8*>(table.data) + U64(at) / (8 / kBits));
    }
    static ONNXOPT_DEVICE int ShiftOf(Index at) { return U32(at) % (8 / kBits) * kBits; }
    static ONNXOPT_DEVICE float Real(U32 bits) { return Widen(BitCast<T>(Bits(bits))); }

    ONNXOPT_DEVICE int Column(int pass) const {
      return Least(first_row_ + Base::Row(pass), last_row_);
    }

    ONNXOPT_DEVICE Index PlaceIn(const PackedWeights::Table& table, int k, int n) const {
      if constexpr (kRuns) {
        Peel(k, w_.run_block);
        return table.At(k, n);
      } else {
        const Index group =
            w_.groups != nullptr ? w_.groups[k] : Quotient(k + n * w_.skew, w_.block);
        Peel(n, w_.column_block);
        return table.At(group, n);
      }
    }

    ONNXOPT_DEVICE Loads LoadTables(int k, int n) const {
      const auto real = [&](const PackedWeights::Table& table) {
        return LoadGlobal(static_cast<const Bits*>(table.data) + PlaceIn(table, k, n));
      };
      Loads loads = {0, real(w_.scales), 0};
      if constexpr (kKind == PackedWeights::kRealZeros) loads.zero = real(w_.zeros);
      if constexpr (kKind == PackedWeights::kPackedZeros)
        loads.zero = ByteOf(w_.zeros, PlaceIn(w_.zeros, k, n));
      return loads;
    }

    // Of the level in the low bits of `bits`.
    ONNXOPT_DEVICE float Weight(U32 bits, const Loads& loads, int k, int n) const {
      const int level = (bits & kMask) ^ w_.sign;
      float steps = float(level - w_.default_zero);
      if constexpr (kKind == PackedWeights::kCodes) steps = LoadGlobal(w_.codes + level);
      if constexpr (kKind == PackedWeights::kRealZeros) steps = float(level) - Real(loads.zero);
      if constexpr (kKind == PackedWeights::kPackedZeros) {
        steps =
            float(level - int((loads.zero >> ShiftOf(PlaceIn(w_.zeros, k, n)) & kMask) ^ w_.sign));
      }
      return steps * Real(loads.scale);
    }

    const PackedWeights& w_;
    int first_row_;
    int last_row_;
    int next_;
    int end_;
  };
};

}  // namespace onnxopt::hip

#endif  // ONNXOPT_DEVICE_CODE

#endif  // ONNXOPT_RUNTIME_HIP_PRODUCTS_UNPACKING_HIP_
