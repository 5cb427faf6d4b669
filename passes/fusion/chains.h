// Chains: elementwise work and the movement around it, for which a GPU kernel is generated.
//
// The kernel computes a chain at each position of its result, and reads an operand once for each
// path of movements that leads to it. A node that only moves elements costs nothing there, so any
// number of groups may each take a copy of it. It runs by itself only if some reader has not.
#ifndef ONNXOPT_PASSES_FUSION_CHAINS_H_
#define ONNXOPT_PASSES_FUSION_CHAINS_H_

#include <optional>
#include <vector>

#include "onnxopt/pattern.h"

namespace onnxopt {

inline constexpr int kMostIndexedAxes = 6;
// A Concat of more inputs than this reads them from a table, so they are operands of the call.
inline constexpr int kMostComputedParts = 4;

// Whether each element of the node's one result follows from the same element of its first input,
// and of the others, which broadcast or lie along ParameterAxis.
bool IsPointwise(const Node& node, const Shapes& shapes);
// The axis of the first input along which the others lie, if they do not broadcast.
std::optional<int64_t> ParameterAxis(const Node& node);

// What `fuse` knows of a model while its groups claim nodes.
struct Claims {
  bool IsBefore(const Node& a, const Node& b) const {
    return b.is_return() || positions[a.id()] < positions[b.id()];
  }
  // Whether a kernel can fold the writer of `value` into its indices, beside the nodes of `m`.
  bool Moves(const Value& value, const Match& m) const;

  const Shapes& shapes;        // Of inputs that are not empty.
  std::vector<int> positions;  // These two are by Node::id().
  std::vector<bool> copied;    // Some group has a copy, so none may have it as a result.
  bool has_convolutions = false;
};

// Whether a chain may end in this value.
bool EndsChain(const Value& value, const Match& m, const Claims& claims);

// Adds to `m` what follows `result` element by element, and returns the values that are then read
// outside it.
std::vector<Value*> GrowForwards(Match& m, Value& result, const Claims& claims);

// Adds to `m` the chain that computes `value`, as far as `operands`. A value of the same shape that
// is read further on too joins the `results`.
void GrowBackwards(Match& m, Value& value, absl::Span<Value* const> operands,
                   std::vector<Value*>& results, const Claims& claims);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_FUSION_CHAINS_H_
