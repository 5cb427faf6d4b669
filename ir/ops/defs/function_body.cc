// ONNX's function body as an expansion.
#include "ir/onnx/schemas.h"
#include "ir/ops/defs/family.h"
#include "onnxopt/edit.h"
#include "onnxopt/weights.h"

namespace onnxopt {
namespace {

// Bodies serve every type, so they are full of casts that the types at hand settle.
Value* SettleCast(const Node& node, const Shapes& shapes, Value* operand, Builder& b) {
  if (!node.Is("Cast") && !node.Is("CastLike") && !node.Is("Identity")) return nullptr;
  const DType to = shapes[*node.output()].dtype;
  if (to == DType::kUndefined || (IsFloat(to) && BitWidth(to) <= 8)) return nullptr;
  return shapes[*node.input(0)].dtype == to ? operand : b.Cast(operand, to);
}

}  // namespace

Value* ExpandByOnnxWith(Expansion& b, Tensor (*constant)(const Tensor&)) {
  std::vector<Type> types;
  for (int slot = 0; slot < b.in().size(); ++slot) types.push_back(TypeOf(b.in()[slot]));
  const auto expanded = ExpandFunctionOp(b.node(), types);
  if (!expanded.ok()) return nullptr;
  const Graph& body = (*expanded)->graph();
  for (Node& member : body.nodes()) {
    if (!member.domain.empty() || !member.subgraphs().empty()) return nullptr;
    if (member.Is("Constant") && !LiftConstant(member).ok()) return nullptr;
  }
  const absl::StatusOr<Shapes> inner = InferShapes(**expanded);
  if (!inner.ok()) return nullptr;

  b.UseOpset((*expanded)->opset());
  ValueMapping mapping;
  size_t formal = 0;
  for (Value* input : b.inputs()) {
    if (input != nullptr && formal < body.inputs().size()) mapping[body.inputs()[formal++]] = input;
  }
  for (const Value* weight : body.initializers()) {
    const Tensor& tensor = *weight->initializer();
    mapping[weight] = b.Constant(constant != nullptr ? constant(tensor) : tensor);
  }
  for (const Node& member : body.nodes()) {
    // Bodies compute their axes from the rank, which no provider should be left to do.
    if (member.num_outputs() == 1 && (*inner)[*member.output()].constant) {
      mapping[member.output()] = b.Constant(*(*inner)[*member.output()].constant);
    } else if (Value* settled = SettleCast(member, *inner, mapping[member.input(0)], b)) {
      mapping[member.output()] = settled;
    } else {
      std::vector<Value*> inputs;
      for (const Value* input : member.inputs()) inputs.push_back(mapping[input]);
      const Node& copy = b.AddLike(member, inputs);
      for (int slot = 0; slot < copy.num_outputs(); ++slot) {
        mapping[member.output(slot)] = copy.output(slot);
      }
    }
  }
  size_t result = 0;
  for (int slot = 0; slot < b.node().num_outputs() && result < body.outputs().size(); ++slot) {
    if (b.node().output(slot) != nullptr) b.SetResult(slot, mapping[body.outputs()[result++]]);
  }
  return b.node().output() != nullptr ? mapping[body.outputs()[0]] : nullptr;
}

}  // namespace onnxopt
