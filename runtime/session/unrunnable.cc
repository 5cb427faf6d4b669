// Which nodes no session could run. Placement leaves on the host whatever a GPU has no kernel for,
// so the host's kernels decide it for every device.
#include "ir/shapes/walker.h"
#include "ir/support/guarded.h"
#include "onnxopt/session.h"
#include "onnxopt/status.h"
#include "runtime/execute/host_kernel.h"
#include "runtime/execute/program.h"

namespace onnxopt {
namespace {

absl::Status CheckRuns(const Node& node, const Shapes& shapes,
                       absl::Span<const CustomKernel> kernels) {
  if (FindCustomKernel(kernels, node, Side::kHost) != nullptr ||
      FindCustomKernel(kernels, node, Side::kGpu) != nullptr) {
    return absl::OkStatus();
  }
  for (const Graph* body : node.subgraphs()) {
    for (const Node& inner : body->nodes())
      RETURN_IF_ERROR(Within(inner.Describe(), CheckRuns(inner, shapes, kernels)));
  }
  if (!NeedsKernel(node)) return absl::OkStatus();
  if (node.graph().model().FindFunction(node) == nullptr) RETURN_IF_ERROR(CheckVariant(node));
  return CreateHostKernel(node, shapes, kernels).status();
}

}  // namespace

std::map<const Node*, absl::Status> FindUnrunnable(const Model& model,
                                                   absl::Span<const CustomKernel> kernels) {
  std::map<const Node*, absl::Status> causes;
  Shapes shapes(std::vector<Fact>(model.value_id_limit()));
  Walker walker;
  const Graph& graph = model.graph();
  for (const absl::Span<Value* const> sources : {graph.inputs(), graph.initializers()}) {
    for (const Value* source : sources) walker.InferSource(*source, shapes);
  }
  for (const Node& node : graph.nodes()) {
    absl::Status status = Guarded([&] {
      RETURN_IF_ERROR(walker.InferAgain(node, shapes));
      return CheckRuns(node, shapes, kernels);
    });
    if (status.ok()) continue;
    causes[&node] = std::move(status);
    for (const Value* output : node.outputs()) {
      if (output != nullptr) shapes.Mutable(*output) = DeclaredFact(output->type);
    }
  }
  return causes;
}

}  // namespace onnxopt
