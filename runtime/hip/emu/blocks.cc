// The fortified longjmp refuses to change stacks.
#undef _FORTIFY_SOURCE

#include "runtime/hip/emu/blocks.h"

#include <dlfcn.h>
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <format>

namespace onnxopt::emu {
namespace {

// Not a power of two, so that the tops of the stacks do not share lines of the cache.
constexpr size_t kStackBytes = (128 << 10) + 1088;

// Where a thread has stopped.
enum class Stop : uint8_t { kStart, kBarrier, kWaveBarrier, kShuffle, kMultiply, kEnd };

struct Thread {
  jmp_buf start;
  jmp_buf resume;
  Stop stop;
  // Of a shuffle.
  int value;
  int result;
  unsigned source;
  // Of a matrix instruction.
  const char* instruction;
};

// A thread runs until it needs others. Switching by longjmp makes no system call, as swapcontext
// would, and a thread that faults is simply never resumed.
struct Machine {
  const Launch* launch;
  EmuDim block;
  unsigned current;
  std::string fault;
  jmp_buf scheduler;
  Thread threads[kMostThreads];
  MatrixOperands operands[kMostThreads];
  unsigned started;  // Threads that have a stack.
  GlobalWatch global;
  SharedWatch shared;
  alignas(64) char stacks[kMostThreads][kStackBytes];
} machine;

void Pause(Stop stop) {
  Thread& thread = machine.threads[machine.current];
  thread.stop = stop;
  if (_setjmp(thread.resume) == 0) _longjmp(machine.scheduler, 1);
}

void ThreadMain() {
  if (_setjmp(machine.threads[machine.started].start) != 0) {
    machine.launch->function.kernel->run(machine.launch->params.data());
    machine.threads[machine.current].stop = Stop::kEnd;
  }
  _longjmp(machine.scheduler, 1);
}

[[gnu::noinline]] void StartThread() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = machine.stacks[machine.started], .ss_size = kStackBytes};
  makecontext(&context, ThreadMain, 0);
  if (_setjmp(machine.scheduler) == 0) setcontext(&context);
  ++machine.started;
}

[[gnu::noinline]] void Resume(unsigned index) {
  machine.current = index;
  Thread& thread = machine.threads[index];
  if (_setjmp(machine.scheduler) == 0)
    _longjmp(thread.stop == Stop::kStart ? thread.start : thread.resume, 1);
}

// Called on the faulting thread, once `machine.fault` is set.
[[noreturn]] void Abandon() { _longjmp(machine.scheduler, 1); }

void Access(const void* data, size_t bytes, bool writes, size_t alignment) {
  const auto address = reinterpret_cast<uintptr_t>(data);
  if (Range::Of(machine.stacks[machine.current], kStackBytes).Holds(address)) return;
  const char* wrong = address % alignment != 0 ? "at an address that is not aligned for them"
                      : machine.shared.Holds(address)
                          ? machine.shared.Check(address, bytes, writes, machine.current)
                          : machine.global.Check(address, bytes, writes);
  if (wrong == nullptr) return;
  machine.fault = std::format("{} {} bytes {}", writes ? "writes" : "reads", bytes, wrong);
  Abandon();
}

// Runs the threads [first, end) to their next barrier. Every lane must take part in what a wave
// does together.
bool RunWave(unsigned first, unsigned end) {
  const std::span<Thread> wave(machine.threads + first, machine.threads + end);
  const Card& card = *machine.launch->card;
  machine.shared.BeginWave();
  while (true) {
    for (unsigned index = first; index < end; ++index) {
      if (machine.threads[index].stop != Stop::kEnd) Resume(index);
      if (!machine.fault.empty()) return false;
    }
    const auto waiting = std::ranges::find_if(wave, [](const Thread& thread) {
      return thread.stop != Stop::kBarrier && thread.stop != Stop::kEnd;
    });
    if (waiting == wave.end()) return true;
    machine.current = first + (waiting - wave.begin());
    if (std::ranges::count(wave, waiting->stop, &Thread::stop) != card.lanes) {
      machine.fault =
          "waits in a shuffle, a barrier or a matrix instruction that not all of its wave takes "
          "part in";
    } else if (waiting->stop == Stop::kWaveBarrier) {
      machine.shared.PassWaveBarrier();
    } else if (waiting->stop == Stop::kMultiply) {
      machine.fault = Multiply(card, waiting->instruction, {machine.operands + first, wave.size()});
    } else {
      for (Thread& thread : wave) thread.result = wave[thread.source].value;
    }
    if (!machine.fault.empty()) return false;
  }
}

