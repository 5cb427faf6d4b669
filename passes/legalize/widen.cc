#include "ir/ops/elementwise.h"
#include "ir/support/op_list.h"
#include "passes/legalize/rewrites.h"
#include "passes/rewrite/disputes.h"

namespace onnxopt {
namespace {

// Each result is one of the operands' elements, an index or a truth value, so any type that holds
// the elements will do.
constexpr std::string_view kSelecting =
    "ArgMax ArgMin Clip Compress Concat DepthToSpace Equal Expand Flatten Gather GatherElements "
    "GatherND Greater GreaterOrEqual Less LessOrEqual Max Min NonZero Pad Relu Reshape "
    "ReverseSequence ScatterElements ScatterND Sign Slice SpaceToDepth Split Squeeze Tile TopK "
    "Transpose Trilu Unsqueeze Where";
// The same, but for what they make of nothing: the least or the greatest value of the type.
constexpr std::string_view kExtremes = "ReduceMax ReduceMin";
// The low bits of the result follow from the low bits of the operands.
constexpr std::string_view kWrapping = "Abs Add CumSum MatMul Mul Neg Sub";
// Their results depend on the type itself, not just on its precision.
constexpr std::string_view kTypeBound =
    "Bernoulli BitCast Cast CastLike DequantizeLinear Dropout Multinomial QLinearMatMul "
    "QuantizeLinear RandomNormalLike RandomUniformLike Range Resize Upsample";

// The slot whose type is the node's element type, and the one that must stay a boolean.
int DataSlot(const Node& node) { return node.op == "Where" ? 1 : 0; }
bool IsCondition(const Node& node, int slot) {
  return (node.op == "Where" && slot == 0) || (node.op == "Compress" && slot == 1);
}

bool OnlySelects(const Node& node, const Fact& data) {
  if (IsAmong(node.op, kExtremes)) return data.shape && Below(0, Product(*data.shape));
  return IsAmong(node.op, kSelecting) && node.GetString("reduction", "none") == "none";
}

std::vector<DType> WiderTypes(const Node& node, const Fact& data) {
  if (IsHalf(data.dtype)) {
    return IsAmong(node.op, kTypeBound) ? std::vector<DType>() : std::vector{DType::kFloat32};
  }
  const bool selects = OnlySelects(node, data);
  const bool integer = IsInteger(data.dtype) && BitWidth(data.dtype) >= 8;
  std::vector<DType> types;
  if (integer ? !selects && !IsAmong(node.op, kWrapping) : !selects || data.dtype != DType::kBool) {
    return types;
  }
  const int bits = BitWidth(data.dtype);
  if (bits < 32) types.push_back(DType::kInt32);
  if (bits < 32 && selects) types.push_back(DType::kFloat32);
  const bool misorders = data.dtype == DType::kUint32 && IsAmong(node.op, kMisorderingInt64);
  if (bits < 64 && !misorders) types.push_back(DType::kInt64);
  if (bits == 32 && selects) types.push_back(DType::kFloat64);
  return types;
}

Draft BetweenCasts(const Node& node, const Shapes& shapes, DType narrow, DType wide) {
  Draft draft(node, shapes, node.opset());
  std::vector<Value*> values = draft.inputs();
  for (int slot = 0; slot < node.num_inputs(); ++slot) {
    if (values[slot] == nullptr || IsCondition(node, slot)) continue;
    if (shapes[*node.input(slot)].dtype == narrow) values[slot] = draft.Cast(values[slot], wide);
  }
  // An absent bound is the narrow type's largest number.
  if (node.op == "Clip" && IsHalf(narrow) && ClipLimit(node, narrow) != ClipLimit(node, wide) &&
      node.opset() >= 11) {
    values.resize(3);
    for (const int slot : {1, 2}) {
      const double limit = (slot == 1 ? -1 : 1) * ClipLimit(node, narrow);
      if (values[slot] == nullptr) values[slot] = draft.Scalar(wide, limit);
    }
  }
  const Node& widened = draft.AddLike(node, values);
  values.assign(widened.outputs().begin(), widened.outputs().end());
  for (int slot = 0; slot < node.num_outputs(); ++slot) {
    if (values[slot] == nullptr || node.op == "Equal") continue;
    if (shapes[*node.output(slot)].dtype == narrow) values[slot] = draft.Cast(values[slot], narrow);
  }
  draft.Return(values);
  return draft;
}

}  // namespace

std::vector<Draft> Widen(const Node& node, const Shapes& shapes) {
  std::vector<Draft> drafts;
  if (const Value* data = node.input(DataSlot(node))) {
    for (const DType wide : WiderTypes(node, shapes[*data])) {
      drafts.push_back(BetweenCasts(node, shapes, shapes[*data].dtype, wide));
    }
  }
  return drafts;
}

}  // namespace onnxopt
