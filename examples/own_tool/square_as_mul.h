#ifndef ONNXOPT_EXAMPLES_OWN_TOOL_SQUARE_AS_MUL_H_
#define ONNXOPT_EXAMPLES_OWN_TOOL_SQUARE_AS_MUL_H_

#include <cstring>

#include "onnxopt/pass.h"

// Rewrites Pow(x, 2) as Mul(x, x).
struct SquareAsMul : onnxopt::Pass {
  Info info() const override {
    return {.name = "square-as-mul",
            .summary = "Rewrites Pow(x, 2) as Mul(x, x)",
            .latest = onnxopt::Stage::kPlain};
  }

  absl::Status Run(onnxopt::Model& model, onnxopt::PassContext& context) const override {
    onnxopt::ForEachNode(model.graph(), [&](onnxopt::Node& node) {
      if (!node.Is("Pow") || !IsTwo(node.input(1)->constant())) return;
      node.op = "Mul";
      node.SetInput(1, node.input(0));
      context.Count("rewritten");
    });
    return absl::OkStatus();
  }

  static bool IsTwo(const onnxopt::Tensor* tensor) {
    if (tensor == nullptr || tensor->dtype() != onnxopt::DType::kFloat32 || tensor->rank() != 0) {
      return false;
    }
    float number = 0;
    std::memcpy(&number, tensor->data(), sizeof number);  // A mapped weight may be misaligned.
    return number == 2;
  }
};

#endif  // ONNXOPT_EXAMPLES_OWN_TOOL_SQUARE_AS_MUL_H_