bool RunBlock() {
  const std::span<Thread> threads(machine.threads, machine.launch->threads);
  const unsigned lanes = machine.launch->card->lanes;
  for (Thread& thread : threads) thread.stop = Stop::kStart;
  machine.shared.BeginBlock();
  while (true) {
    for (unsigned first = 0; first < threads.size(); first += lanes) {
      if (!RunWave(first, std::min<unsigned>(first + lanes, threads.size()))) return false;
    }
    const auto ended = std::ranges::count(threads, Stop::kEnd, &Thread::stop);
    if (ended == std::ssize(threads)) return true;
    if (ended > 0) {
      machine.current = std::ranges::find(threads, Stop::kEnd, &Thread::stop) - threads.begin();
      machine.fault = "ends while others wait for it at a barrier";
      return false;
    }
    machine.shared.PassBarrier();
  }
}

}  // namespace

std::string RunBlocks(const Launch& launch, const Allocations& allocations) {
  const HipFunction& function = launch.function;
  while (machine.started < launch.threads) StartThread();
  machine.launch = &launch;
  machine.fault.clear();

  std::vector<Range> granted = {
      Range::Of(launch.params.data(), launch.params.size(), /*writable=*/false)};
  granted.insert(granted.end(), launch.node->tensors.begin(), launch.node->tensors.end());
  granted.push_back(function.constants);
  machine.global.Begin(allocations, std::move(granted));
  // Asking for one variable makes the loader allocate them all.
  const Range dynamic = Range::Of(function.kernel->dynamic_shared(), size_t{2} * kLdsBytes);
  void* shared = nullptr;
  dlinfo(function.library, RTLD_DI_TLS_DATA, static_cast<void*>(&shared));
  machine.shared.Begin(Range::Of(shared, function.shared_bytes), dynamic, launch.shared_bytes);

  const EmuDim grid = launch.grid;
  const uint64_t blocks = uint64_t{grid.x} * grid.y * grid.z;
  // Backwards, which no correct kernel can tell.
  for (uint64_t block = blocks; block-- > 0;) {
    machine.block = {static_cast<unsigned>(block % grid.x),
                     static_cast<unsigned>(block / grid.x % grid.y),
                     static_cast<unsigned>(block / grid.x / grid.y)};
    if (RunBlock() && block == 0 && machine.shared.UsedBytes() > kLdsBytes) {
      machine.fault = std::format("has {} bytes of shared memory", machine.shared.UsedBytes());
    }
    if (machine.fault.empty()) continue;
    return std::format("{}{}in {}, thread {} of block {},{},{} {}", launch.node->name,
                       launch.node->name.empty() ? "" : ": ",
                       function.name.substr(0, function.name.rfind('_')), machine.current,
                       machine.block.x, machine.block.y, machine.block.z, machine.fault);
  }
  return "";
}

extern "C" {

EmuDim EmuIndexOf(EmuIndex which) {
  if (which == kEmuThread) return {machine.current, 0, 0};
  if (which == kEmuBlock) return machine.block;
  return which == kEmuBlockSize ? EmuDim{machine.launch->threads, 1, 1} : machine.launch->grid;
}

void EmuBarrier() { Pause(Stop::kBarrier); }
void EmuWaveBarrier() { Pause(Stop::kWaveBarrier); }

int EmuShuffleXor(int value, int mask, int width) {
  Thread& thread = machine.threads[machine.current];
  const unsigned lanes = machine.launch->card->lanes;
  const unsigned lane = machine.current % lanes;
  if (mask >= width || static_cast<unsigned>(width) > lanes) {
    machine.fault = "shuffles with a lane of another wave";
    Abandon();
  }
  thread.value = value;
  thread.source = lane ^ mask;
  Pause(Stop::kShuffle);
  return thread.result;
}

void EmuMultiply(const char* name, const void* a, const void* b, void* sums) {
  machine.threads[machine.current].instruction = name;
  machine.operands[machine.current] = {a, b, sums};
  Pause(Stop::kMultiply);
}

// Kernels are compiled as if for ThreadSanitizer, which calls these before every access.
#define ONNXOPT_HOOKS(bytes)                                                       \
  void __tsan_read##bytes(const void* data) { Access(data, bytes, false, bytes); } \
  void __tsan_write##bytes(const void* data) { Access(data, bytes, true, bytes); }
ONNXOPT_HOOKS(1)
ONNXOPT_HOOKS(2)
ONNXOPT_HOOKS(4)
ONNXOPT_HOOKS(8)
ONNXOPT_HOOKS(16)
void __tsan_read_range(const void* data, size_t bytes) { Access(data, bytes, false, 1); }
void __tsan_write_range(const void* data, size_t bytes) { Access(data, bytes, true, 1); }
void __tsan_init() {}

// And as if for UBSan, which sees the bounds of arrays in registers and in shared memory.
void __ubsan_handle_out_of_bounds_abort(const void* /*place*/, intptr_t index) {
  machine.fault = std::format("indexes an array at {}, outside it", static_cast<int>(index));
  Abandon();
}

}  // extern "C"

}  // namespace onnxopt::emu
