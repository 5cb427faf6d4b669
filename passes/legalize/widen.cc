#include "passes/legalize/widen.h"

#include "onnxopt/elements.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

bool IsCondition(const Node& node, int slot) {
  const OpDef* def = FindOp(node);
  return def != nullptr && HasSlot(def->inputs.conditions, slot);
}

// Then any type that holds the elements will do.
bool OnlySelects(const Node& node, const Fact& data) {
  if (HasTrait(node, kSelectsUnlessEmpty)) return data.shape && Below(0, Product(*data.shape));
  return HasTrait(node, kSelects) && node.GetString("reduction", "none") == "none";
}

std::vector<DType> WiderTypes(const Node& node, const Fact& data) {
  if (IsHalf(data.dtype)) {
    return HasTrait(node, kTypeBound) ? std::vector<DType>() : std::vector{DType::kFloat32};
  }
  const bool selects = OnlySelects(node, data);
  const bool integer = IsInteger(data.dtype) && BitWidth(data.dtype) >= 8;
  std::vector<DType> types;
  if (integer ? !selects && !HasTrait(node, kWraps) : !selects || data.dtype != DType::kBool) {
    return types;
  }
  const int bits = BitWidth(data.dtype);
  if (bits < 32) types.push_back(DType::kInt32);
  if (bits < 32 && selects) types.push_back(DType::kFloat32);
  const bool misorders = data.dtype == DType::kUint32 && HasTrait(node, kMisordersInt64);
  if (bits < 64 && !misorders) types.push_back(DType::kInt64);
  if (bits == 32 && selects) types.push_back(DType::kFloat64);
  return types;
}

absl::StatusOr<Body> BetweenCasts(const Node& node, const Shapes& shapes, DType narrow,
                                  DType wide) {
  Expansion b(node, shapes, node.graph().model().opset());
  std::vector<Value*> values = b.inputs();
  for (int slot = 0; slot < node.num_inputs(); ++slot) {
    if (b.in()[slot].dtype == narrow && !IsCondition(node, slot))
      values[slot] = b.Cast(values[slot], wide);
  }
  Node& copy = b.AddLike(node, values);
  if (const OpDef* def = FindOp(node); def != nullptr && def->adapt) {
    RETURN_IF_ERROR(def->adapt(b, copy, wide));
  }
  for (int slot = 0; slot < node.num_outputs(); ++slot) {
    if (node.output(slot) == nullptr) continue;
    const bool narrows = b.result(slot).dtype == narrow && !HasTrait(node, kCompares);
    b.SetResult(slot, narrows ? b.Cast(copy.output(slot), narrow) : copy.output(slot));
  }
  return std::move(b).Finish();
}

}  // namespace

std::vector<Body> Widen(const Node& node, const Shapes& shapes) {
  std::vector<Body> bodies;
  const Value* data = node.input(IsCondition(node, 0) ? 1 : 0);
  if (data == nullptr) return bodies;
  for (const DType wide : WiderTypes(node, shapes[*data])) {
    absl::StatusOr<Body> body = BetweenCasts(node, shapes, shapes[*data].dtype, wide);
    if (body.ok()) bodies.push_back(*std::move(body));
  }
  return bodies;
}

}  // namespace onnxopt
