// The slots and values of an If, Loop or Scan that must be on one side, since the node itself moves
// no data.
#ifndef ONNXOPT_PASSES_PLACEMENT_TIES_H_
#define ONNXOPT_PASSES_PLACEMENT_TIES_H_

#include <cstdint>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "onnxopt/graph.h"

namespace onnxopt {

struct Tie {
  enum class Kind : uint8_t { kBranchResult, kCarried, kScannedInput, kScannedOutput };

  Kind kind = Kind::kCarried;
  absl::InlinedVector<Use, 2> slots;      // Of the node, and of its graphs' return nodes.
  absl::InlinedVector<Value*, 2> values;  // A body's input, and the node's result.
};

// What is in no tie is a condition, a trip count or a counter, and is on the host.
std::vector<Tie> TiesOf(Node& control_flow);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_PLACEMENT_TIES_H_
