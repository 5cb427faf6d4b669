// TopK, by one block for each line.
//
// An element's key has its number above its place, so no two are equal. The block finds the least
// key that it wants digit by digit (radix selection), gathers those that reach it, and ranks each
// by counting. A large k takes several rounds.
#include "runtime/hip/kernels/numbers.hip"

namespace onnxopt::hip {

constexpr int kTopThreads = 512;

struct TopParams {
  Index lines;
  Divisor inner;
  int extent;
  int k;
  bool largest;
  const void* input;
  void* values;  // Either may be null.
  Index* indices;
};

#ifdef ONNXOPT_DEVICE_CODE

// Orders as the numbers do, with every NaN above them.
template <typename W>
ONNXOPT_DEVICE U32 Ordered(W x) {
  if constexpr (kIsFloat<W>) {
    const U32 bits = x == 0 ? 0 : BitCast<U32>(x);
    return x != x ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
  } else {
    return W(-1) < 0 ? U32(int(x)) ^ 1u << 31 : U32(x);
  }
}

template <typename T>
ONNXOPT_DEVICE void TopK(const TopParams& p) {
  constexpr int kRound = 1024;
  constexpr int kDigits = 256;
  __shared__ int counts[kDigits];
  __shared__ U64 chosen[kRound];
  __shared__ int found[3];  // The digit, how many of it are wanted, and how many there are.
  __shared__ int gathered;
  for (Index line = blockIdx.x; line < p.lines; line += gridDim.x) {
    Index outer = line;
    const Index inner = Peel(outer, p.inner);
    const T* input = static_cast<const T*>(p.input) + outer * p.extent * p.inner.value + inner;
    U64 most = ~U64(0);  // Larger keys went in earlier rounds.
    const auto for_keys = [&](const auto& visit) {
#pragma unroll 4
      for (int i = threadIdx.x; i < p.extent; i += kTopThreads) {
        const U32 number = Ordered(Widen(input[i * p.inner.value]));
        const U64 key = U64(p.largest ? number : ~number) << 32 | ~U32(i);
        if (key <= most) visit(key);
      }
    };
    for (int first = 0; first < p.k; first += kRound) {
      const int count = Minimum()(p.k - first, int(kRound));
      U64 least = 0;
      for (int shift = 56, wanted = count; shift >= 0; shift -= 8) {
        if (threadIdx.x < kDigits) counts[threadIdx.x] = 0;
        __syncthreads();
        if (threadIdx.x == 0) gathered = 0;
        for_keys([&](U64 key) {
          if ((key ^ least) >> shift < kDigits) atomicAdd(&counts[key >> shift & (kDigits - 1)], 1);
        });
        __syncthreads();
        if (threadIdx.x < kDigits && counts[threadIdx.x] > 0) {
          int above = 0;
          for (int digit = threadIdx.x + 1; digit < kDigits; ++digit) above += counts[digit];
          if (above < wanted && wanted <= above + counts[threadIdx.x]) {
            found[0] = threadIdx.x;
            found[1] = wanted - above;
            found[2] = counts[threadIdx.x];
          }
        }
        __syncthreads();
        least |= U64(found[0]) << shift;
        wanted = found[1];
        if (wanted == found[2]) break;
      }
      for_keys([&](U64 key) {
        if (key >= least) chosen[atomicAdd(&gathered, 1)] = key;
      });
      __syncthreads();
      for (int i = threadIdx.x; i < count; i += kTopThreads) {
        int rank = first;
        for (int j = 0; j < count; ++j) rank += chosen[j] > chosen[i];
        const Index index = ~U32(chosen[i]);
        const Index at = (outer * p.k + rank) * p.inner.value + inner;
        if (p.values != nullptr) static_cast<T*>(p.values)[at] = input[index * p.inner.value];
        if (p.indices != nullptr) p.indices[at] = index;
      }
      most = least - 1;
    }
  }
}

#endif

}  // namespace onnxopt::hip
