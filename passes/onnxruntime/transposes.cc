// ONNX Runtime pushes a Transpose forward until it meets another. Only the plainest case is here: a
// run of nodes that each take one tensor, element by element. A GPU node then vanishes from between
// two on the CPU, or from the model's edge.
#include <algorithm>

#include "onnxopt/op.h"
#include "passes/onnxruntime/rewrites.h"

namespace onnxopt::ort {
namespace {

bool IgnoresOrder(const Node& node) {
  const bool quantizes = node.op == "QuantizeLinear" || node.op == "DequantizeLinear";
  const auto is_number = [](const Value* input) { return input == nullptr || ScalarOf(input); };
  return (quantizes || HasTrait(node, kElementwise)) && node.num_inputs() > 0 &&
         node.output() != nullptr && std::ranges::all_of(node.inputs().subspan(1), is_number);
}

void MergeWithEarlier(Node& second) {
  std::vector<Node*> between;
  Node* first = WriterOf(&second, 0);
  for (; first != nullptr && IgnoresOrder(*first); first = WriterOf(first, 0)) {
    if (OnlyReaderOf(first) == nullptr) return;
    between.push_back(first);
  }
  if (first == nullptr || !first->Is("Transpose") || first->input(0) == nullptr) return;
  const absl::Span<const int64_t> inner = first->GetInts("perm");
  std::vector<int64_t> both;
  for (const int64_t axis : second.GetInts("perm")) {
    if (axis < 0 || axis >= std::ssize(inner)) return;
    both.push_back(inner[axis]);
  }
  if (both.empty() || both.size() != inner.size()) return;

  (between.empty() ? second : *between.back()).SetInput(0, first->input(0));
  EraseUpwards(*first);
  for (const Node* node : between) node->output()->type.shape.reset();
  second.SetAttribute({"perm", both});
  if (std::ranges::is_sorted(both)) Replace(second, *second.input(0));
}

}  // namespace

bool MergeTransposes(Replica& replica) {
  return replica.Sweep([](Node& node) {
    if (node.Is("Transpose") && node.output() != nullptr) MergeWithEarlier(node);
  });
}

}  // namespace onnxopt::ort
