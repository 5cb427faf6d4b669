#include "passes/prepare/emit.h"

#include <algorithm>

#include "onnxopt/pass.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

constexpr char kLayerKey[] = "layer_ann";
constexpr char kCpuLayer[] = "on_cpu";

absl::StatusOr<std::unique_ptr<Model>> Strip(std::unique_ptr<Model> model) {
  ASSIGN_OR_RETURN(const Pipeline pipeline, Pipeline::Parse("strip-lowering"));
  PassContext context;
  RETURN_IF_ERROR(pipeline.Run(*model, context));
  return model;
}

void Annotate(Node& node, Side side) {
  std::erase_if(node.annotations.metadata,
                [&](const auto& entry) { return entry.first == kLayerKey; });
  node.annotations.metadata.emplace_back(kLayerKey, side == Side::kGpu ? "on_gpu" : kCpuLayer);
}

}  // namespace

bool IsAnnotatedForCpu(const Node& node) {
  return std::ranges::any_of(node.annotations.metadata, [](const auto& entry) {
    return entry.first == kLayerKey && entry.second == kCpuLayer;
  });
}

absl::StatusOr<std::unique_ptr<Model>> EmitPlain(const Model& model) {
  return Strip(model.Clone());
}

absl::StatusOr<std::unique_ptr<Model>> EmitForOnnxRuntime(const Model& model) {
  if (model.plan.stage == Stage::kPlain) {
    return Invalid("--emit=ort needs a placement; add assign-devices to --passes");
  }
  std::unique_ptr<Model> copy = model.Clone();
  ForEachNode(copy->graph(), [&](Node& node) {
    Annotate(node, node.plan.side);
    if (node.domain != kPlanDomain || copy->FindFunction(node) == nullptr) return;
    for (Node& member : copy->FindFunction(node)->body.nodes()) Annotate(member, node.plan.side);
  });
  return Strip(std::move(copy));
}

}  // namespace onnxopt
