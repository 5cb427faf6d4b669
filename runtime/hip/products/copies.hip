// How chunks get from global to shared memory, and from one block of a cluster to another.
#ifndef ONNXOPT_RUNTIME_HIP_PRODUCTS_COPIES_HIP_
#define ONNXOPT_RUNTIME_HIP_PRODUCTS_COPIES_HIP_

#include "runtime/hip/kernels/prelude.hip"

#ifdef ONNXOPT_DEVICE_CODE

namespace onnxopt::hip {

// What one thread moves at a time.
using Chunk = Vec<U32, 4>;

#ifdef __CUDA_ARCH__
ONNXOPT_DEVICE U32 SharedAddress(const void* shared) {
  return U32(__cvta_generic_to_shared(shared));
}
#endif

// On AMD, a load that might be from shared memory holds up those that are.
template <typename T>
ONNXOPT_DEVICE T LoadGlobal(const T* from) {
#ifdef __AMDGCN__
  typedef U8 Bits __attribute__((vector_size(sizeof(T))));
  return __builtin_bit_cast(T, *(const __attribute__((address_space(1))) Bits*)from);
#else
  return *from;
#endif
}

// Matrix instructions would truncate, which shrinks every layer's result a little.
ONNXOPT_DEVICE U32 RoundToTf32(U32 bits) {
#ifdef ONNXOPT_AMPERE_ARITHMETIC
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(BitCast<float>(bits)));
  return bits;
#else
  // A NaN must stay one without its low bits.
  if ((bits & 0x7fffffffu) > 0x7f800000u) return bits | 0x400000u;
  return (bits + 0x1000u) & ~0x1fffu;
#endif
}

template <bool kTf32>
ONNXOPT_DEVICE Chunk Rounded(Chunk chunk) {
  if constexpr (kTf32) {
#pragma unroll
    for (U32& word : chunk.at) word = RoundToTf32(word);
  }
  return chunk;
}

// At most `count` elements, which need not be aligned, and then zeros.
template <typename T>
ONNXOPT_DEVICE Chunk GatherChunk(const T* from, int count) {
  Vec<T, sizeof(Chunk) / sizeof(T)> elements = {};
#pragma unroll
  for (int i = 0; i < int(sizeof(Chunk) / sizeof(T)); ++i) {
    if (i < count) elements.at[i] = from[i];
  }
  return BitCast<Chunk>(elements);
}

// A Copy is one chunk on its way. Start() reads nothing unless `valid`, and then zeros arrive. The
// chunk is in place after Deliver() and AwaitCopyGroups(), of which a GPU needs only one.
#ifdef ONNXOPT_ASYNCHRONOUS_COPIES

constexpr bool kAsynchronousCopies = true;

struct Copy {
  ONNXOPT_DEVICE void Start(Chunk* shared, const void* global, bool valid) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(SharedAddress(shared)),
                 "l"(global), "r"(valid ? 16 : 0)
                 : "memory");
  }
  // For a chunk whose neighbours will soon be wanted too.
  ONNXOPT_DEVICE void StartInRun(Chunk* shared, const void* global, bool valid) {
    asm volatile(
        "cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(SharedAddress(shared)),
        "l"(global), "r"(valid ? 16 : 0)
        : "memory");
  }
  ONNXOPT_DEVICE void StartWith(Chunk* shared, const Chunk& chunk) { *shared = chunk; }
  template <bool kTf32>
  ONNXOPT_DEVICE void Deliver(Chunk*) const {}
};

ONNXOPT_DEVICE void CloseCopyGroup() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kPending>
ONNXOPT_DEVICE void AwaitCopyGroups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}
ONNXOPT_DEVICE void PrefetchToL2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

#else

constexpr bool kAsynchronousCopies = false;

// Loading these takes fewer instructions than skipping a load, and no branch. Were they constant,
// the compiler would make the choice through scratch memory on AMD.
__device__ Chunk zeros = {};

struct Copy {
  ONNXOPT_DEVICE void Start(Chunk*, const void* global, bool valid) {
    held = LoadGlobal(valid ? static_cast<const Chunk*>(global) : &zeros);
  }
  ONNXOPT_DEVICE void StartInRun(Chunk* shared, const void* global, bool valid) {
    Start(shared, global, valid);
  }
  ONNXOPT_DEVICE void StartWith(Chunk*, const Chunk& chunk) { held = chunk; }
  template <bool kTf32>
  ONNXOPT_DEVICE void Deliver(Chunk* shared) const {
    *shared = Rounded<kTf32>(held);
  }

  Chunk held;
};

ONNXOPT_DEVICE void CloseCopyGroup() {}
template <int kPending>
ONNXOPT_DEVICE void AwaitCopyGroups() {}
ONNXOPT_DEVICE void PrefetchToL2(const void*) {}

#endif

#ifdef ONNXOPT_CLUSTERS

// A plain arrival would wait for all of this thread's traffic with global memory too.
ONNXOPT_DEVICE void ClusterReleaseShared() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
}
ONNXOPT_DEVICE void ClusterArrive() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
ONNXOPT_DEVICE void ClusterWait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// The same place in the shared memory of another block of the cluster.
template <typename T>
ONNXOPT_DEVICE const T* InBlock(const T* shared, int rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(rank));
  return shared;
}

#endif

}  // namespace onnxopt::hip

#endif  // ONNXOPT_DEVICE_CODE

#endif  // ONNXOPT_RUNTIME_HIP_PRODUCTS_COPIES_HIP_
