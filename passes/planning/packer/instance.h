// The form of a packing problem that the algorithms share.
#ifndef ONNXOPT_PASSES_PLANNING_PACKER_INSTANCE_H_
#define ONNXOPT_PASSES_PLANNING_PACKER_INSTANCE_H_

#include <cstdint>
#include <span>
#include <vector>

#include "onnxopt/packer.h"

namespace onnxopt::packing {

// A buffer that is not empty. Time is counted in sections: the moments at which the set of live
// buffers is maximal. Two lifetimes overlap exactly when they share a section.
struct Item {
  int lower = 0;
  int upper = 0;
  int64_t size = 0;  // Aligned.
  int buffer = 0;    // The index in the caller's problem.

  int length() const { return upper - lower; }
  bool Overlaps(const Item& other) const { return lower < other.upper && other.lower < upper; }
};

using Offsets = std::vector<int64_t>;  // One for each item.

// Items that constrain no item outside the instance.
struct Instance {
  std::vector<Item> items;                  // By ascending `lower`.
  std::vector<int64_t> load;                // The bytes live in each section.
  std::vector<std::vector<int>> conflicts;  // For each item; empty if no item has any.
  int64_t num_pairs = 0;                    // Pairs that overlap in time or conflict.

  int size() const { return static_cast<int>(items.size()); }
  int num_sections() const { return static_cast<int>(load.size()); }
  std::span<const int> ConflictsOf(int item) const {
    return conflicts.empty() ? std::span<const int>() : conflicts[item];
  }
  int64_t LowerBound() const;
  int64_t Height(const Offsets& offsets) const;
  // For each item, the highest load during its lifetime.
  std::vector<int64_t> PeakLoads() const;
};

// Cuts a valid problem wherever no lifetime and no conflict crosses.
std::vector<Instance> SplitIntoInstances(const PackProblem& problem, int64_t alignment);

}  // namespace onnxopt::packing

#endif  // ONNXOPT_PASSES_PLANNING_PACKER_INSTANCE_H_
