// What Hopper adds: products by groups of four warps, the copy engine, and its barriers.
#ifndef ONNXOPT_RUNTIME_HIP_PRODUCTS_WARP_GROUPS_HIP_
#define ONNXOPT_RUNTIME_HIP_PRODUCTS_WARP_GROUPS_HIP_

#include "runtime/hip/products/copies.hip"

namespace onnxopt::hip {

// CUDA's CUtensorMap.
struct alignas(128) TensorMap {
  U64 words[16];
};

// The hardware swizzles by address bits, so tiles start at multiples of this.
constexpr int kSwizzleAlignment = 1024;

#if defined(ONNXOPT_DEVICE_CODE) && defined(ONNXOPT_COPY_ENGINE)

ONNXOPT_DEVICE U8* SwizzledShared() {
  U8* shared = DynamicShared<U8>();
  return shared + -SharedAddress(shared) % kSwizzleAlignment;
}

ONNXOPT_DEVICE void BeginGroupProducts() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
ONNXOPT_DEVICE void EndGroupProducts() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int kPending>
ONNXOPT_DEVICE void AwaitGroupProducts() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of the sums across this point.
template <int N>
ONNXOPT_DEVICE void Pin(float (&sums)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

// After this, the tensor cores and the copy engine see what the thread wrote to shared memory.
ONNXOPT_DEVICE void PublishShared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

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
#define ONNXOPT_LIST_48 ONNXOPT_LIST_32 \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define ONNXOPT_LIST_64 ONNXOPT_LIST_48 \
  ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define ONNXOPT_LIST_96 ONNXOPT_LIST_64 \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
  ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define ONNXOPT_LIST_128 ONNXOPT_LIST_96 \
  ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
  ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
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
ONNXOPT_DEVICE void GroupMultiply(float* d, U64 a, U64 b) {
  if constexpr (N == 16) {
    ONNXOPT_WGMMA("32", "{" ONNXOPT_LIST_16 "}, %16, %17", ONNXOPT_SUMS_16(0))
  } else if constexpr (N == 32) {
    ONNXOPT_WGMMA("64", "{" ONNXOPT_LIST_32 "}, %32, %33", ONNXOPT_SUMS_16(0), ONNXOPT_SUMS_16(16))
  } else if constexpr (N == 48) {
    ONNXOPT_WGMMA("96", "{" ONNXOPT_LIST_48 "}, %48, %49", ONNXOPT_SUMS_16(0), ONNXOPT_SUMS_16(16),
                  ONNXOPT_SUMS_16(32))
  } else if constexpr (N == 96) {
    ONNXOPT_WGMMA("192", "{" ONNXOPT_LIST_96 "}, %96, %97", ONNXOPT_SUMS_16(0), ONNXOPT_SUMS_16(16),
                  ONNXOPT_SUMS_16(32), ONNXOPT_SUMS_16(48), ONNXOPT_SUMS_16(64), ONNXOPT_SUMS_16(80))
  } else if constexpr (N == 128) {
    ONNXOPT_WGMMA("256", "{" ONNXOPT_LIST_128 "}, %128, %129", ONNXOPT_SUMS_16(0),
                  ONNXOPT_SUMS_16(16), ONNXOPT_SUMS_16(32), ONNXOPT_SUMS_16(48), ONNXOPT_SUMS_16(64),
                  ONNXOPT_SUMS_16(80), ONNXOPT_SUMS_16(96), ONNXOPT_SUMS_16(112))
  } else {
    static_assert(N == 64);
    ONNXOPT_WGMMA("128", "{" ONNXOPT_LIST_64 "}, %64, %65", ONNXOPT_SUMS_16(0), ONNXOPT_SUMS_16(16),
                  ONNXOPT_SUMS_16(32), ONNXOPT_SUMS_16(48))
  }
}

// The same for 64 columns of halves, with the left operand in registers. With kTurned, the rows of
// the right one in shared memory are its depth.
#define ONNXOPT_WGMMA_HELD(type) \
  asm volatile("{ .reg .pred p; setp.eq.u32 p, 0, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32." \
               type "." type " {" ONNXOPT_LIST_32 "}, {%32, %33, %34, %35}, %36, p, 1, 1, %37; }" \
               : ONNXOPT_SUMS_16(0), ONNXOPT_SUMS_16(16) \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(kTurned)))
template <typename T, bool kTurned>
ONNXOPT_DEVICE void GroupMultiplyHeld(float* d, const U32 (&a)[4], U64 b) {
  if constexpr (kSame<T, Half>) {
    ONNXOPT_WGMMA_HELD("f16");
  } else {
    ONNXOPT_WGMMA_HELD("bf16");
  }
}
// clang-format on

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

#endif

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_PRODUCTS_WARP_GROUPS_HIP_
