#include "runtime/hip/emu/watch.h"

#include <algorithm>

namespace onnxopt::emu {

const Allocation* FindAllocation(const Allocations& allocations, uintptr_t address) {
  auto found = allocations.upper_bound(address);
  return found != allocations.begin() && (--found)->second.range.Holds(address) ? &found->second
                                                                                : nullptr;
}

void GlobalWatch::Begin(const Allocations& allocations, std::vector<Range> granted) {
  allocations_ = &allocations;
  granted_ = std::move(granted);
}

const char* GlobalWatch::Check(uintptr_t address, size_t bytes, bool writes) {
  for (const Range& range : granted_) {
    if (range.Holds(address, bytes) && (range.writable || !writes)) return nullptr;
  }
  const Allocation* allocation = FindAllocation(*allocations_, address);
  if (allocation == nullptr) return "outside every allocation";
  const Range& whole = allocation->range;
  for (const Range& range : granted_) {
    if (!whole.Holds(range.begin)) continue;
    // An atomic update of a narrow element takes the whole word around it.
    if (range.writable && bytes == 4 && range.Holds(address)) return nullptr;
  }
  if (std::ranges::any_of(granted_, [&](const Range& range) { return whole.Holds(range.begin); })) {
    return writes ? "outside the node's outputs" : "outside the node's tensors";
  }
  if (!whole.Holds(address, bytes)) return "past the end of an allocation";
  granted_.push_back(whole);
  return nullptr;
}

void SharedWatch::Begin(Range all, Range dynamic, size_t dynamic_bytes) {
  all_ = all;
  dynamic_ = dynamic;
  dynamic_bytes_ = dynamic_bytes;
  written_.resize(std::max<size_t>(written_.size(), all.end - all.begin));
  read_.resize(written_.size());
}

void SharedWatch::BeginBlock() {
  PassBarrier();
  block_start_ = now_;
}

void SharedWatch::PassBarrier() {
  if (now_ > UINT32_MAX / 2) {  // The stamps are running out.
    for (uint32_t& stamp : written_) stamp = stamp >= block_start_ ? kStretch : 0;
    std::ranges::fill(read_, 0);
    block_start_ = now_ = kStretch;
  }
  last_barrier_ = now_ += kStretch;
}

const char* SharedWatch::Check(uintptr_t address, size_t bytes, bool writes, unsigned thread) {
  if (dynamic_.Holds(address) ? address + bytes > dynamic_.begin + dynamic_bytes_
                              : !all_.Holds(address, bytes)) {
    return "past the shared memory of the launch";
  }
  uint32_t* written = &written_[address - all_.begin];
  uint32_t* read = &read_[address - all_.begin];
  const uint32_t now = now_;
  const uint32_t block_start = block_start_;
  const uint32_t stamp = now | thread;
  const auto is_of_other_wave = [first = last_barrier_, count = wave_start_ - last_barrier_](
                                    uint32_t of) { return of - first < count; };
  uint32_t races = 0;
  uint32_t known = 0;
#pragma omp simd reduction(| : races, known)
  for (size_t i = 0; i < bytes; ++i) {
    const bool others_read = (read[i] >= now) & (read[i] != stamp);
    const bool waves_read = is_of_other_wave(read[i]);
    races |= ((written[i] >= now) & (written[i] != stamp)) | is_of_other_wave(written[i]) |
             (writes & (others_read | waves_read));
    known |= written[i] >= block_start;
    written[i] = writes ? stamp : written[i];
    read[i] = waves_read ? read[i] : others_read ? now | kSeveralThreads : stamp;
  }
  if (races != 0) return "of shared memory that another thread uses, with no barrier between";
  // Part of it may be the padding of a struct.
  return writes || known != 0 ? nullptr
                              : "of shared memory that no thread has written before a barrier";
}

size_t SharedWatch::UsedBytes() const {
  const auto count = [&](uintptr_t begin, uintptr_t end) {
    return std::count_if(written_.data() + (begin - all_.begin),
                         written_.data() + (end - all_.begin),
                         [&](uint32_t stamp) { return stamp >= block_start_; });
  };
  return dynamic_bytes_ + count(all_.begin, dynamic_.begin) + count(dynamic_.end, all_.end);
}

}  // namespace onnxopt::emu
