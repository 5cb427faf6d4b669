// What the families of operators share.
//
// An expansion holds for every input, NaN, infinities and empty tensors included. One that does
// arithmetic on floats differs from a kernel only by rounding.
#ifndef ONNXOPT_IR_OPS_DEFS_FAMILY_H_
#define ONNXOPT_IR_OPS_DEFS_FAMILY_H_

#include <climits>
#include <initializer_list>
#include <numeric>

#include "ir/ops/builtin.h"
#include "ir/shapes/join.h"
#include "onnxopt/axes.h"
#include "onnxopt/elements.h"
#include "onnxopt/status.h"

namespace onnxopt {

void AddActivationOps(OpRegistry& ops);
void AddArithmeticOps(OpRegistry& ops);
void AddCacheOps(OpRegistry& ops);
void AddContainerOps(OpRegistry& ops);
void AddConversionOps(OpRegistry& ops);
void AddImageOps(OpRegistry& ops);
void AddIndexingOps(OpRegistry& ops);
void AddMlOps(OpRegistry& ops);
void AddMovementOps(OpRegistry& ops);
void AddNormalizationOps(OpRegistry& ops);
void AddProductOps(OpRegistry& ops);
void AddReductionOps(OpRegistry& ops);
void AddReshapingOps(OpRegistry& ops);
void AddSignalOps(OpRegistry& ops);
void AddWindowOps(OpRegistry& ops);

// Adds `def` under each of `names`, which have spaces between.
void AddEach(OpRegistry& ops, std::string_view names, OpDef def);

inline constexpr Slots k0 = 1, k1 = 2, k2 = 4, k3 = 8, k4 = 16;
inline constexpr uint32_t kMoves = kOnlyMoves | kSelects;
// Inputs of which `slots` hold sizes, axes or the like.
constexpr OpInputs WithSizes(int required, Slots slots, Slots same_type = 0) {
  return {.required = required, .same_type = same_type, .integers = slots, .host = slots};
}

// The largest table that an expansion may add to the model.
inline constexpr int64_t kMaxTableElements = 1 << 18;
// For an operator whose body in ONNX is numerically sound. Of the rest, some overflow, cancel or
// round where kernels do not, some differ at an edge, some draw other random numbers, and some are
// loops. `constant` may change the body's constants.
Value* ExpandByOnnxWith(Expansion& b, Tensor (*constant)(const Tensor&));
inline Value* ExpandByOnnx(Expansion& b) { return ExpandByOnnxWith(b, nullptr); }
// Null for a diagonal, for one sum over several sizes that are not constant, and where half
// precision would round more than once.
Value* ExpandEinsum(Expansion& b);

inline std::vector<int64_t> AxesBetween(int64_t first, int64_t last) {
  std::vector<int64_t> axes(last - first);
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

inline int64_t Along(const Node& node, std::string_view attribute, size_t axis, int64_t fallback) {
  const absl::Span<const int64_t> values = node.GetInts(attribute);
  return axis < values.size() ? values[axis] : fallback;
}

// Empty for an unknown or negative rank.
std::optional<Shape> UnknownSizes(std::optional<int64_t> rank);

inline constexpr double kSumBytes = 8;  // Of an accumulator in a fold's scratch memory.
// For an operator that may combine each element with a whole line of others.
Demand LineByLineDemand(const Operands& in, const Fact& result);

using Finding = std::optional<Dispute>;
inline Finding OverElements(bool found, std::string_view subject) {
  return found ? Finding({Dispute::Over::kElements, subject}) : std::nullopt;
}
inline Finding OverSizes(std::string_view subject) {
  return Dispute{Dispute::Over::kSizes, subject};
}

// For OpDef::adapt.
inline absl::Status MeaningChanged(bool changed) {
  return changed ? Unsupported("the operator's meaning changed in between") : absl::OkStatus();
}
inline absl::Status ModeIsMissing(bool missing) {
  return missing ? Unsupported("its mode does not exist there") : absl::OkStatus();
}

}  // namespace onnxopt

#endif  // ONNXOPT_IR_OPS_DEFS_FAMILY_H_
