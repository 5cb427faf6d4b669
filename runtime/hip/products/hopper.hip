// Products on Hopper. Its copy engine brings whole tiles, unfolding a convolution's input on the
// way, and its tensor cores read them from shared memory. One thread starts the copies, so a step
// costs the others a dozen instructions: that, more than bandwidth, decides small products.
#ifndef ONNXOPT_RUNTIME_HIP_PRODUCTS_HOPPER_HIP_
#define ONNXOPT_RUNTIME_HIP_PRODUCTS_HOPPER_HIP_

#include "runtime/hip/products/cores.hip"
#include "runtime/hip/products/tile_writer.hip"

namespace onnxopt::hip {

// CUDA's CUtensorMap.
struct alignas(128) TensorMap {
  U64 words[16];
};

struct MappedParams {
  TensorMap a;
  TensorMap b;
  int stages;
  bool unfolds;  // `a` is an image, not a matrix.
  ProductParams product;
};

// The hardware swizzles by address bits, so tiles start at multiples of this.
constexpr int kSwizzleAlignment = 1024;
constexpr int kMaxStages = 16;

#if defined(ONNXOPT_DEVICE_CODE) && defined(ONNXOPT_COPY_ENGINE)

// Rows of 128 bytes with the 128-byte swizzle, in groups of eight that are 1,024 bytes apart.
ONNXOPT_DEVICE U64 MatrixDescriptor(U32 shared, int chunk) {
  return U64(((shared & 0x3ffffu) >> 4 | 1u << 16) + chunk) | U64(64) << 32 | U64(1) << 62;
}

// clang-format off
#define ONNXOPT_SUMS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define ONNXOPT_SUMS_16(i) \
  ONNXOPT_SUMS_4(i), ONNXOPT_SUMS_4(i + 4), ONNXOPT_SUMS_4(i + 8), ONNXOPT_SUMS_4(i + 12)
#define ONNXOPT_LIST_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define ONNXOPT_LIST_32 ONNXOPT_LIST_16 \
  ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define ONNXOPT_LIST_64 ONNXOPT_LIST_32 \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
  ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define ONNXOPT_WGMMA_AS(shape, type, operands, options, ...) \
  asm volatile("{ .reg .pred p; setp.eq.u32 p, 0, 0; wgmma.mma_async.sync.aligned." shape ".f32." \
               type "." type " " operands ", p, " options "; }" : __VA_ARGS__ : "l"(a), "l"(b))
#define ONNXOPT_WGMMA(n, operands, ...) \
  if constexpr (kSame<T, Half>) { \
    ONNXOPT_WGMMA_AS("m64n" n "k16", "f16", operands, "1, 1, 0, 0", __VA_ARGS__); \
  } else if constexpr (kSame<T, BFloat>) { \
    ONNXOPT_WGMMA_AS("m64n" n "k16", "bf16", operands, "1, 1, 0, 0", __VA_ARGS__); \
  } else { \
    ONNXOPT_WGMMA_AS("m64n" n "k8", "tf32", operands, "1, 1", __VA_ARGS__); \
  }

// Four warps start to add 64 rows times 2 N columns, over two chunks of depth. Each warp holds 16
// rows, as in Mma, eight columns after another.
template <typename T, int N>
ONNXOPT_DEVICE void GroupMultiply(float (&d)[N], U64 a, U64 b) {
  if constexpr (N == 16) {
    ONNXOPT_WGMMA("32", "{" ONNXOPT_LIST_16 "}, %16, %17", ONNXOPT_SUMS_16(0))
  } else if constexpr (N == 32) {
    ONNXOPT_WGMMA("64", "{" ONNXOPT_LIST_32 "}, %32, %33", ONNXOPT_SUMS_16(0), ONNXOPT_SUMS_16(16))
  } else {
    static_assert(N == 64);
    ONNXOPT_WGMMA("128", "{" ONNXOPT_LIST_64 "}, %64, %65", ONNXOPT_SUMS_16(0), ONNXOPT_SUMS_16(16),
                  ONNXOPT_SUMS_16(32), ONNXOPT_SUMS_16(48))
  }
}
// clang-format on

// Four warps take 64 rows.
template <typename T, int kRows, int kColumns, int kThreads>
class GroupCore : public CoreBase<T, kRows, kColumns, kThreads, kSame<T, float>> {
  static_assert(kThreads == 2 * kRows);

 public:
  ONNXOPT_DEVICE void Start(U32 a, U32 b) {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int chunk = 0; chunk < kStepChunks; chunk += 2) {
      GroupMultiply<T>(sums_, MatrixDescriptor(a, chunk), MatrixDescriptor(b, chunk));
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  template <int kPending>
  static ONNXOPT_DEVICE void Await() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  }

  // Keeps the compiler from moving a use of the sums across this point.
  ONNXOPT_DEVICE void PinSums() {
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) asm volatile("" : "+f"(sums_[i])::"memory");
  }

  ONNXOPT_DEVICE void Spill(float* to) const {
#pragma unroll
    for (int j = 0; j < kColumns / kFragment; ++j) {
      const float* d = sums_ + 8 * j;
      SpillFragment<Mma<T>, kColumns>(to, threadIdx.x / kLanes * kFragment, j * kFragment,
                                      {{{d[0], d[1], d[4], d[5]}, {d[2], d[3], d[6], d[7]}}});
    }
  }

 private:
  float sums_[kColumns / 2] = {};
};

