#include "passes/planning/fastest_axes.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "onnxopt/status.h"
#include "passes/fusion/patterns.h"

namespace onnxopt {
namespace {

// The axis of a view's input whose elements are as far apart as those of `axis`.
int AxisBeforeView(const Shape& source, const Shape& result, int axis) {
  const double step = EstimateProduct(absl::MakeSpan(result).subspan(axis + 1));
  for (int i = static_cast<int>(source.size()); i-- > 0;) {
    if (source[i] != 1 && EstimateProduct(absl::MakeSpan(source).subspan(i + 1)) == step) return i;
  }
  return -1;
}

int AxisBefore(const Value& result, int slot, int axis, const Shapes& shapes) {
  const Node& node = *result.producer();
  const Fact& source = shapes[*node.input(slot)];
  if (axis < 0 || axis >= shapes[result].rank() || !source.shape) return -1;
  if (IsView(node))
    return slot > 0 ? -1 : AxisBeforeView(*source.shape, *shapes[result].shape, axis);
  if (slot < MovedInputs(node)) {
    if (const absl::StatusOr<Movement> movement = MovementOf(result, shapes, slot); movement.ok()) {
      const auto* found = std::ranges::find(*movement, axis, &MovedAxis::from);
      return found != movement->end() ? static_cast<int>(found - movement->begin()) : -1;
    }
  }
  return std::max(axis + source.rank() - shapes[result].rank(), -1);
}

}  // namespace

std::optional<int> WorkingAxis(const Node& node, const Shapes& shapes) {
  const std::optional<FusedKind> kind = FusedKindOf(node);
  if (kind == FusedKind::kConv || node.Is("Conv") || node.Is("ConvTranspose")) return 1;
  if (kind != FusedKind::kNorm && !IsRowsOperator(node)) return std::nullopt;
  const absl::StatusOr<RowsMatch> rows =
      kind ? ReadRowsCall(FusedCall(node), shapes) : ReadRowsOperator(node);
  const int rank = shapes[*node.output()].rank();
  if (rows.ok() && rows->groups) return 1;
  return rows.ok() && !rows->to_last ? NormalizeAxis(rows->axis, rank).value_or(-1) : rank - 1;
}

std::vector<int> FastestAxes(const Node& node, const Shapes& shapes, int axis) {
  std::vector<int> axes(node.num_inputs(), -1);
  if (!FusedKindOf(node)) {
    for (int slot = 0; slot < node.num_inputs(); ++slot) {
      if (node.input(slot) == nullptr) continue;
      // A Concat's parts are alike, and there may be thousands.
      axes[slot] =
          slot > 0 && node.Is("Concat") ? axes[0] : AxisBefore(*node.output(), slot, axis, shapes);
    }
    return axes;
  }
  const FusedCall call(node);
  const Shapes facts = call.Facts(shapes);
  absl::flat_hash_map<const Value*, int> found;
  for (const Value* output : call.body().outputs()) found[output] = axis;
  const absl::StatusOr<RowsMatch> rows =
      FusedKindOf(node) == FusedKind::kNorm ? ReadRowsCall(call, shapes) : Unsupported();
  if (rows.ok()) found[rows->x] = axis;
  for (const Node* inner = call.body().return_node().previous(); !inner->is_return();
       inner = inner->previous()) {
    for (const Value* output : inner->outputs()) {
      for (int slot = 0; found.contains(output) && slot < inner->num_inputs(); ++slot) {
        const Value* input = inner->input(slot);
        const int before = input ? AxisBefore(*output, slot, found[output], facts) : -1;
        if (before >= 0) found.try_emplace(input, before);
      }
    }
  }
  for (const auto& [value, before] : found) {
    if (const int slot = call.InputSlot(value); slot >= 0) axes[slot] = before;
  }
  return axes;
}

}  // namespace onnxopt
