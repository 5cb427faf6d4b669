// A mark starts at the results that GPU kernels write on the host, such as Shape's, and follows the
// readers within each graph. One without a kernel passes it on. One with a kernel does too, and
// goes to the CPU, if each of its inputs is a small initializer, an input of the graph, or marked
// and not wanted on the host anyway, and none is a float of under 32 bits.
#include "passes/onnxruntime/partition.h"

#include <algorithm>

#include "onnxopt/edit.h"
#include "onnxopt/elements.h"
#include "onnxopt/op.h"

namespace onnxopt::ort {
namespace {

constexpr int64_t kMostSmallElements = 100;

bool IsSmallInitializer(const Value& value) {
  const Tensor* tensor = value.initializer();
  return tensor != nullptr && tensor->size() <= kMostSmallElements;
}

}  // namespace

bool HasCpuKernel(const Node& node, const Shapes& shapes) {
  static const auto* const cpu =
      new TargetTable(*ParseTargetTable(R"({"name": "its CPU", "extends": "ort-cpu-common"})"));
  return MatchProviderKernel(*cpu, cpu->ops, node, shapes).ok();
}

bool NeedsCastsOnCpu(const Node& node, const Shapes& shapes) {
  const auto is_half = [&](const Value* in) { return in && IsHalf(ElementTypeOf(*in, shapes)); };
  return std::ranges::any_of(node.inputs(), is_half) && node.subgraphs().empty() &&
         node.graph().model().FindFunction(node) == nullptr && !HasCpuKernel(node, shapes);
}

bool ReadsOnHost(const Candidate& kernel, const Node& node, int slot) {
  const KernelRule* rule = kernel.match.rule;
  if (rule != nullptr && rule->host_inputs) return std::ranges::count(*rule->host_inputs, slot) > 0;
  if (node.Is("If") || node.Is("Loop")) return slot < (node.Is("If") ? 1 : 2);
  return IsHostSlot(node, slot);
}

bool WritesOnHost(const Candidate& kernel, const Node& node, int slot) {
  const KernelRule* rule = kernel.match.rule;
  if (rule && rule->host_outputs) return std::ranges::count(*rule->host_outputs, slot) > 0;
  return node.Is("Shape") || node.Is("Size");
}

std::vector<bool> FindTakenBack(const Model& model, const Shapes& shapes, KernelOf kernel_of) {
  std::vector<bool> taken(model.node_id_limit());
  std::vector<bool> marked(model.value_id_limit());
  ForEachNode(model.graph(), [&](const Node& node) {
    const Candidate& kernel = kernel_of(node);
    const auto is_marked = [&](const Value* value) {
      return marked[value->id()] && &value->graph() == &node.graph();
    };
    const auto suits_cpu = [&](int slot) {
      const Value* input = node.input(slot);
      if (input == nullptr) return false;
      const DType dtype = ElementTypeOf(*input, shapes);
      if (IsFloat(dtype) && BitWidth(dtype) < 32) return false;
      const bool given =
          input->is_input() && !input->is_weight() && &input->graph() == &node.graph();
      return given || IsSmallInitializer(*input) ||
             (is_marked(input) && !ReadsOnHost(kernel, node, slot));
    };
    bool passes_on = std::ranges::any_of(ValuesReadBy(node), is_marked);
    for (int slot = 0; kernel.target != nullptr && slot < node.num_inputs(); ++slot) {
      passes_on = passes_on && suits_cpu(slot);
    }
    taken[node.id()] = passes_on && kernel.target != nullptr;
    for (int slot = 0; slot < node.num_outputs(); ++slot) {
      if (node.output(slot) == nullptr) continue;
      marked[node.output(slot)->id()] =
          passes_on || (kernel.target != nullptr && WritesOnHost(kernel, node, slot));
    }
  });
  return taken;
}

}  // namespace onnxopt::ort
