// Constants and common subexpressions, as ONNX Runtime folds and merges them.
#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "onnxopt/edit.h"
#include "onnxopt/elements.h"
#include "onnxopt/op.h"
#include "onnxopt/shapes.h"
#include "passes/onnxruntime/partition.h"
#include "passes/onnxruntime/rewrites.h"
#include "passes/simplify/value_keys.h"

namespace onnxopt::ort {
namespace {

constexpr int64_t kMostSharedElements = 8;
constexpr int64_t kMostFoldedBytes = int64_t{1} << 30;
// Sizes and conditions do not come from anything larger, so its elements are not computed.
constexpr int64_t kMostComputedElements = 1 << 16;
constexpr double kMostComputedSteps = 1 << 22;

bool IsShared(const Value& weight) {
  const Tensor* tensor = weight.constant();
  return tensor != nullptr && tensor->size() <= kMostSharedElements && !weight.is_output() &&
         Types<float, Half, int32_t, int64_t>::Has(tensor->dtype());
}

// A DequantizeLinear stays, unless all up to the next QuantizeLinear will fold.
bool KeepsQuantization(const Node& node) {
  if (!node.Is("DequantizeLinear")) return false;
  const Node* next = OnlyReaderOf(&node);
  const Node* last = next != nullptr && next->num_inputs() == 1 ? OnlyReaderOf(next) : nullptr;
  return last == nullptr || !last->Is("QuantizeLinear");
}

// It computes no result whose size it does not know beforehand, such as NonZero's.
bool KnowsResultSizes(const Node& node) {
  return node.Is("Unique") || std::ranges::all_of(node.outputs(), [](const Value* output) {
           return output == nullptr || DimsOf(*output);
         });
}

std::optional<Tensor> SizesOf(const Node& shape) {
  const std::optional<Dims> dims = DimsOf(*shape.input(0));
  if (!dims) return {};
  const auto bound = [rank = std::ssize(*dims)](int64_t index) {
    return std::clamp<int64_t>(index < 0 ? index + rank : index, 0, rank);
  };
  const int64_t start = bound(shape.GetInt("start", 0));
  const int64_t end = std::max(start, bound(shape.GetInt("end", INT64_MAX)));
  return Tensor::Of(DType::kInt64, {end - start},
                    std::vector(dims->begin() + start, dims->begin() + end));
}

// One tensor for each output slot, or none.
std::vector<Tensor> Compute(const Node& node, Evaluator* evaluator) {
  std::vector<const Tensor*> tensors(node.num_inputs());
  bool is_small = evaluator != nullptr;
  for (int slot = 0; slot < node.num_inputs(); ++slot) {
    const Value* input = node.input(slot);
    if (input == nullptr) continue;
    const Tensor* tensor = tensors[slot] = input->constant();
    is_small = is_small && tensor != nullptr && tensor->size() <= kMostComputedElements;
  }
  const absl::StatusOr<std::vector<Fact>> results = InferFromInputs(node);
  if (!results.ok() || std::ssize(*results) < node.num_outputs()) return {};
  std::vector<Tensor> outlines(node.num_outputs());
  bool is_sized = true;
  for (int slot = 0; slot < node.num_outputs(); ++slot) {
    if (node.output(slot) == nullptr) continue;
    const Fact& fact = (*results)[slot];
    if (!fact.is_tensor() || fact.byte_size() > kMostFoldedBytes) return {};
    const std::optional<Dims> dims = fact.dims();
    is_sized &= dims.has_value();
    if (dims) outlines[slot] = fact.constant.value_or(Tensor(fact.dtype, *dims, nullptr));
    is_small &= outlines[slot].size() <= kMostComputedElements;
  }
  if (is_small && BoundDemand({node, tensors}, *results).steps <= kMostComputedSteps) {
    absl::StatusOr<std::vector<Tensor>> computed = evaluator->Evaluate(node, tensors);
    if (computed.ok() && computed->size() >= outlines.size()) return *std::move(computed);
  }
  return is_sized ? outlines : std::vector<Tensor>();
}

void Fold(Node& node, Replica& replica) {
  if (node.Is("If")) {
    const std::optional<double> condition = ScalarOf(node.input(0));
    const Graph* branch = node.GetGraph(condition == 0 ? "else_branch" : "then_branch");
    if (condition && branch != nullptr) InlineBranch(node, *branch);
    return;
  }
  if (!IsDeterministic(node) || node.input(0) == nullptr || node.output() == nullptr) return;
  replica.Infer(node);
  std::vector<Tensor> results;
  if (node.Is("Shape")) {
    if (std::optional<Tensor> sizes = SizesOf(node)) results.push_back(*std::move(sizes));
  } else if (std::ranges::all_of(node.inputs(), [](Value* in) { return !in || IsConstant(in); }) &&
             KnowsResultSizes(node) && HasCpuKernel(node) && !KeepsQuantization(node)) {
    results = Compute(node, replica.evaluator());
  }
  if (std::ssize(results) < node.num_outputs()) return;
  for (int slot = 0; slot < node.num_outputs(); ++slot) {
    Value* output = node.output(slot);
    if (output == nullptr) continue;
    output->ReplaceAllUsesWith(AddConstant(node.graph(), output->name, results[slot]));
  }
  EraseUpwards(node);
}

}  // namespace

bool ShareConstants(Replica& replica) {
  const uint64_t before = replica.model().revision();
  absl::flat_hash_map<std::string, Value*> first;
  for (Value* weight : replica.model().graph().initializers()) {
    std::string key;
    if (!IsShared(*weight) || !AppendTensorKey(key, *weight->constant())) continue;
    Value* same = first.try_emplace(std::move(key), weight).first->second;
    if (same != weight) weight->ReplaceAllUsesWith(*same);
  }
  return replica.model().revision() != before;
}

bool MergeNodes(Replica& replica) {
  absl::flat_hash_map<std::pair<const Graph*, std::string>, int> first;
  return replica.Sweep([&](Node& node) {
    if (!IsDeterministic(node) || node.Is("DequantizeLinear")) return;
    std::optional<std::string> key = NodeKey(node);
    if (!key) return;
    const int id = first.try_emplace({&node.graph(), *std::move(key)}, node.id()).first->second;
    if (id == node.id()) return;
    for (int slot = 0; slot < node.num_outputs(); ++slot) {
      Value* output = node.output(slot);
      if (output == nullptr || output->is_output()) continue;
      output->ReplaceAllUsesWith(*replica.model().FindNode(id)->output(slot));
    }
    if (IsUnread(node)) node.graph().EraseNode(node);
  });
}

bool FoldConstants(Replica& replica) {
  const bool changed = replica.Sweep([&](Node& node) { Fold(node, replica); });
  ForEachGraph(replica.model().graph(), [](Graph& graph) { graph.EraseUnusedInitializers(); });
  return changed;
}

}  // namespace onnxopt::ort
