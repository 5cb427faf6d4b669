// What each GPU architecture offers. Nothing else in the plug-ins knows one from another.
#ifndef ONNXOPT_RUNTIME_HIP_ARCHITECTURES_H_
#define ONNXOPT_RUNTIME_HIP_ARCHITECTURES_H_

#include <cstdint>
#include <string>
#include <string_view>

namespace onnxopt::hip {

// Shared memory for one block on AMD's GPUs, which call it LDS.
inline constexpr int64_t kPortableSharedBytes = 64 << 10;

struct MatrixInstruction {
  std::string_view name;    // A template of products/matrix.hip; empty where there is none.
  double flops_per_ns = 0;  // Of one multiprocessor.
  int operand_copies = 1;   // How often a wave's registers hold each element.
};

// What only NVIDIA has.
struct VendorFeatures {
  bool asynchronous_copies = false;  // From global to shared memory, and into the cache.
  bool transposing_loads = false;    // From shared memory.
  bool clusters = false;             // Blocks that read each other's shared memory.
  bool dependent_launch = false;     // See AwaitEarlierKernels().
  bool copy_engine = false;          // With the warp-group instructions: see products/hopper.hip.
};

struct Architecture {
  std::string name;  // As the compiler takes it: "sm_90" or "gfx942:sramecc+:xnack-".
  int lanes = 0;     // The threads of a wave, which NVIDIA calls a warp.
  // Of a block that runs matrix instructions: at least a wave for each of a multiprocessor's four
  // SIMD units, and enough to hold the largest tile in registers.
  int tile_threads = 256;
  MatrixInstruction halves;  // For float16 and bfloat16.
  MatrixInstruction floats;  // In full precision.
  MatrixInstruction tf32;
  bool ampere_arithmetic = false;  // Paired conversions, and a maximum that keeps a NaN.
  VendorFeatures features;
};

// An architecture that the table lacks has no matrix instruction.
Architecture FindArchitecture(std::string_view name);

// The macros by which device code knows its architecture.
std::string Definitions(const Architecture& architecture);

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_ARCHITECTURES_H_
