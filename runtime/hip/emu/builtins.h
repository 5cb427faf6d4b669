// What kernels find on the emulated GPU in place of HIP's built-in names. Its compiler puts this
// file before their source; the emulator includes it for the declarations at the top.
#ifndef ONNXOPT_RUNTIME_HIP_EMU_BUILTINS_H_
#define ONNXOPT_RUNTIME_HIP_EMU_BUILTINS_H_

struct EmuDim {
  unsigned x, y, z;
};

// What a module exports under a kernel's name.
struct EmuKernel {
  void (*run)(const void* params);
  unsigned long params_bytes;
  unsigned most_threads;
  void* (*dynamic_shared)();
};

enum EmuIndex { kEmuThread, kEmuBlock, kEmuBlockSize, kEmuGridSize };

extern "C" {
[[gnu::const]] EmuDim EmuIndexOf(EmuIndex which);
void EmuBarrier();
void EmuWaveBarrier();
int EmuShuffleXor(int value, int mask, int width);
// Adds to `sums` by the instruction whose builtin has this name.
void EmuMultiply(const char* name, const void* a, const void* b, void* sums);
}

#ifdef ONNXOPT_EMULATED_CODE

#include <math.h>

#define __device__
#define always_inline  // The choice is better left to the host's compiler.
// A module's thread-local memory is all its shared memory, and nothing else.
#define __shared__ thread_local
#define threadIdx EmuIndexOf(kEmuThread)
#define blockIdx EmuIndexOf(kEmuBlock)
#define blockDim EmuIndexOf(kEmuBlockSize)
#define gridDim EmuIndexOf(kEmuGridSize)
#define __syncthreads EmuBarrier
#define __syncwarp EmuWaveBarrier
#define __shfl_xor EmuShuffleXor

namespace onnxopt::hip {
// Twice the most that a launch has, so that an overrun stays inside and can be told.
alignas(128) thread_local unsigned char dynamic_shared[128 << 10];
}  // namespace onnxopt::hip

#define ONNXOPT_KERNEL(name, Params, threads, blocks)                                       \
  static void Run(const Params& params);                                                    \
  extern "C" [[gnu::visibility("default")]] const EmuKernel name = {                        \
      [](const void* params) { Run(*static_cast<const Params*>(params)); }, sizeof(Params), \
      threads, []() -> void* { return dynamic_shared; }};                                   \
  static void Run(const Params& params)

#define ONNXOPT_MATRIX_BUILTIN(name)                                            \
  template <typename Operand, typename Sums, typename... Modifiers>             \
  Sums __builtin_amdgcn_##name(Operand a, Operand b, Sums sums, Modifiers...) { \
    EmuMultiply(#name, &a, &b, &sums);                                          \
    return sums;                                                                \
  }
ONNXOPT_MATRIX_BUILTIN(mfma_f32_16x16x16f16)
ONNXOPT_MATRIX_BUILTIN(mfma_f32_16x16x16bf16_1k)
ONNXOPT_MATRIX_BUILTIN(mfma_f32_16x16x4f32)
ONNXOPT_MATRIX_BUILTIN(mfma_f32_16x16x8_xf32)
ONNXOPT_MATRIX_BUILTIN(wmma_f32_16x16x16_f16_w32)
ONNXOPT_MATRIX_BUILTIN(wmma_f32_16x16x16_bf16_w32)
ONNXOPT_MATRIX_BUILTIN(wmma_f32_16x16x16_f16_w32_gfx12)
ONNXOPT_MATRIX_BUILTIN(wmma_f32_16x16x16_bf16_w32_gfx12)

// The hardware's takes and gives no subnormal number.
inline float __builtin_amdgcn_rcpf(float x) {
  const auto flushed = [](float y) { return fabsf(y) < 0x1p-126f ? copysignf(0, y) : y; };
  return flushed(1 / flushed(x));
}
inline float rsqrt(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline int __clz(int x) { return x == 0 ? 32 : __builtin_clz(x); }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}
// Only one thread runs at a time. Threads that add to one place do not race.
[[gnu::no_sanitize("thread"), gnu::noinline]] inline int atomicAdd(int* place, int value) {
  return (*place += value) - value;
}
template <typename T>
T atomicCAS(T* place, T expected, T value) {
  const T found = *place;
  if (found == expected) *place = value;
  return found;
}

#endif  // ONNXOPT_EMULATED_CODE

#endif  // ONNXOPT_RUNTIME_HIP_EMU_BUILTINS_H_
