// The most bytes that each tensor can take at given input sizes.
#ifndef ONNXOPT_PASSES_PLANNING_SIZE_BOUNDS_H_
#define ONNXOPT_PASSES_PLANNING_SIZE_BOUNDS_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "onnxopt/graph.h"

namespace onnxopt {

// By Value::id(). An axis counts at the upper bound that follows from the inputs' sizes, and
// failing that at its declared size. Empty where an axis has neither, and for what is no tensor of
// numbers.
using SizeBounds = std::vector<std::optional<int64_t>>;

absl::StatusOr<SizeBounds> BoundSizes(const Model& model, const InputShapes& inputs);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_PLANNING_SIZE_BOUNDS_H_
