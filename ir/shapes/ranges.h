// Inference for all input sizes up to a limit.
#ifndef ONNXOPT_IR_SHAPES_RANGES_H_
#define ONNXOPT_IR_SHAPES_RANGES_H_

#include <optional>

#include "onnxopt/shapes.h"

namespace onnxopt {

struct SizeRange {
  InputShapes fixed;   // The axes that have one size.
  InputShapes limits;  // The most that the others can be.

  friend bool operator==(const SizeRange&, const SizeRange&) = default;
};

// What the offsets in a plan are for.
SizeRange RecordedRange(const ModelPlan& plan);

// Each axis at its given size, or else at its limit.
InputShapes FillWithLimits(InputShapes given, const InputShapes& limits);

// Facts that hold wherever no input axis is zero or above its limit, and axes of one name and limit
// are equal. Without those two assumptions, the bounds of a Reshape are too wide to plan memory by.
absl::StatusOr<Shapes> InferRange(const Model& model, const SizeRange& range);

// The same with no limit. Without `ties`, names of axes count for nothing.
absl::StatusOr<Shapes> InferNonEmpty(const Model& model, bool ties);

// The most that a tensor takes; empty where that is unbounded or depends on data.
std::optional<int64_t> MostBytes(const Fact& fact);

}  // namespace onnxopt

#endif  // ONNXOPT_IR_SHAPES_RANGES_H_
