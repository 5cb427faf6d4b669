// How an operand's rows reach shared memory, one step of the depth at a time.
//
// A constructor reads no memory: it runs before AwaitEarlierKernels().
//
// Fetch() starts the next step's loads, into a Held, and Deliver() completes them once the block
// has multiplied an earlier step. Settle() runs when a thread's own asynchronous copies have
// arrived. A loader that IsPlain() can fetch several whole steps into registers with next to no
// arithmetic.
#ifndef ONNXOPT_RUNTIME_HIP_PRODUCTS_LOADERS_HIP_
#define ONNXOPT_RUNTIME_HIP_PRODUCTS_LOADERS_HIP_

#include "runtime/hip/products/copies.hip"
#include "runtime/hip/products/problem.hip"

#ifdef ONNXOPT_DEVICE_CODE

namespace onnxopt::hip {

// The swizzle puts one chunk of eight neighbouring rows into different banks.
ONNXOPT_DEVICE int ChunkOffset(int row, int chunk) {
  return row * kStepBytes + (chunk ^ (row & 7)) * kChunkBytes;
}

// The part of an operand that one block reads.
struct Slab {
  const ProductOperand& operand;
  Index offset;
  int first_row;
  int rows;  // Of the whole operand. Later ones repeat the last, and their sums are dropped.
  int first_step;
  int end_chunk;  // Of the block's share of the depth. Zeros follow.
};

// Has the compiler keep a value, which it would otherwise compute again in every step.
template <typename T>
ONNXOPT_DEVICE void Keep(T& value) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
#endif
}

// Eight neighbouring threads copy the chunks of one row.
template <typename Core, int kRows, bool kTf32>
class ChunkCopier {
 public:
  static constexpr int kRowsPerPass = Core::kThreads / kStepChunks;
  static constexpr int kPasses = kRows / kRowsPerPass;
  static_assert(kRows % kRowsPerPass == 0 && kRowsPerPass % 8 == 0);

  using Held = Copy[kPasses];

  static ONNXOPT_DEVICE void Deliver(U8* tile, const Held& held) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      held[pass].template Deliver<kTf32>(Place(tile, pass));
  }

 protected:
  template <int kSteps, typename FirstOf>
  static ONNXOPT_DEVICE void CopyPlain(Held (&held)[kSteps], const FirstOf& first_of) {
#pragma unroll
    for (int i = 0; i < kSteps * kPasses; ++i) {
      held[i / kPasses][i % kPasses].Start(nullptr,
                                           first_of(i % kPasses) + i / kPasses * kStepChunks, true);
    }
  }
  static ONNXOPT_DEVICE int Row(int pass) {
    return threadIdx.x / kStepChunks + pass * kRowsPerPass;
  }
  static ONNXOPT_DEVICE Chunk* Place(U8* tile, int pass) {
    return reinterpret_cast<Chunk*>(tile + ChunkOffset(Row(0), threadIdx.x % kStepChunks) +
                                    pass * kRowsPerPass * kStepBytes);
  }
};

// Weights that were packed at load: each row's chunks stand in order.
struct Packed {
  template <typename Core, int kRows>
  class Loader : public ChunkCopier<Core, kRows, false> {
    using Base = ChunkCopier<Core, kRows, false>;
    using T = typename Core::Element;

   public:
    static constexpr bool kConstant = true;

    ONNXOPT_DEVICE Loader(const ProductParams& p, const Slab& slab)
        : data_(reinterpret_cast<const Chunk*>(static_cast<const T*>(slab.operand.data) +
                                               slab.offset)),
          chunk_(slab.first_step * kStepChunks + threadIdx.x % kStepChunks),
          end_(slab.end_chunk),
          rows_left_(slab.rows - slab.first_row - Base::Row(0)) {
#pragma unroll
      for (int pass = 0; pass < Base::kPasses; ++pass) {
        starts_[pass] = Least(slab.first_row + Base::Row(pass), slab.rows - 1) * p.chunks;
        Keep(starts_[pass]);
      }
    }

