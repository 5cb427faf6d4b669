#include "ir/onnx/schemas.h"
#include "ir/support/text.h"
#include "onnxopt/op.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

absl::Status CheckWithDefinition(const Node& node, const Shapes& shapes) {
  // Types alone, since a graph that never runs may be ill-shaped.
  std::vector<Fact> types(node.num_inputs());
  std::vector<const Fact*> inputs(types.size());
  for (int slot = 0; slot < node.num_inputs(); ++slot) {
    if (node.input(slot) == nullptr) continue;
    inputs[slot] = &(types[slot] = FactOf(TypeOf(*node.input(slot), shapes)));
  }
  return InferOutputs(node, inputs).status();
}

}  // namespace

absl::Status CheckNode(const Node& node, const Shapes& shapes) {
  const Model& model = node.graph().model();
  // Inference checks graphs and calls. A model that is built in memory may import no opset at all.
  if (model.opset() == 0 || node.domain == kPlanDomain) return absl::OkStatus();
  if (!node.subgraphs().empty()) return CheckAttributeNames(node);
  if (node.opset() == 0) {
    return Invalid("the model does not import the domain '", Printable(node.domain), "'");
  }
  if (model.FindFunction(node) != nullptr) return absl::OkStatus();
  const OpDef* def = FindOp(node);
  const bool is_onnx =
      (node.domain.empty() || node.domain.starts_with("ai.onnx.")) && !HasTrait(node, kForeign);
  if (!is_onnx || (def != nullptr && OpRegistry().Find(node.domain, node.op) == nullptr)) {
    return def != nullptr ? CheckWithDefinition(node, shapes) : absl::OkStatus();
  }
  std::vector<Type> inputs;
  for (const Value* input : node.inputs())
    inputs.push_back(input ? TypeOf(*input, shapes) : Type());
  std::vector<DType> outputs;
  for (const Value* output : node.outputs()) {
    const bool is_tensor = output != nullptr && shapes[*output].is_tensor();
    outputs.push_back(is_tensor ? shapes[*output].dtype : DType::kUndefined);
  }
  return CheckWithOnnx(node, inputs, outputs);
}

}  // namespace onnxopt
