// Models for people who stay on ONNX Runtime.
#ifndef ONNXOPT_PASSES_PREPARE_EMIT_H_
#define ONNXOPT_PASSES_PREPARE_EMIT_H_

#include <memory>

#include "absl/status/statusor.h"
#include "onnxopt/graph.h"

namespace onnxopt {

// The session option that makes ONNX Runtime 1.26 or later follow EmitForOnnxRuntime's placement.
inline constexpr char kLayerOption[] = "session.layer_assignment_settings";
inline constexpr char kLayerSettings[] = "gpu(=on_gpu); cpu(=on_cpu)";

// A copy with no plan, copies, waits or fused nodes. What simplify and legalize did stays.
absl::StatusOr<std::unique_ptr<Model>> EmitPlain(const Model& model);

// The same, with each node's side in its `layer_ann` metadata. Fails unless devices are assigned.
absl::StatusOr<std::unique_ptr<Model>> EmitForOnnxRuntime(const Model& model);
bool IsAnnotatedForCpu(const Node& node);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_PREPARE_EMIT_H_
