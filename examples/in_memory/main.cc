// Builds a graph with no ONNX file, lowers it for a device of our own, and reads the plan.
#include <iostream>

#include "onnxopt/graph.h"
#include "onnxopt/pass.h"
#include "onnxopt/target.h"

namespace {

constexpr char kTarget[] = R"({
  "format": 1, "name": "npu", "vendor": "Acme",
  "ops": {"Relu Add": "float"}
})";

void Build(onnxopt::Model& model) {
  using onnxopt::DType;
  model.SetOpset("", 18);
  onnxopt::Graph& graph = model.graph();
  graph.name = "example";
  onnxopt::Value& x = graph.AddInput("x", onnxopt::Type::TensorOf(DType::kFloat32, {-1, 2}));
  onnxopt::Value& bias =
      graph.AddInitializer("bias", onnxopt::Tensor::Of<float>(DType::kFloat32, {2}, {0.5, 1.5}));
  onnxopt::Value* active = graph.AddNode("Relu", {&x}, {"active"}).output();
  onnxopt::Value* wave = graph.AddNode("Sin", {active}, {"wave"}).output();
  onnxopt::Value* y = graph.AddNode("Add", {wave, &bias}, {"y"}).output();
  y->type = x.type;
  graph.AddOutput(*y);
}

absl::Status LowerAndPrint(onnxopt::Model& model) {
  const auto target = onnxopt::Target::Parse(kTarget);
  if (!target.ok()) return target.status();
  onnxopt::Options options;
  options.targets = {"npu"};
  options.placement = onnxopt::Placement::kGpuFirst;
  options.shapes["x"] = {1024, 2};
  onnxopt::PassContext context(options);
  context.AddTarget(*target);
  if (absl::Status status = onnxopt::Lower(model, context); !status.ok()) return status;

  for (const onnxopt::Node& node : model.graph().nodes()) {
    const onnxopt::ValuePlan& result = node.output()->plan;
    std::cout << node.op << " on " << node.plan.target << ", stream " << *node.plan.stream << ", "
              << node.plan.waits.size() << " waits, writes " << result.bytes.value_or(0)
              << " bytes at " << result.offset.value_or(0) << '\n';
  }
  return absl::OkStatus();
}

}  // namespace

int main() {
  onnxopt::Model model;
  Build(model);
  const absl::Status status = LowerAndPrint(model);
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
