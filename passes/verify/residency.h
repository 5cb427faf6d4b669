// The rules of a plan that concern one node at a time.
#ifndef ONNXOPT_PASSES_VERIFY_RESIDENCY_H_
#define ONNXOPT_PASSES_VERIFY_RESIDENCY_H_

#include "absl/status/status.h"
#include "onnxopt/graph.h"
#include "onnxopt/shapes.h"

namespace onnxopt {

// Checks that every node stands on a stream of its device, reads and writes values where they live,
// and declares only aliases that its operator allows at all sizes. Says nothing of order.
absl::Status CheckResidency(const Model& model, const Shapes& symbolic);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_VERIFY_RESIDENCY_H_
