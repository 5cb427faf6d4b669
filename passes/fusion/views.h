// A value as the bytes of another, from which it follows by nodes that only move elements. Products
// and attention read their operands so, and those nodes then never run.
//
// Each axis is a list of runs, as in CuTe's layouts. So a Reshape can merge axes that are not
// neighbours in memory, as long as a later one splits them again or the kernel takes both runs.
#ifndef ONNXOPT_PASSES_FUSION_VIEWS_H_
#define ONNXOPT_PASSES_FUSION_VIEWS_H_

#include <optional>

#include "absl/container/inlined_vector.h"
#include "onnxopt/axes.h"
#include "onnxopt/movement.h"

namespace onnxopt {

// The logical axes in the order of memory, outermost first.
Axes MemoryOrder(int rank, Layout layout);

struct View {
  struct Run {
    Dim size;
    Dim step;  // In elements.
  };
  using Runs = absl::InlinedVector<Run, 2>;  // The outermost first. None has the size 1.

  static View Of(const Shape& shape, Layout layout);

  // These are empty unless the result is a view at every size.
  std::optional<View> Reshaped(const Shape& shape) const;
  std::optional<View> Moved(const Movement& movement, const Shape& result) const;

  int rank() const { return static_cast<int>(axes.size()); }
  // Of an axis of at most one run; a negative one counts from the end. Zero where it has none.
  Dim step(int axis) const;

  absl::InlinedVector<Runs, 5> axes;
  Dim offset;
};

// The node as ReadMovement gives it, for its output `value`.
absl::StatusOr<Movement> MovementOf(const Value& value, const Shapes& shapes, int input = 0);

// Whether the node moves elements along their own axes, so that it can read any layout as a view.
inline bool KeepsLayout(const Node& node) { return node.Is("Slice") || node.Is("Split"); }

// How often a Gather that writes `value` repeats each entry of its axis, in order; else zero.
int64_t HeadRepeats(const Value& value, const Shapes& shapes);

// The operand whose elements the writer of `value` moves, or scales by a constant. Null if it has
// no writer. In a fused call's body, the walk from a product's operand ends at an input.
Value* Upstream(const Value& value, const Shapes& shapes);

// `value` in the memory of `source`, which is upstream of it. Scalings are left out.
std::optional<View> ViewOf(const Value& value, const Value& source, Layout layout,
                           const Shapes& shapes);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_FUSION_VIEWS_H_
