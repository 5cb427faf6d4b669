// Runs a kernel: its blocks one after another, and each thread of a block as a coroutine.
#ifndef ONNXOPT_RUNTIME_HIP_EMU_BLOCKS_H_
#define ONNXOPT_RUNTIME_HIP_EMU_BLOCKS_H_

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "runtime/hip/emu/builtins.h"
#include "runtime/hip/emu/cards.h"
#include "runtime/hip/emu/watch.h"

struct HipFunction {
  std::string name;
  const EmuKernel* kernel;
  void* library;                  // From dlopen().
  onnxopt::emu::Range constants;  // The library's image.
  size_t shared_bytes;            // Its thread-local memory.
};

namespace onnxopt::emu {

// The node that a launch belongs to. Empty for one that belongs to none.
struct NodeScope {
  std::string name;
  std::vector<Range> tensors;
};

struct Launch {
  HipFunction function;
  const Card* card;
  EmuDim grid;
  unsigned threads;
  unsigned shared_bytes;
  std::vector<std::byte> params;
  std::shared_ptr<const NodeScope> node;
};

// Stops at the first fault, and describes it. One thread may call it at a time.
std::string RunBlocks(const Launch& launch, const Allocations& allocations);

}  // namespace onnxopt::emu

#endif  // ONNXOPT_RUNTIME_HIP_EMU_BLOCKS_H_
