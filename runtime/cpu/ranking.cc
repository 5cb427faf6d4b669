#include "runtime/cpu/ranking.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numeric>
#include <utility>

namespace onnxopt::cpu {
namespace {

constexpr int kDigitBits = 8;
using Counts = std::array<int64_t, 1 << kDigitBits>;
using Entry = std::pair<uint32_t, int64_t>;  // A key and its position.

// In the order of the numbers, with both zeros alike.
uint32_t KeyOf(float value) {
  const auto bits = std::bit_cast<uint32_t>(value + 0.0F);
  const uint32_t flipped = bits ^ ((0U - (bits >> 31)) | 1U << 31);
  return std::isnan(value) ? UINT32_MAX : flipped;
}

// A key that at least `wanted` do not exceed, and where the keys are spread out, few more.
uint32_t Bound(const std::vector<uint32_t>& keys, int64_t wanted) {
  uint32_t low = UINT32_MAX;
  uint32_t high = 0;
  for (const uint32_t key : keys) {
    low = std::min(low, key);
    high = std::max(high, key);
  }
  const int shift = std::max<int>(std::bit_width(high - low), kDigitBits) - kDigitBits;
  Counts counts = {};
  for (const uint32_t key : keys) ++counts[(key - low) >> shift];
  uint64_t bins = 0;
  while (wanted > 0) wanted -= counts[bins++];
  return static_cast<uint32_t>(std::min<uint64_t>(low + (bins << shift) - 1, high));
}

void SortStably(std::vector<Entry>& entries) {
  constexpr size_t kFewest = 64;
  if (entries.size() < kFewest) return std::sort(entries.begin(), entries.end());
  std::vector<Entry> sorted(entries.size());
  for (int shift = 0; shift < 32; shift += kDigitBits) {
    const auto digit = [&](const Entry& entry) { return (entry.first >> shift) % Counts().size(); };
    Counts starts = {};
    for (const Entry& entry : entries) ++starts[digit(entry)];
    if (starts[digit(entries[0])] == std::ssize(entries)) continue;
    std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), int64_t{0});
    for (const Entry& entry : entries) sorted[starts[digit(entry)]++] = entry;
    entries.swap(sorted);
  }
}

}  // namespace

std::vector<int64_t> Rank(const float* values, int64_t count, int64_t step, int64_t wanted,
                          bool greatest) {
  if (wanted == 0) return {};
  std::vector<uint32_t> keys(count);
  for (int64_t i = 0; i < count; ++i) keys[i] = KeyOf(values[i * step]) ^ (greatest ? ~0U : 0U);
  const uint32_t bound = Bound(keys, wanted);
  // With room for one more, no branch has to guess which are taken.
  std::vector<Entry> entries(
      std::ranges::count_if(keys, [&](uint32_t key) { return key <= bound; }) + 1);
  Entry* next = entries.data();
  for (int64_t i = 0; i < count; ++i) {
    *next = {keys[i], i};
    next += keys[i] <= bound ? 1 : 0;
  }
  entries.pop_back();
  SortStably(entries);
  std::vector<int64_t> positions(wanted);
  for (int64_t i = 0; i < wanted; ++i) positions[i] = entries[i].second;
  return positions;
}

}  // namespace onnxopt::cpu
