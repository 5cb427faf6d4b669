// Which outputs of a model are which inputs of its next run.
#ifndef ONNXOPT_PASSES_STATE_PAIRS_H_
#define ONNXOPT_PASSES_STATE_PAIRS_H_

#include <vector>

#include "absl/status/statusor.h"
#include "onnxopt/pass.h"

namespace onnxopt {

// With their names alone, in the order of the outputs. Fails on a rule that matches nothing.
absl::StatusOr<std::vector<StatePair>> MatchStatePairs(const Model& model,
                                                       absl::Span<const StateRule> rules);

// Whether the state of a lowered model can stay as it is under `context`'s options.
bool KeepsStatePairs(const Model& model, const PassContext& context);

// Whether the model will run where state can be held in an order of its own.
absl::StatusOr<bool> MayStoreState(const PassContext& context);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_STATE_PAIRS_H_
