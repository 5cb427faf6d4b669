// Static memory allocation: gives buffers with known lifetimes offsets in one arena.
#ifndef ONNXOPT_PACKER_H_
#define ONNXOPT_PACKER_H_

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"

namespace onnxopt {

// `size` bytes that are live during [lower, upper).
struct PackBuffer {
  int64_t lower = 0;
  int64_t upper = 0;
  int64_t size = 0;
};

struct PackProblem {
  std::vector<PackBuffer> buffers;
  // Pairs of indices into `buffers` that may not share bytes although their lifetimes are
  // disjoint, such as work on two streams.
  std::vector<std::pair<int, int>> conflicts;
};

struct PackOptions {
  // Some tens of milliseconds.
  static constexpr int64_t kDefaultMaxSteps = 20'000'000;

  // Offsets are multiples of this, and sizes are rounded up to it.
  int64_t alignment = 1;
  // If set, the first packing that fits is returned. Otherwise the lowest one found.
  std::optional<int64_t> capacity;
  // The work allowed after the greedy orders; 0 runs those alone. A step takes a nanosecond or two.
  int64_t max_steps = kDefaultMaxSteps;
  // Ends the search early. This is the only option that lets the clock affect the result.
  std::optional<double> time_limit_seconds;
};

struct Packing {
  std::vector<int64_t> offsets;  // One for each buffer.
  int64_t height = 0;            // The size of the arena.
  int64_t lower_bound = 0;       // The most bytes, aligned, live at once. It ignores `conflicts`.

  // How far `height` is above `lower_bound`, as a fraction of the bound.
  double gap() const;
};

// Tries greedy orders, then searches. docs/packing.md describes the algorithms.
class Packer {
 public:
  explicit Packer(PackOptions options = {}) : options_(options) {}

  // Fails with InvalidArgument for a malformed problem, and with ResourceExhausted when no packing
  // within the capacity exists or none was found in the budget; the message says which.
  absl::StatusOr<Packing> Pack(const PackProblem& problem) const;

 private:
  PackOptions options_;
};

}  // namespace onnxopt

#endif  // ONNXOPT_PACKER_H_
