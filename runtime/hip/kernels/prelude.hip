// What all device code shares. It includes no toolkit header, so none is needed at run time.
//
// The host includes .hip files too, for their parameter structs. Only the run-time compiler defines
// ONNXOPT_DEVICE_CODE, and with it the macros of architectures.cc.
#ifndef ONNXOPT_RUNTIME_HIP_KERNELS_PRELUDE_HIP_
#define ONNXOPT_RUNTIME_HIP_KERNELS_PRELUDE_HIP_

namespace onnxopt::hip {

using I8 = signed char;
using U8 = unsigned char;
using U16 = unsigned short;
using U32 = unsigned int;
using U64 = unsigned long long;
using Index = long long;

// Division of numbers from 0 to 2^63 - 1 as a multiplication and a shift (Granlund and Montgomery,
// "Division by invariant integers using multiplication", 1994).
struct Divisor {
  Index value;
  U64 multiplier;
  int shift;
};

// Where a kernel fails the run: `code` stands for an index out of range, and its negative for an
// integer division by zero.
struct Fault {
  int* flag;
  int code;
};

#ifndef ONNXOPT_DEVICE_CODE

inline Divisor MakeDivisor(Index value) {
  if (value <= 1) return {value, 0, 0};
  const int shift = 64 - __builtin_clzll(value - 1);
  const __uint128_t excess = (__uint128_t{1} << shift) - value;
  return {value, static_cast<U64>((excess << 64) / value + 1), shift};
}

#else

#define ONNXOPT_DEVICE __device__ inline __attribute__((always_inline))

// The threads of a wave, which exchange values by shuffles.
constexpr int kLanes = ONNXOPT_LANES;

// The head of an entry point. The emulated GPU brings its own.
#ifdef __CUDA_ARCH__
#define ONNXOPT_KERNEL(name, Params, threads, blocks)           \
  extern "C" __global__ void __launch_bounds__(threads, blocks) \
      name(const __grid_constant__ Params params)
#elif !defined(ONNXOPT_KERNEL)
// Room for two waves on each SIMD unit keeps a matrix instruction's sums in ordinary registers.
#define ONNXOPT_KERNEL(name, Params, threads, blocks) \
  extern "C" __global__ void __launch_bounds__(threads, 2) name(const Params params)
#endif

// Gives each number below `count` to one thread of the grid.
#define ONNXOPT_FOR_EACH(i, count)                                          \
  for (Index i = Index(blockIdx.x) * blockDim.x + threadIdx.x; i < (count); \
       i += Index(gridDim.x) * blockDim.x)

ONNXOPT_DEVICE void LetNextKernelStart() {
#ifdef ONNXOPT_DEPENDENT_LAUNCH
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// From Hopper on, a kernel is launched while the one before it still runs, and waits here for that
// one's results. It then lets the next one be launched. Memory that other kernels write must not be
// read through __restrict__ or __ldg(), which would let the compiler move the read above the wait.
ONNXOPT_DEVICE void AwaitEarlierKernels() {
#ifdef ONNXOPT_DEPENDENT_LAUNCH
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  LetNextKernelStart();
}

// The kernel's parameters again. What is read through the result is read no earlier than here.
// AMD's compiler otherwise loads every field at the start, and runs out of scalar registers.
template <typename Params>
ONNXOPT_DEVICE const Params& Reread(const Params& params) {
#ifdef __AMDGCN__
  auto* place =
      (const __attribute__((address_space(4))) Params*)__builtin_amdgcn_kernarg_segment_ptr();
  asm volatile("" : "+s"(place));
  return *(const Params*)place;
#else
  return params;
#endif
}

template <typename T>
ONNXOPT_DEVICE T* DynamicShared() {
  extern __shared__ __attribute__((aligned(128))) U8 dynamic_shared[];
  return reinterpret_cast<T*>(dynamic_shared);
}

ONNXOPT_DEVICE Index Quotient(Index n, const Divisor& d) {
  return Index((__umul64hi(U64(n), d.multiplier) + U64(n)) >> d.shift);
}

// Takes the innermost coordinate off a linear position: returns n % d and leaves n / d in `n`.
ONNXOPT_DEVICE Index Peel(Index& n, const Divisor& d) {
  const Index quotient = Quotient(n, d);
  const Index remainder = n - quotient * d.value;
  n = quotient;
  return remainder;
}

ONNXOPT_DEVICE void Raise(const Fault& fault) { *fault.flag = fault.code; }
ONNXOPT_DEVICE void RaiseDivisionByZero(const Fault& fault) {
  if (fault.flag != nullptr) *fault.flag = -fault.code;
}

template <typename A, typename B>
constexpr bool kSame = false;
template <typename A>
constexpr bool kSame<A, A> = true;

template <bool kFirst, typename First, typename Second>
struct Choice {
  using Type = Second;
};
template <typename First, typename Second>
struct Choice<true, First, Second> {
  using Type = First;
};

template <typename To, typename From>
ONNXOPT_DEVICE To BitCast(From from) {
  union {
    From from;
    To to;
  } both = {from};
  return both.to;
}

// Storage types. Arithmetic on them is done in float.
struct Half {
  U16 bits;
};
struct BFloat {
  U16 bits;
};

template <typename T>
ONNXOPT_DEVICE T Widen(T x) {
  return x;
}
ONNXOPT_DEVICE float Widen(BFloat x) { return BitCast<float>(U32(x.bits) << 16); }
ONNXOPT_DEVICE float Widen(Half x) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
#else
  return float(BitCast<_Float16>(x.bits));
#endif
}

template <typename T>
struct WideOf {
  using Type = T;
};
template <>
struct WideOf<Half> {
  using Type = float;
};
template <>
struct WideOf<BFloat> {
  using Type = float;
};
// The type in which arithmetic on T is done.
template <typename T>
using Wide = typename WideOf<T>::Type;
template <typename T>
constexpr bool kIsFloat = kSame<Wide<T>, float> || kSame<T, double>;

// Converts any arithmetic type to T. Floating-point results are rounded to the nearest even.
template <typename T, typename From>
ONNXOPT_DEVICE T Narrow(From x) {
  if constexpr (kSame<T, Half>) {
#ifdef __CUDA_ARCH__
    Half narrow;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(float(x)));
    return narrow;
#else
    return Half{BitCast<U16>(_Float16(float(x)))};
#endif
  } else if constexpr (kSame<T, BFloat>) {
    const U32 bits = BitCast<U32>(float(x));
    const bool is_nan = (bits & 0x7fffffffu) > 0x7f800000u;
    return BFloat{U16(is_nan ? (bits >> 16) | 0x40u : (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16)};
  } else {
    return T(x);
  }
}

// What `x` would be after a store as T and a load.
template <typename T, typename From>
ONNXOPT_DEVICE Wide<T> RoundTo(From x) {
  return Widen(Narrow<T>(x));
}

ONNXOPT_DEVICE float Infinity() { return BitCast<float>(0x7f800000u); }

// N elements that move in as few accesses as their size allows. N is a power of two.
template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vec {
  T at[N];
};

template <int N, typename T>
ONNXOPT_DEVICE Vec<T, N> LoadVec(const T* from) {
  return *reinterpret_cast<const Vec<T, N>*>(from);
}

template <int N, typename T>
ONNXOPT_DEVICE void StoreVec(T* to, const Vec<T, N>& values) {
  *reinterpret_cast<Vec<T, N>*>(to) = values;
}

template <int N, typename T>
ONNXOPT_DEVICE Vec<Wide<T>, N> LoadWide(const T* from) {
  const Vec<T, N> narrow = LoadVec<N>(from);
  Vec<Wide<T>, N> wide;
#pragma unroll
  for (int i = 0; i < N; ++i) wide.at[i] = Widen(narrow.at[i]);
  return wide;
}

template <int N, typename T, typename From>
ONNXOPT_DEVICE void StoreNarrow(T* to, const Vec<From, N>& wide) {
  Vec<T, N> narrow;
#pragma unroll
  for (int i = 0; i < N; ++i) narrow.at[i] = Narrow<T>(wide.at[i]);
  StoreVec<N>(to, narrow);
}

// As __syncthreads(), for the lanes of one wave.
ONNXOPT_DEVICE void SyncLanes() {
#ifdef __AMDGCN__
  __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "wavefront");
  __builtin_amdgcn_wave_barrier();
#else
  __syncwarp();
#endif
}

