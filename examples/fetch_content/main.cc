// Runs the default pipeline with one more pass, which reads the plan as it is being made.
#include <iostream>

#include "onnxopt/io.h"
#include "onnxopt/pass.h"

namespace {

constexpr char kModel[] = R"(<ir_version: 10, opset_import: ["" : 18]>
    example (float[4] x) => (float[4] y) { y = Relu(x) })";

struct CountCopies : onnxopt::Pass {
  Info info() const override {
    return {"count-copies", "Counts the copies", onnxopt::Stage::kCopied};
  }

  absl::Status Run(onnxopt::Model& model, onnxopt::PassContext& context) const override {
    onnxopt::ForEachNode(model.graph(), [&](const onnxopt::Node& node) {
      if (node.Is(onnxopt::kPlanDomain, onnxopt::kUploadOp) ||
          node.Is(onnxopt::kPlanDomain, onnxopt::kDownloadOp)) {
        context.Count("copies");
      }
    });
    return absl::OkStatus();
  }
};

}  // namespace

int main() {
  onnxopt::Options options;
  options.placement = onnxopt::Placement::kGpuFirst;
  onnxopt::PassContext context(options);
  onnxopt::Pipeline pipeline = onnxopt::Pipeline::Default(options);
  const auto model = onnxopt::ParseModel(kModel);
  absl::Status status = model.status();
  status.Update(pipeline.InsertBefore("schedule-streams", std::make_unique<CountCopies>()));
  if (status.ok()) status = pipeline.Run(**model, context);
  if (!status.ok()) {
    std::cerr << status.message() << '\n';
    return 1;
  }
  std::cout << "count-copies.copies = " << context.statistics().at("count-copies.copies") << '\n';
  return 0;
}
