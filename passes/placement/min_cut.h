// Splitting vertices between two sides at the least cost.
#ifndef ONNXOPT_PASSES_PLACEMENT_MIN_CUT_H_
#define ONNXOPT_PASSES_PLACEMENT_MIN_CUT_H_

#include <optional>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "onnxopt/plan.h"

namespace onnxopt {

// Whole numbers keep the minimum exact, and 128 bits leave room for rules that outweigh any time.
using CutCost = __int128;

struct CutProblem {
  struct Vertex {
    CutCost on_host = 0;
    CutCost on_gpu = 0;
    std::optional<Side> fixed = std::nullopt;
  };
  // Costs `upload` or `download` once if any reader is on the other side from the writer.
  struct Net {
    int writer = 0;
    absl::InlinedVector<int, 2> readers;
    CutCost upload = 0;
    CutCost download = 0;
  };

  // One side a vertex. Of several cheapest answers, the one with the fewest vertices on the GPU.
  // No cost may be negative, and their sum must stay under 2^120.
  std::vector<Side> Solve() const;
  CutCost CostOf(const std::vector<Side>& sides) const;

  std::vector<Vertex> vertices;
  std::vector<Net> nets;
};

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_PLACEMENT_MIN_CUT_H_
