#ifndef ONNXOPT_PASSES_PLANNING_PACKER_SEARCH_H_
#define ONNXOPT_PASSES_PLANNING_PACKER_SEARCH_H_

#include <cstdint>

#include "passes/planning/packer/effort.h"
#include "passes/planning/packer/instance.h"

namespace onnxopt::packing {

enum class Outcome : uint8_t { kFound, kImpossible, kGaveUp };

// The steps that one descent of the search takes, roughly. A smaller budget is wasted on it.
int64_t StepsPerDescent(const Instance& instance);

// Looks for a packing no higher than `capacity`, and writes `offsets` if it finds one.
// Given enough steps it never gives up.
Outcome Search(const Instance& instance, int64_t capacity, Budget& budget, Random& random,
               Offsets& offsets);

}  // namespace onnxopt::packing

#endif  // ONNXOPT_PASSES_PLANNING_PACKER_SEARCH_H_