    ONNXOPT_DEVICE void Fetch(const ProductParams& p, U8* tile, typename Base::Held& held) {
#pragma unroll
      for (int pass = 0; pass < Base::kPasses; ++pass) {
        // Were the last row repeated, all blocks would queue for its line of the cache.
        const bool valid =
            chunk_ < end_ && (!kAsynchronousCopies || pass * Base::kRowsPerPass < rows_left_);
        held[pass].Start(Base::Place(tile, pass), data_ + (starts_[pass] + chunk_), valid);
      }
      chunk_ += kStepChunks;
    }

    static ONNXOPT_DEVICE bool IsPlain(const ProductParams&) { return true; }
    template <int kSteps>
    ONNXOPT_DEVICE void FetchPlain(typename Base::Held (&held)[kSteps]) {
      Base::CopyPlain(held, [&](int pass) { return data_ + (starts_[pass] + chunk_); });
      chunk_ += kSteps * kStepChunks;
    }

    // Starts the next `steps` on their way from memory to the cache.
    ONNXOPT_DEVICE void Prefetch(const ProductParams& p, int steps) {
#pragma unroll 1
      for (int step = threadIdx.x % kStepChunks; step < steps; step += kStepChunks) {
        const int chunk = Least(chunk_ + step * kStepChunks, p.chunks - 1);
#pragma unroll
        for (const int start : starts_) PrefetchToL2(data_ + (start + chunk));
      }
    }

    ONNXOPT_DEVICE void Settle(U8*) {}

   private:
    const Chunk* data_;
    int chunk_;
    int end_;
    int rows_left_;
    int starts_[Base::kPasses];
  };
};

// A row-major matrix or a channels-last image: three axes, of which the last is contiguous whole
// chunks. The operand has fewer than 2^31 elements.
struct Contiguous {
  template <typename Core, int kRows>
  class Loader : public ChunkCopier<Core, kRows, Core::kTf32> {
    using Base = ChunkCopier<Core, kRows, Core::kTf32>;
    using T = typename Core::Element;

   public:
    ONNXOPT_DEVICE Loader(const ProductParams& p, const Slab& slab)
        : data_(static_cast<const T*>(slab.operand.data) + slab.offset), end_(slab.end_chunk) {
      const OperandAxis& y = p.a.axes[0];
      const OperandAxis& x = p.a.axes[1];
#pragma unroll
      for (int pass = 0; pass < Base::kPasses; ++pass) {
        int image = Least(slab.first_row + Base::Row(pass), slab.rows - 1);
        left_[pass] = Peel(image, x.positions) * x.stride - x.pad;
        top_[pass] = Peel(image, y.positions) * y.stride - y.pad;
        starts_[pass] = U32(image) * U32(p.a.image_step) + U32(top_[pass]) * U32(y.step) +
                        U32(left_[pass]) * U32(x.step);
        Keep(left_[pass]);
        Keep(top_[pass]);
        Keep(starts_[pass]);
      }
      chunk_ = slab.first_step * kStepChunks + threadIdx.x % kStepChunks;
    }

    ONNXOPT_DEVICE void Fetch(const ProductParams& p, U8* tile, typename Base::Held& held) {
      const OperandAxis& y = p.a.axes[0];
      const OperandAxis& x = p.a.axes[1];
      int tap = chunk_;
      const int channel = Peel(tap, p.taps[2]) * int(kChunkBytes / sizeof(T));
      const int dx = Peel(tap, p.taps[1]) * x.dilation;
      const int dy = tap * y.dilation;
      const U32 offset = U32(dy) * U32(y.step) + U32(dx) * U32(x.step) + channel;
      const U32 height = chunk_ < end_ ? y.extent : 0;
#pragma unroll
      for (int pass = 0; pass < Base::kPasses; ++pass) {
        const bool valid =
            (U32(top_[pass] + dy) < height) & (U32(left_[pass] + dx) < U32(x.extent));
        held[pass].Start(Base::Place(tile, pass), data_ + (starts_[pass] + offset), valid);
      }
      chunk_ += kStepChunks;
    }

