// The greatest of many floats, in order, by radix: comparisons would mostly be mispredicted.
#ifndef ONNXOPT_RUNTIME_CPU_RANKING_H_
#define ONNXOPT_RUNTIME_CPU_RANKING_H_

#include <cstdint>
#include <vector>

namespace onnxopt::cpu {

// The positions of the `wanted` greatest or least of `count` values that are `step` apart, the best
// first. Equal values keep their order, and a NaN is greater than every number.
std::vector<int64_t> Rank(const float* values, int64_t count, int64_t step, int64_t wanted,
                          bool greatest);

}  // namespace onnxopt::cpu

#endif  // ONNXOPT_RUNTIME_CPU_RANKING_H_
