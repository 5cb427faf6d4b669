// Which nodes ONNX Runtime leaves to a GPU provider.
#ifndef ONNXOPT_PASSES_ONNXRUNTIME_PARTITION_H_
#define ONNXOPT_PASSES_ONNXRUNTIME_PARTITION_H_

#include <vector>

#include "absl/functional/function_ref.h"
#include "passes/targets/target_set.h"

namespace onnxopt::ort {

// The provider's kernel for a node, if it has one.
using KernelOf = absl::FunctionRef<const Candidate&(const Node&)>;

// Whether its CPU provider has one. Without `shapes`, the types are those of Value::type.
bool HasCpuKernel(const Node& node, const Shapes& shapes = Shapes());
// The node is in half precision, and the CPU provider would need casts around it. No annotation
// puts such a node there if a GPU can run it.
bool NeedsCastsOnCpu(const Node& node, const Shapes& shapes = Shapes());

bool ReadsOnHost(const Candidate& kernel, const Node& node, int slot);
bool WritesOnHost(const Candidate& kernel, const Node& node, int slot);

// By Node::id(): the nodes that have a kernel, and that go to the CPU all the same because they
// seem to compute sizes. This is ONNX Runtime's GetCpuPreferredNodes.
std::vector<bool> FindTakenBack(const Model& model, const Shapes& shapes, KernelOf kernel_of);

}  // namespace onnxopt::ort

#endif  // ONNXOPT_PASSES_ONNXRUNTIME_PARTITION_H_
