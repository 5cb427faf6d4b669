#include "passes/planning/packer/instance.h"

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <utility>
#include <vector>

namespace onnxopt::packing {
namespace {

// Returns the items by ascending `lower`. A section closes at the first end that follows a start.
std::vector<Item> MakeItems(const std::vector<PackBuffer>& buffers, int64_t alignment) {
  std::vector<std::pair<int64_t, int>> starts;
  std::vector<int> never_live;
  starts.reserve(buffers.size());
  for (int i = 0; i < std::ssize(buffers); ++i) {
    if (buffers[i].size == 0) continue;
    if (buffers[i].lower == buffers[i].upper) {
      never_live.push_back(i);
    } else {
      starts.emplace_back(buffers[i].lower, i);
    }
  }
  if (!std::ranges::is_sorted(starts)) std::ranges::sort(starts);
  const int count = static_cast<int>(starts.size());
  std::vector<std::pair<int64_t, int>> ends(count);
  for (int i = 0; i < count; ++i) ends[i] = {buffers[starts[i].second].upper, i};
  std::ranges::sort(ends, {}, &std::pair<int64_t, int>::first);

  std::vector<Item> items;
  items.reserve(count + never_live.size());
  int section = 0;
  const auto start = [&](int buffer) {
    const int64_t size = ((buffers[buffer].size - 1) / alignment + 1) * alignment;
    items.push_back({.lower = section, .upper = section + 1, .size = size, .buffer = buffer});
  };
  int next = 0;
  for (const auto& [time, item] : ends) {
    const int first = next;
    while (next < count && starts[next].first < time) start(starts[next++].second);
    if (next > first) ++section;
    items[item].upper = section;
  }
  // A buffer that is never live overlaps nothing, but must still lie inside the arena.
  for (const int buffer : never_live) {
    start(buffer);
    ++section;
  }
  return items;
}

// For each item, the items that it conflicts with and does not overlap anyway.
std::vector<std::vector<int>> MakeConflicts(const PackProblem& problem,
                                            const std::vector<Item>& items) {
  if (problem.conflicts.empty()) return {};
  std::vector<int> item_of(problem.buffers.size(), -1);
  for (int i = 0; i < std::ssize(items); ++i) item_of[items[i].buffer] = i;
  std::vector<std::vector<int>> conflicts(items.size());
  for (const auto& [first, second] : problem.conflicts) {
    const int a = item_of[first];
    const int b = item_of[second];
    if (a < 0 || b < 0 || items[a].Overlaps(items[b])) continue;
    conflicts[a].push_back(b);
    conflicts[b].push_back(a);
  }
  return conflicts;
}

// Makes an instance of the items [begin, end), and takes their lists out of `conflicts`.
Instance MakeInstance(const std::vector<Item>& items, int begin, int end,
                      std::vector<std::vector<int>>& conflicts) {
  Instance instance;
  instance.items.assign(items.begin() + begin, items.begin() + end);
  const int sections = instance.items.back().lower - items[begin].lower + 1;
  instance.load.resize(sections + 1);
  std::vector<int> started_before(sections + 1);
  for (Item& item : instance.items) {
    item.lower -= items[begin].lower;
    item.upper -= items[begin].lower;
    instance.load[item.lower] += item.size;
    instance.load[item.upper] -= item.size;
    ++started_before[item.lower + 1];
  }
  instance.load.pop_back();
  std::partial_sum(instance.load.begin(), instance.load.end(), instance.load.begin());
  std::partial_sum(started_before.begin(), started_before.end(), started_before.begin());
  for (int i = 0; i < instance.size(); ++i) {
    instance.num_pairs += started_before[instance.items[i].upper] - i - 1;
  }

  if (conflicts.empty()) return instance;
  int64_t conflict_ends = 0;
  for (int i = begin; i < end; ++i) {
    for (int& other : conflicts[i]) other -= begin;
    conflict_ends += std::ssize(conflicts[i]);
    instance.conflicts.push_back(std::move(conflicts[i]));
  }
  if (conflict_ends == 0) instance.conflicts.clear();
  instance.num_pairs += conflict_ends / 2;
  return instance;
}

}  // namespace

int64_t Instance::LowerBound() const { return std::ranges::max(load); }

int64_t Instance::Height(const Offsets& offsets) const {
  int64_t height = 0;
  for (int i = 0; i < size(); ++i) height = std::max(height, offsets[i] + items[i].size);
  return height;
}

std::vector<int64_t> Instance::PeakLoads() const {
  // Sweeping backwards, `records` holds each section whose load exceeds that of all sections
  // between the sweep and it, latest first. The peak of a lifetime is its latest record.
  std::vector<int64_t> peaks(items.size());
  std::vector<int> records;
  int section = num_sections();
  for (int i = size() - 1; i >= 0; --i) {
    while (section > items[i].lower) {
      --section;
      while (!records.empty() && load[records.back()] <= load[section]) records.pop_back();
      records.push_back(section);
    }
    peaks[i] = load[*std::ranges::upper_bound(records, items[i].upper, std::greater<>())];
  }
  return peaks;
}

std::vector<Instance> SplitIntoInstances(const PackProblem& problem, int64_t alignment) {
  const std::vector<Item> items = MakeItems(problem.buffers, alignment);
  std::vector<std::vector<int>> conflicts = MakeConflicts(problem, items);
  std::vector<Instance> instances;
  int begin = 0;
  int reach = 0;
  for (int i = 0; i < std::ssize(items); ++i) {
    reach = std::max(reach, items[i].upper);
    if (!conflicts.empty()) {
      for (const int other : conflicts[i]) reach = std::max(reach, items[other].upper);
    }
    if (i + 1 == std::ssize(items) || items[i + 1].lower >= reach) {
      instances.push_back(MakeInstance(items, begin, i + 1, conflicts));
      begin = i + 1;
    }
  }
  return instances;
}

}  // namespace onnxopt::packing
