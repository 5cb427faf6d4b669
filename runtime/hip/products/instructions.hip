// NVIDIA's instructions for asynchronous copies and matrix products. The copies have portable
// stand-ins; the host never asks for the products where they do not exist.
#ifndef ONNXOPT_RUNTIME_HIP_PRODUCTS_INSTRUCTIONS_HIP_
#define ONNXOPT_RUNTIME_HIP_PRODUCTS_INSTRUCTIONS_HIP_

#include "runtime/hip/kernels/prelude.hip"

#ifdef ONNXOPT_DEVICE_CODE

namespace onnxopt::hip {

using Chunk = Vec<U32, 4>;  // What one thread moves at a time.

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
#define ONNXOPT_AMPERE

ONNXOPT_DEVICE U32 SharedAddress(const void* shared) {
  return U32(__cvta_generic_to_shared(shared));
}

// Writes zeros, and reads nothing, unless `valid`.
ONNXOPT_DEVICE void CopyChunkAsync(void* shared, const void* global, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(SharedAddress(shared)),
               "l"(global), "r"(valid ? 16 : 0)
               : "memory");
}
ONNXOPT_DEVICE void CloseCopyGroup() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kPending>
ONNXOPT_DEVICE void AwaitCopyGroups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}
ONNXOPT_DEVICE void PrefetchToL2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// Tensor cores would truncate, which shrinks every layer's result a little.
ONNXOPT_DEVICE U32 RoundToTf32(U32 bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(BitCast<float>(bits)));
  return bits;
}

// Four matrices of eight chunks. Lane i names row i % 8 of matrix i / 8.
ONNXOPT_DEVICE void LoadMatrices(U32 (&to)[4], const void* shared) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(SharedAddress(shared))
               : "memory");
}
ONNXOPT_DEVICE void LoadMatricesTransposed(U32 (&to)[4], const void* shared) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(SharedAddress(shared))
               : "memory");
}

// A warp adds 16 rows times 8 columns, over two chunks of depth. Lane i holds rows i / 4 and
// i / 4 + 8 of the sums, at columns 2 (i % 4) and the next.
template <typename T>
ONNXOPT_DEVICE void WarpMultiply(float (&sums)[4], const U32 (&a)[4], U32 b0, U32 b1) {
#define ONNXOPT_MMA(shape, type)                                             \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kSame<T, Half>) {
    ONNXOPT_MMA("m16n8k16", "f16");
  } else if constexpr (kSame<T, BFloat>) {
    ONNXOPT_MMA("m16n8k16", "bf16");
  } else {
    ONNXOPT_MMA("m16n8k8", "tf32");
  }
#undef ONNXOPT_MMA
}

#else

ONNXOPT_DEVICE void CloseCopyGroup() {}
template <int kPending>
ONNXOPT_DEVICE void AwaitCopyGroups() {}
ONNXOPT_DEVICE void PrefetchToL2(const void*) {}
ONNXOPT_DEVICE U32 RoundToTf32(U32 bits) { return bits; }

#endif

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
#define ONNXOPT_CLUSTERS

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

#endif  // ONNXOPT_RUNTIME_HIP_PRODUCTS_INSTRUCTIONS_HIP_
