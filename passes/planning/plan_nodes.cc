#include "passes/planning/plan_nodes.h"

#include <string>

namespace onnxopt {

std::string EnsureIdentityFunction(Model& model, std::string_view op, DType dtype) {
  // ONNX Runtime has no Identity for elements of under 8 bits, but casts them to their own type.
  const bool packed = BitWidth(dtype) > 0 && BitWidth(dtype) < 8;
  std::string overload = packed ? "packed" : "";
  if (model.FindFunction(kPlanDomain, op, overload) != nullptr) return overload;
  // A model of other domains alone has no version of ONNX's to share with the function.
  constexpr int kFallbackOpset = 18;
  if (model.opset() == 0) model.SetOpset("", kFallbackOpset);
  model.SetOpset(kPlanDomain, 1);
  Function& function = model.AddFunction(kPlanDomain, std::string(op), overload);
  function.opsets = {{"", model.opset()}};
  Graph& body = function.body;
  Value* x = &body.AddInput("x");
  body.AddOutput(
      *(packed ? body.AddNode("CastLike", {x, x}, {"y"}) : body.AddNode("Identity", {x}, {"y"}))
           .output());
  return overload;
}

}  // namespace onnxopt
