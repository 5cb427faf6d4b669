// Two ways to turn an order of the items into a packing.
#ifndef ONNXOPT_PASSES_PLANNING_PACKER_GREEDY_H_
#define ONNXOPT_PASSES_PLANNING_PACKER_GREEDY_H_

#include <span>

#include "passes/planning/packer/instance.h"

namespace onnxopt::packing {

// Puts each item in turn into the lowest hole. Its time grows with `instance.num_pairs`.
Offsets FirstFit(const Instance& instance, std::span<const int> order);

// Fills the arena from the bottom, as Burke, Kendall and Whitwell's best-fit rule fills a strip:
// the lowest stretch of the skyline takes the first item of `order` whose lifetime lies inside it,
// or else rises to its lower neighbour. Its time does not grow with the number of overlaps.
// It ignores `instance.conflicts`.
Offsets FillSkyline(const Instance& instance, std::span<const int> order);

}  // namespace onnxopt::packing

#endif  // ONNXOPT_PASSES_PLANNING_PACKER_GREEDY_H_
