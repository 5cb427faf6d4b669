// The sizes that --dim, --shape and --max-dim give.
#ifndef ONNXOPT_PASSES_MANAGER_GIVEN_SIZES_H_
#define ONNXOPT_PASSES_MANAGER_GIVEN_SIZES_H_

#include <string>

#include "onnxopt/analyses.h"

namespace onnxopt {

// Fails when Options::dims names an axis, or a part of one, that no input has. Under a memory limit
// any value may have it. A pipeline checks this as it starts, since passes take names out.
absl::Status CheckAxisNames(const Model& model, const Options& options);

// For each input that has a limited axis, the most that its axes can be; -1 for the others.
absl::StatusOr<InputShapes> InputLimits(const Model& model, const Options& options);

// The facts for which `plan` has its offsets.
absl::StatusOr<std::shared_ptr<const Shapes>> ShapesOfPlan(const Model& model,
                                                           const ModelPlan& plan,
                                                           Analyses& analyses);

// The facts that costs rest on: at the given sizes, and else at the limits. Null if there are no
// limits, or they cannot all be met at once.
std::shared_ptr<const Shapes> ShapesAtLimits(const Model& model, InputShapes given,
                                             const InputShapes& limits, Analyses& analyses);

// Those, or without them the facts at the sizes that `options` give.
absl::StatusOr<std::shared_ptr<const Shapes>> ShapesForCosts(const Model& model,
                                                             const Options& options,
                                                             Analyses& analyses);

// The flag that gives a size to an open axis of `input`, such as "--dim batch=N". `fact` is the
// input's at the sizes of `options`.
std::string SizingFlag(const Value& input, const Fact& fact, const Options& options);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_MANAGER_GIVEN_SIZES_H_