// A phase ends when all arrivals, and all the bytes that they announced, have come.
class Barrier {
 public:
  ONNXOPT_DEVICE void Init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }
  ONNXOPT_DEVICE void Arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  ONNXOPT_DEVICE void Announce(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }
  ONNXOPT_DEVICE void Await(U32 parity) {
    asm volatile(
        "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; "
        "@!p bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }
  ONNXOPT_DEVICE U32 address() const { return SharedAddress(&word_); }

 private:
  U64 word_;
};

// True in one lane of the warp, and always in the same.
ONNXOPT_DEVICE bool IsElected() {
  U32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

ONNXOPT_DEVICE void CopyTile(U32 to, const TensorMap& map, int depth, int row, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%3, %4}], [%2];" ::"r"(to),
      "l"(&map), "r"(barrier.address()), "r"(depth), "r"(row)
      : "memory");
}

// The stages in shared memory, and a place in their ring.
template <typename Core>
struct Ring {
  static constexpr int kLeftBytes = Core::kRows * kStepBytes;
  static constexpr int kStageBytes = kLeftBytes + Core::kColumns * kStepBytes;

  ONNXOPT_DEVICE U32 left() const { return start + stage * kStageBytes; }
  ONNXOPT_DEVICE U32 right() const { return left() + kLeftBytes; }
  ONNXOPT_DEVICE void Advance() {
    if (++stage == stages) {
      stage = 0;
      parity ^= 1;
    }
  }

  U32 start;
  int stages;
  Barrier* filled;
  Barrier* emptied;
  int stage = 0;
  U32 parity = 0;
};

// Run by one thread.
template <typename Core>
ONNXOPT_DEVICE void CopyTiles(const MappedParams& params, const TilePlace<Core>& place,
                              Ring<Core> ring) {
  constexpr int kDepth = kStepBytes / sizeof(typename Core::Element);
  const ProductParams& p = params.product;
  const auto copy_right = [&](int step, const Ring<Core>& at) {
    at.filled[at.stage].Announce(at.kStageBytes);
    CopyTile(at.right(), params.b, (place.first_step + step) * kDepth, place.left,
             at.filled[at.stage]);
  };

  // The weights are on their way while the kernel before this one still runs.
  asm volatile("prefetch.tensormap [%0];" ::"l"(&params.a));
  Ring<Core> early = ring;
#pragma unroll 1
  for (int step = 0; step < Least(place.steps, ring.stages); ++step, early.Advance()) {
    copy_right(step, early);
  }
#pragma unroll 1
  for (int step = ring.stages; step < place.steps && p.prefetches && place.top == 0; ++step) {
    asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&params.b),
                 "r"((place.first_step + step) * kDepth), "r"(place.left));
  }

  const OperandAxis& down = p.a.axes[0];
  const OperandAxis& across = p.a.axes[1];
  int image = place.top;
  const int x = Peel(image, across.positions) * across.stride - across.pad;
  const int y = Peel(image, down.positions) * down.stride - down.pad;
  int tap = place.first_step * kStepChunks;
  int channel = Peel(tap, p.taps[2]) / kStepChunks * kDepth;
  int dx = Peel(tap, p.taps[1]) * across.dilation;
  int dy = tap * down.dilation;
  AwaitEarlierKernels();
#pragma unroll 1
  for (int step = 0; step < place.steps; ++step, ring.Advance()) {
    if (step >= ring.stages) {
      ring.emptied[ring.stage].Await(ring.parity ^ 1);
      copy_right(step, ring);
    }
    Barrier& filled = ring.filled[ring.stage];
    if (params.unfolds) {
      asm volatile(
          "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes "
          "[%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(ring.left()),
          "l"(&params.a), "r"(filled.address()), "r"(channel), "r"(x), "r"(y), "r"(image),
          "h"(U16(dx)), "h"(U16(dy))
          : "memory");
    } else {
      CopyTile(ring.left(), params.a, channel, place.top, filled);
    }
    if ((channel += kDepth) < p.run) continue;
    channel = 0;
    if ((dx += across.dilation) < p.taps[1].value * across.dilation) continue;
    dx = 0;
    dy += down.dilation;
  }
}

// The block has one warp more than the core, which starts the copies and then ends.
template <typename Core>
ONNXOPT_DEVICE void MultiplyMapped(const MappedParams& params) {
  constexpr int kWarps = Core::kThreads / kLanes;
  __shared__ Barrier filled[kMaxStages];
  __shared__ Barrier emptied[kMaxStages];
  if (threadIdx.x < kMaxStages) {
    filled[threadIdx.x].Init(1);
    emptied[threadIdx.x].Init(kWarps);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  const ProductParams& p = params.product;
  U8* shared = DynamicShared<U8>();
  shared += -SharedAddress(shared) % kSwizzleAlignment;
  Ring<Core> ring = {SharedAddress(shared), params.stages, filled, emptied};
  const TilePlace<Core> place(p);
  // The shuffle tells the compiler that a warp agrees on it.
  const int warp = __shfl_sync(0xffffffffu, threadIdx.x / kLanes, 0);
  __syncthreads();
  if (warp == kWarps) {
    if (IsElected()) CopyTiles(params, place, ring);
    return;
  }

  TileWriter<Core> writer(p, place);
  AwaitEarlierKernels();
  writer.Prefetch();
  Core core;
  core.PinSums();
  int last_stage = 0;
#pragma unroll 1
  for (int step = 0; step < place.steps; ++step, ring.Advance()) {
    filled[ring.stage].Await(ring.parity);
    core.Start(ring.left() + warp / 4 * 64 * kStepBytes, ring.right());
    Core::template Await<1>();
    if (step > 0 && threadIdx.x % kLanes == 0) emptied[last_stage].Arrive();
    last_stage = ring.stage;
  }
  Core::template Await<0>();
  core.PinSums();
  FinishTile(p, core, writer, shared);
}

#endif

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_PRODUCTS_HOPPER_HIP_
