#include "passes/state/definitions.h"

#include <map>
#include <set>

#include "ir/ops/state.h"
#include "onnxopt/status.h"
#include "onnxopt/weights.h"
#include "passes/legalize/opset.h"

namespace onnxopt {
namespace {

// Equal for nodes that have one expansion.
std::string KeyOfExpansion(const Node& node, const Shapes& shapes) {
  std::string key = node.op;
  for (const Attribute& attribute : node.attributes()) key += EncodePlainAttribute(attribute);
  for (const Value* input : node.inputs()) {
    absl::StrAppend(&key, ";", input != nullptr ? TypeOf(shapes[*input]).ToString() : "");
  }
  return key;
}

void AddDefinition(const Node& call, const Body& body) {
  Model& model = call.graph().model();
  Function& function = model.AddFunction(call.domain, call.op);
  function.opsets = {{"", model.opset()}};
  for (const Attribute& attribute : call.attributes())
    function.attributes.push_back({attribute.name, {}});
  const Graph& graph = body.model->graph();
  ValueMapping mapping;
  for (int slot = 0; slot < call.num_inputs(); ++slot) {
    mapping[body.operands[slot]] = &function.body.AddInput(absl::StrCat("input", slot));
  }
  mapping.erase(nullptr);
  for (const Value* weight : graph.initializers()) {
    if (weight->uses().empty()) continue;
    Node& constant = function.body.AddNode("Constant", {}, {weight->name});
    constant.SetAttribute({"value", *weight->initializer()});
    mapping[weight] = constant.output();
  }
  for (const Node& node : graph.nodes()) CloneNode(node, function.body, nullptr, mapping);
  for (const Value* output : graph.outputs()) function.body.AddOutput(*mapping.at(output));
}

}  // namespace

absl::Status DefineStateOps(Model& model, PassContext& context) {
  std::vector<Node*> nodes;
  ForEachNode(model.graph(), [&](Node& node) {
    if (IsStateOp(node) && model.FindFunction(node) == nullptr) nodes.push_back(&node);
  });
  if (nodes.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const auto symbolic, context.analyses().Symbolic(model));
  Shapes shapes = *symbolic;
  std::map<std::string, std::string> names;
  for (Node* node : nodes) {
    // An expansion would hold a copy of a constant operand.
    for (const Value* input : node->inputs()) {
      if (input != nullptr) shapes.Mutable(*input).constant.reset();
    }
    std::string& name = names[KeyOfExpansion(*node, shapes)];
    if (!name.empty()) {
      node->op = name;
      continue;
    }
    absl::StatusOr<Body> body = ExpandAt(*node, shapes, model.opset());
    RETURN_IF_ERROR(Within(node->Describe(), body.status()));
    for (size_t number = model.functions().size(); name.empty() || model.FindFunction(*node);
         ++number) {
      name = node->op = absl::StrCat(PlanOpOf(*node), "_", number + 1);
    }
    AddDefinition(*node, *body);
  }
  model.Touch();
  return absl::OkStatus();
}

void UndefineStateOps(Model& model) {
  std::set<Function*> functions;
  ForEachNode(model.graph(), [&](Node& node) {
    if (!IsStateOp(node)) return;
    if (Function* function = model.FindFunction(node)) functions.insert(function);
    node.op = std::string(PlanOpOf(node));
  });
  model.EraseFunctions(std::vector(functions.begin(), functions.end()));
  model.Touch();
}

}  // namespace onnxopt
