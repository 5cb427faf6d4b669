// Vectors on their way from and to memory, with halves in pairs.
#ifndef ONNXOPT_RUNTIME_HIP_KERNELS_LOADED_HIP_
#define ONNXOPT_RUNTIME_HIP_KERNELS_LOADED_HIP_

#include "runtime/hip/kernels/prelude.hip"

#ifdef ONNXOPT_DEVICE_CODE

namespace onnxopt::hip {

// V elements as they were loaded. Held as single halves, they would be taken apart at once, and
// the thread would wait for the load there.
template <typename T, int V>
struct Loaded {
  static constexpr bool kPairs = kIsFloat<T> && sizeof(T) == 2 && V % 2 == 0;

  ONNXOPT_DEVICE void Load(const T* from) { held = *reinterpret_cast<const decltype(held)*>(from); }
  ONNXOPT_DEVICE void Gather(const T* from, Index step) {
    Vec<T, V> elements;
    if (step == 0) {
      const T element = *from;
#pragma unroll
      for (T& each : elements.at) each = element;
    } else {
#pragma unroll
      for (int i = 0; i < V; ++i) elements.at[i] = from[i * step];
    }
    held = BitCast<decltype(held)>(elements);
  }
  ONNXOPT_DEVICE Wide<T> operator[](int i) const {
    if constexpr (kPairs) {
      return Widen(T{U16(held.at[i / 2] >> i % 2 * 16)});
    } else {
      return Widen(held.at[i]);
    }
  }

  Vec<typename Choice<kPairs, U32, T>::Type, kPairs ? V / 2 : V> held = {};
};

// Two floats as the halves of a word, the first in the low one.
template <typename T>
ONNXOPT_DEVICE U32 PackPair(float low, float high) {
#ifdef ONNXOPT_AMPERE_ARITHMETIC
  U32 pair;
  if constexpr (kSame<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
#else
  return Narrow<T>(low).bits | U32(Narrow<T>(high).bits) << 16;
#endif
}

// To global memory.
template <int V, typename T>
ONNXOPT_DEVICE void StoreSums(T* to, const Wide<T>* sums) {
  if constexpr (kIsFloat<T> && sizeof(T) == 2 && V % 2 == 0) {
    Vec<U32, V / 2> pairs;
#pragma unroll
    for (int i = 0; i < V / 2; ++i) pairs.at[i] = PackPair<T>(sums[2 * i], sums[2 * i + 1]);
#ifdef __CUDA_ARCH__
    // The compiler may make four stores of it.
    if constexpr (V == 8) {
      asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(pairs.at[0]),
                   "r"(pairs.at[1]), "r"(pairs.at[2]), "r"(pairs.at[3])
                   : "memory");
    } else
#endif
      StoreVec(reinterpret_cast<U32*>(to), pairs);
  } else {
    Vec<T, V> narrow;
#pragma unroll
    for (int i = 0; i < V; ++i) narrow.at[i] = Narrow<T>(sums[i]);
    StoreVec(to, narrow);
  }
}

}  // namespace onnxopt::hip

#endif  // ONNXOPT_DEVICE_CODE

#endif  // ONNXOPT_RUNTIME_HIP_KERNELS_LOADED_HIP_