    static ONNXOPT_DEVICE bool IsPlain(const ProductParams& p) { return p.plain_rows; }
    template <int kSteps>
    ONNXOPT_DEVICE void FetchPlain(typename Base::Held (&held)[kSteps]) {
      Base::CopyPlain(held, [&](int pass) {
        return reinterpret_cast<const Chunk*>(
            data_ + (starts_[pass] + chunk_ * U32(kChunkBytes / sizeof(T))));
      });
      chunk_ += kSteps * kStepChunks;
    }

    ONNXOPT_DEVICE void Settle(U8* tile) {
      if constexpr (Core::kTf32) {
#pragma unroll
        for (int pass = 0; pass < Base::kPasses; ++pass) {
          *Base::Place(tile, pass) = Rounded<true>(*Base::Place(tile, pass));
        }
      }
    }

   private:
    const T* data_;
    int chunk_;
    int end_;
    int top_[Base::kPasses];
    int left_[Base::kPasses];
    U32 starts_[Base::kPasses];
  };
};

template <int kBytes>
struct BitsOf {
  using Type = U64;
};
template <>
struct BitsOf<1> {
  using Type = U8;
};
template <>
struct BitsOf<2> {
  using Type = U16;
};
template <>
struct BitsOf<4> {
  using Type = U32;
};

// Any operand, element by element. Neighbouring threads take neighbouring rows, which are close in
// a row-major image and in a matrix on the right of a product. With kTransposed, the input and the
// output change places in the formula of the axes before the last. With a type Level, memory holds
// 8-bit integers, which are widened and freed of their zero point.
template <int kAxes, bool kTransposed = false, typename Level = void>
struct Gathered {
  template <typename Core, int kRows>
  class Loader {
    using T = typename Core::Element;
    static constexpr int kWidth = kChunkBytes / sizeof(T);
    static constexpr int kChunksPerPass = Core::kThreads / kRows;
    static constexpr int kPasses = kStepChunks / kChunksPerPass;
    static constexpr int kLast = kAxes - 1;
    static constexpr bool kLevels = !kSame<Level, void>;
    using Bits = typename Choice<kLevels, Level, typename BitsOf<sizeof(T)>::Type>::Type;
    // Halves wait in registers of their own: pairing them would wait for each load in turn.
    using Word = typename BitsOf<sizeof(T) < 4 ? 4 : sizeof(T)>::Type;
    static_assert(Core::kThreads % kRows == 0 && kStepChunks % kChunksPerPass == 0);

   public:
    static constexpr bool kConstant = false;
    using Held = Word[kPasses][kWidth];

    ONNXOPT_DEVICE Loader(const ProductParams& p, const Slab& slab)
        : operand_(slab.operand), chunk_(slab.first_step * kStepChunks + threadIdx.x / kRows) {
      int image = Least(slab.first_row + int(threadIdx.x % kRows), slab.rows - 1);
      if constexpr (kLevels) {
        const ZeroPoints& zeros = operand_.zeros;
        Index line = zeros.first_line + Quotient(slab.offset, zeros.depth) + image;
        if (zeros.data != nullptr)
          zero_ = static_cast<const Level*>(zeros.data) + Peel(line, zeros.count);
      }
#pragma unroll
      for (int i = kLast; i >= 0; --i) {
        const OperandAxis& axis = operand_.axes[i];
        const int position = Peel(image, axis.positions);
        origins_[i] = kTransposed ? position + axis.pad : position * axis.stride - axis.pad;
      }
      data_ = static_cast<const Bits*>(operand_.data) + slab.offset + image * operand_.image_step;
      const OperandAxis& last = operand_.axes[kLast];
      const auto taps_before = [&](int place) {
        return place > origins_[kLast] ? (place - origins_[kLast] - 1) / last.dilation + 1 : 0;
      };
      first_tap_ = taps_before(0);
      end_tap_ = Least(taps_before(last.extent), p.run);
      data_ += origins_[kLast] * last.step;
    }

