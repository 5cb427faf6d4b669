#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>
#include <vector>

#include "passes/planning/packer/greedy.h"

namespace onnxopt::packing {
namespace {

// A partial packing that finds the lowest hole for an item.
//
// Time is cut into blocks about as long as the average lifetime, and each block lists the placed
// items that touch it. So memory is linear, and a query reads little more than the neighbours.
class Layout {
 public:
  static constexpr int64_t kUnplaced = -1;

  explicit Layout(const Instance& instance);

  void Place(int item, int64_t offset);
  // The lowest offset at which `item`, which is not placed, collides with nothing.
  int64_t LowestFit(int item);

  const Offsets& offsets() const { return offsets_; }

 private:
  struct Entry {
    int64_t bottom;
    int64_t top;
    int lower;
    int upper;
  };

  std::span<std::vector<Entry>> BlocksOf(const Item& item);

  const Instance& instance_;
  int block_shift_ = 0;
  std::vector<std::vector<Entry>> blocks_;  // Each by ascending `bottom`.
  Offsets offsets_;
  std::vector<Entry> conflicting_;              // Scratch space of LowestFit.
  std::vector<std::span<const Entry>> unread_;  // Likewise.
};

Layout::Layout(const Instance& instance)
    : instance_(instance), offsets_(instance.size(), kUnplaced) {
  uint64_t total_length = 0;
  for (const Item& item : instance.items) total_length += item.length();
  block_shift_ = static_cast<int>(std::bit_width(total_length / instance.size()));
  blocks_.resize(((instance.num_sections() - 1) >> block_shift_) + 1);
  for (std::vector<Entry>& block : blocks_) block.reserve(2 * offsets_.size() / blocks_.size());
}

std::span<std::vector<Layout::Entry>> Layout::BlocksOf(const Item& item) {
  return {blocks_.begin() + (item.lower >> block_shift_),
          blocks_.begin() + ((item.upper - 1) >> block_shift_) + 1};
}

void Layout::Place(int item, int64_t offset) {
  const Item& it = instance_.items[item];
  offsets_[item] = offset;
  for (std::vector<Entry>& block : BlocksOf(it)) {
    block.insert(std::ranges::upper_bound(block, offset, {}, &Entry::bottom),
                 {offset, offset + it.size, it.lower, it.upper});
  }
}

int64_t Layout::LowestFit(int item) {
  const Item& it = instance_.items[item];
  unread_.clear();
  for (const std::vector<Entry>& block : BlocksOf(it)) unread_.emplace_back(block);
  if (const std::span<const int> conflicts = instance_.ConflictsOf(item); !conflicts.empty()) {
    conflicting_.clear();
    for (const int other : conflicts) {
      const int64_t bottom = offsets_[other];
      if (bottom == kUnplaced) continue;
      conflicting_.push_back({bottom, bottom + instance_.items[other].size, it.lower, it.upper});
    }
    std::ranges::sort(conflicting_, {}, &Entry::bottom);
    unread_.emplace_back(conflicting_);
  }

  // Each list in turn pushes the offset past its obstacles, until a whole round leaves it alone.
  int64_t offset = 0;
  for (size_t list = 0, content = 0; content < unread_.size(); ++content) {
    std::span<const Entry>& entries = unread_[list];
    const int64_t before = offset;
    size_t read = 0;
    for (; read < entries.size() && entries[read].bottom < offset + it.size; ++read) {
      const Entry& entry = entries[read];
      const int64_t overlaps = (entry.lower < it.upper) & (it.lower < entry.upper);
      offset = std::max(offset, entry.top * overlaps);  // A branch here would be unpredictable.
    }
    entries = entries.subspan(read);
    if (offset != before) content = 0;
    if (++list == unread_.size()) list = 0;
  }
  return offset;
}

}  // namespace

Offsets FirstFit(const Instance& instance, std::span<const int> order) {
  Layout layout(instance);
  for (const int item : order) layout.Place(item, layout.LowestFit(item));
  return layout.offsets();
}

}  // namespace onnxopt::packing
