#include "runtime/sim/memory.h"

#include "ir/support/text.h"
#include "onnxopt/status.h"

namespace onnxopt::sim {
namespace {

uintptr_t Address(const void* data) { return reinterpret_cast<uintptr_t>(data); }

// The entry whose range holds `address`, or the end.
template <typename Map>
auto Holding(Map& ranges, uintptr_t address) {
  auto entry = ranges.upper_bound(address);
  return entry != ranges.begin() && (--entry)->second.end > address ? entry : ranges.end();
}

std::string Name(const Value* value) {
  return value != nullptr ? absl::StrCat("'", Printable(value->name), "'") : "a weight or an input";
}

}  // namespace

void Memory::Add(const void* data, int64_t bytes, Space space, int gpu) {
  allocations_[Address(data)] = {Address(data) + bytes, space, gpu};
}

void Memory::Remove(const void* data) {
  const auto entry = allocations_.find(Address(data));
  Write({.data = data, .bytes = static_cast<int64_t>(entry->second.end - entry->first)});
  allocations_.erase(entry);
}

Space Memory::SpaceOf(const void* data) const {
  const auto entry = Holding(allocations_, Address(data));
  return entry != allocations_.end() ? entry->second.space : Space::kHost;
}

std::optional<int> Memory::GpuOf(const void* data) const {
  const auto entry = Holding(allocations_, Address(data));
  if (entry == allocations_.end() || entry->second.space != Space::kGpu) return std::nullopt;
  return entry->second.gpu;
}

absl::Status Memory::CheckSide(const Audit& audit, const AuditedRange& range, int gpu) const {
  const std::optional<int> owner = GpuOf(range.data);
  const bool on_gpu = owner.has_value();
  if (!audit.side || range.bytes == 0) return {};
  if (audit.side == Side::kGpu && owner.value_or(gpu) != gpu) {
    return absl::DataLossError(absl::StrCat("wrong-device access: ", Name(range.value),
                                            " is in the memory of GPU ", owner.value_or(gpu)));
  }
  if (on_gpu == (audit.side == Side::kGpu)) return {};
  return absl::DataLossError(absl::StrCat("wrong-device access: ", Name(range.value), " is in ",
                                          on_gpu ? "GPU" : "host", " memory"));
}

absl::Status Memory::CheckRead(const AuditedRange& range) const {
  const uintptr_t start = Address(range.data);
  for (uintptr_t next = start; range.version != 0 && next < start + range.bytes;) {
    const auto entry = Holding(contents_, next);
    if (entry == contents_.end()) {
      return absl::DataLossError(absl::StrCat("unwritten read: byte ", next - start, " of ",
                                              Name(range.value), " holds nothing yet"));
    }
    const Contents& found = entry->second;
    if (found.version != range.version) {
      return absl::DataLossError(absl::StrCat(
          "stale read: byte ", next - start, " of ", Name(range.value), " holds ",
          found.value == range.value ? "that of another iteration" : Name(found.value)));
    }
    next = found.end;
  }
  return absl::OkStatus();
}

void Memory::Split(uintptr_t address) {
  const auto entry = Holding(contents_, address);
  if (entry == contents_.end() || entry->first == address) return;
  contents_.emplace(address, entry->second);
  entry->second.end = address;
}

void Memory::Write(const AuditedRange& range) {
  if (range.bytes == 0) return;
  const uintptr_t start = Address(range.data);
  const uintptr_t end = start + range.bytes;
  Split(start);
  Split(end);
  contents_.erase(contents_.lower_bound(start), contents_.lower_bound(end));
  if (range.version != 0) contents_[start] = {end, range.value, range.version};
}

absl::Status Memory::Check(const Audit& audit, int gpu) {
  absl::Status status;
  for (const AuditedRange& range : audit.reads) {
    status.Update(CheckSide(audit, range, gpu));
    status.Update(CheckRead(range));
  }
  for (const AuditedRange& range : audit.writes) {
    status.Update(CheckSide(audit, range, gpu));
    Write(range);
  }
  return status.ok() ? status : Within(audit.node->Describe(), status);
}

}  // namespace onnxopt::sim