// The value of the lane whose number differs by `mask`. All kLanes lanes must call it.
template <typename T>
ONNXOPT_DEVICE T ShuffleXor(T value, int mask) {
  union {
    int words[(sizeof(T) + 3) / 4];
    T value;
  } both = {};
  both.value = value;
#pragma unroll
  for (int& word : both.words) {
#ifdef __CUDA_ARCH__
    word = __shfl_xor_sync(0xffffffffu, word, mask);
#else
    word = __shfl_xor(word, mask, kLanes);
#endif
  }
  return both.value;
}

// Integers wrap, which C++ promises only of unsigned types that are not promoted to int. So sums,
// differences and products of elements go through this.
template <typename T>
ONNXOPT_DEVICE auto Wrapping(T x) {
  if constexpr (kIsFloat<T>) {
    return x;
  } else if constexpr (sizeof(T) == 8) {
    return U64(x);
  } else {
    U32 word = U32(x);
#ifdef __CUDA_ARCH__
    // Keeps NVRTC from making a 16-bit abs instruction of a negation, after which -32768 is
    // positive.
    if constexpr (sizeof(T) < 4) asm("" : "+r"(word));
#endif
    return word;
  }
}

// The way back from Wrapping(), and any other conversion.
template <typename T, typename From>
ONNXOPT_DEVICE T Wrapped(From x) {
#ifdef __CUDA_ARCH__
  // Keeps NVRTC from negating in 16 bits, after which -32768 compares as positive.
  if constexpr (!kIsFloat<T> && sizeof(T) < 4 && (kSame<From, U32> || kSame<From, int>))
    asm("" : "+r"(x));
#endif
  return T(x);
}

