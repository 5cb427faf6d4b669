// Judges each access to memory that a kernel makes.
#ifndef ONNXOPT_RUNTIME_HIP_EMU_WATCH_H_
#define ONNXOPT_RUNTIME_HIP_EMU_WATCH_H_

#include <cstdint>
#include <map>
#include <span>
#include <vector>

namespace onnxopt::emu {

struct Range {
  uintptr_t begin = 0;
  uintptr_t end = 0;
  bool writable = true;

  static Range Of(const void* data, size_t bytes, bool writable = true) {
    return {reinterpret_cast<uintptr_t>(data), reinterpret_cast<uintptr_t>(data) + bytes, writable};
  }
  bool Holds(uintptr_t address, size_t bytes = 1) const {
    return address >= begin && address + bytes <= end;
  }
};

struct Allocation {
  Range range;
  bool pinned = false;
};
using Allocations = std::map<uintptr_t, Allocation>;  // By their starts.

// Null for an address that none holds.
const Allocation* FindAllocation(const Allocations& allocations, uintptr_t address);

// The checks return what is wrong with an access, or null.
class GlobalWatch {
 public:
  // A launch may touch `granted`, and any allocation that holds none of those. So an index that
  // strays from one tensor of an arena into the next is caught too.
  void Begin(const Allocations& allocations, std::vector<Range> granted);
  const char* Check(uintptr_t address, size_t bytes, bool writes);

 private:
  const Allocations* allocations_ = nullptr;
  std::vector<Range> granted_;
};

// Two threads race if they touch one byte with no barrier between, and either writes. That shows in
// whatever order they run.
class SharedWatch {
 public:
  // `all` holds every kernel's arrays, and `dynamic` the most that a launch can ask for.
  void Begin(Range all, Range dynamic, size_t dynamic_bytes);
  void BeginBlock();
  void PassBarrier();
  // Between two barriers of the block, one wave runs after another.
  void BeginWave() { wave_start_ = now_ += kStretch; }
  void PassWaveBarrier() { now_ += kStretch; }
  bool Holds(uintptr_t address) const { return all_.Holds(address); }
  const char* Check(uintptr_t address, size_t bytes, bool writes, unsigned thread);
  // The dynamic bytes, and those of arrays that this block has written.
  size_t UsedBytes() const;

 private:
  // A stamp is the number of a stretch between barriers, with a thread's in its low bits.
  static constexpr uint32_t kStretch = 2048;
  static constexpr uint32_t kSeveralThreads = kStretch - 1;

  Range all_;
  Range dynamic_;
  size_t dynamic_bytes_ = 0;
  std::vector<uint32_t> written_;  // The last stamp of each byte.
  std::vector<uint32_t> read_;
  uint32_t block_start_ = 0;
  uint32_t last_barrier_ = 0;
  uint32_t wave_start_ = 0;
  uint32_t now_ = 0;
};

}  // namespace onnxopt::emu

#endif  // ONNXOPT_RUNTIME_HIP_EMU_WATCH_H_
