// Splits the GPU's part of a placed model over several GPUs.
#ifndef ONNXOPT_PASSES_PLACEMENT_STAGES_H_
#define ONNXOPT_PASSES_PLACEMENT_STAGES_H_

#include <vector>

#include "onnxopt/target.h"
#include "passes/placement/cost_model.h"

namespace onnxopt {

// Sets the GPU of every node, value and slot of an assigned model. `room` has, for each GPU, the
// bytes of weights and state that it can take; empty means any. Returns the bytes that each got.
std::vector<double> SplitIntoStages(Model& model, const TargetSet& targets, const Options& options,
                                    const Shapes& shapes, absl::Span<const double> room);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_PLACEMENT_STAGES_H_