struct Sum {
  template <typename T>
  ONNXOPT_DEVICE T operator()(T a, T b) const {
    return Wrapped<T>(Wrapping(a) + Wrapping(b));
  }
};

struct Product {
  template <typename T>
  ONNXOPT_DEVICE T operator()(T a, T b) const {
    return Wrapped<T>(Wrapping(a) * Wrapping(b));
  }
};

// a b + c, rounded once. The compiler never contracts on its own.
template <typename T>
ONNXOPT_DEVICE T MultiplyAdd(T a, T b, T c) {
  if constexpr (kSame<T, float>) {
    return fmaf(a, b, c);
  } else if constexpr (kSame<T, double>) {
    return fma(a, b, c);
  } else {
    return Sum()(Product()(a, b), c);
  }
}

// Both keep a NaN.
struct Maximum {
  template <typename T>
  ONNXOPT_DEVICE T operator()(T a, T b) const {
    return a > b || a != a ? a : b;
  }
};
struct Minimum {
  template <typename T>
  ONNXOPT_DEVICE T operator()(T a, T b) const {
    return a < b || a != a ? a : b;
  }
};

// Combines the values of `team` neighbouring threads and gives each the result. `team` is a power
// of two up to kLanes, or a multiple of kLanes that divides the block; then the whole block must
// call it.
template <typename T, typename Combine>
ONNXOPT_DEVICE T TeamReduce(T value, int team, Combine combine) {
#pragma unroll
  for (int mask = kLanes / 2; mask > 0; mask /= 2) {
    if (mask < team) value = combine(value, ShuffleXor(value, mask));
  }
  if (team <= kLanes) return value;
  __shared__ T partial[1024 / kLanes];
  __syncthreads();
  if (threadIdx.x % kLanes == 0) partial[threadIdx.x / kLanes] = value;
  __syncthreads();
  const int first = int(threadIdx.x) / team * (team / kLanes);
  value = partial[first];
  for (int i = 1; i < team / kLanes; ++i) value = combine(value, partial[first + i]);
  return value;
}

#endif  // ONNXOPT_DEVICE_CODE

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_KERNELS_PRELUDE_HIP_
