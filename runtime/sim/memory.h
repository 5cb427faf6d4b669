// What the simulated GPU knows of memory: whose each allocation is, and which value each byte
// holds.
#ifndef ONNXOPT_RUNTIME_SIM_MEMORY_H_
#define ONNXOPT_RUNTIME_SIM_MEMORY_H_

#include <cstdint>
#include <map>

#include "runtime/device/device.h"

namespace onnxopt::sim {

class Memory {
 public:
  void Add(const void* data, int64_t bytes, Space space, int gpu);
  void Remove(const void* data);
  Space SpaceOf(const void* data) const;
  std::optional<int> GpuOf(const void* data) const;  // Empty for host memory.

  // Fails on a stale, unwritten or wrong-device read. Notes the writes in any case. `gpu` is
  // the one that does the work, unless the host does.
  absl::Status Check(const Audit& audit, int gpu = 0);

 private:
  struct Allocation {
    uintptr_t end;
    Space space;
    int gpu;
  };
  struct Contents {
    uintptr_t end;
    const Value* value;
    uint64_t version;
  };

  absl::Status CheckSide(const Audit& audit, const AuditedRange& range, int gpu) const;
  absl::Status CheckRead(const AuditedRange& range) const;
  void Split(uintptr_t address);
  void Write(const AuditedRange& range);

  // Both are keyed by start, and their ranges do not overlap.
  std::map<uintptr_t, Allocation> allocations_;
  std::map<uintptr_t, Contents> contents_;
};

}  // namespace onnxopt::sim

#endif  // ONNXOPT_RUNTIME_SIM_MEMORY_H_
