#include "passes/plan_nodes.h"

#include <string>

namespace onnxopt {

void EnsureIdentityFunction(Model& model, std::string_view op) {
  if (model.FindFunction(kPlanDomain, op) != nullptr) return;
  // A model of other domains alone has no version of ONNX's to share with the function.
  constexpr int kFallbackOpset = 18;
  if (model.opset() == 0) model.SetOpset("", kFallbackOpset);
  model.SetOpset(kPlanDomain, 1);
  Function& function = model.AddFunction(kPlanDomain, std::string(op));
  function.opsets = {{"", model.opset()}};
  Graph& body = function.body;
  body.AddOutput(*body.AddNode("Identity", {&body.AddInput("x")}, {"y"}).output());
}

}  // namespace onnxopt