    ONNXOPT_DEVICE void Fetch(const ProductParams& p, U8*, Held& held) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        Gather(p, chunk_ + pass * kChunksPerPass, held[pass]);
      }
      chunk_ += kStepChunks;
    }

    static ONNXOPT_DEVICE void Deliver(U8* tile, const Held& passes) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const Word* held = passes[pass];
        Chunk chunk;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if constexpr (sizeof(T) == 2) {
            chunk.at[i] = held[2 * i] + (held[2 * i + 1] << 16);
          } else {
            chunk.at[i] = U32(held[i * kWidth / 4] >> i % (4 / kWidth) * 32);
          }
        }
        *reinterpret_cast<Chunk*>(
            tile + ChunkOffset(threadIdx.x % kRows, threadIdx.x / kRows + pass * kChunksPerPass)) =
            Rounded<Core::kTf32>(chunk);
      }
    }

    static ONNXOPT_DEVICE bool IsPlain(const ProductParams&) { return false; }
    template <int kSteps>
    ONNXOPT_DEVICE void FetchPlain(Held (&)[kSteps]) {}
    ONNXOPT_DEVICE void Settle(U8*) {}

   private:
    ONNXOPT_DEVICE void Gather(const ProductParams& p, int chunk, Word (&values)[kWidth]) const {
#pragma unroll
      for (Word& value : values) value = 0;
      // A network's first convolution has few chunks, of few elements each.
      if (chunk >= p.chunks) return;
      bool inside = true;
      const int first = Peel(chunk, p.taps[kLast]) * kWidth;
      const Bits* from = data_;
#pragma unroll
      for (int i = kLast - 1; i >= 0; --i) {
        const OperandAxis& axis = operand_.axes[i];
        const int reach = (i == 0 ? chunk : Peel(chunk, p.taps[i])) * axis.dilation;
        int place = kTransposed ? origins_[i] - reach : origins_[i] + reach;
        if constexpr (kTransposed) {
          inside = inside && place % axis.stride == 0;
          place /= axis.stride;
        }
        inside = inside && U32(place) < U32(axis.extent);
        from += place * axis.step;
      }
      const OperandAxis& axis = operand_.axes[kLast];
      const auto below = [&](int tap) {
        return (1u << Least(tap > first ? tap - first : 0, int(kWidth))) - 1;
      };
      const U32 valid = inside ? below(end_tap_) & ~below(first_tap_) : 0;
      const Index step = axis.dilation * axis.step;
      from += first * step;
      // A word may hold two halves, if the next holds none.
      if constexpr (!kLevels && sizeof(T) <= 4) {
        if (operand_.grain == kChunkBytes) {
          const Chunk whole =
              valid != 0 ? LoadGlobal(reinterpret_cast<const Chunk*>(from)) : Chunk{};
#pragma unroll
          for (int i = 0; i < kWidth; ++i)
            values[i] = i % (kWidth / 4) == 0 ? whole.at[i * 4 / kWidth] : 0;
          return;
        }
        if (sizeof(T) == 2 && operand_.grain >= 4) {
#pragma unroll
          for (int i = 0; i < kWidth; ++i)
            values[i] = i % 2 == 0 && valid >> i & 1
                            ? LoadGlobal(reinterpret_cast<const U32*>(from + i))
                            : 0;
          return;
        }
      }
      const Word zero = kLevels && zero_ != nullptr ? Word(LoadGlobal(zero_)) : 0;
#pragma unroll
      for (int i = 0; i < kWidth; ++i, from += step) {
        if (i == 4 && p.run <= 4) break;
        values[i] = valid >> i & 1 ? Word(LoadGlobal(from)) - zero : 0;
      }
    }

    const ProductOperand& operand_;
    const Bits* data_;
    const Bits* zero_ = nullptr;
    int chunk_;
    int origins_[kAxes];
    int first_tap_;  // Those of the last axis that fall inside the operand.
    int end_tap_;
  };
};

}  // namespace onnxopt::hip

#endif  // ONNXOPT_DEVICE_CODE

#endif  // ONNXOPT_RUNTIME_HIP_PRODUCTS_LOADERS_HIP_
