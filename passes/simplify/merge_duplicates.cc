// Common subexpressions, by value numbering.
#include "absl/container/flat_hash_map.h"
#include "passes/simplify/rewrites.h"
#include "passes/simplify/value_keys.h"

namespace onnxopt {
namespace {

int MergeConstants(Graph& root) {
  absl::flat_hash_map<std::string, Value*> first;
  int merged = 0;
  ForEachGraph(root, [&](const Graph& graph) {
    for (Value* weight : graph.initializers()) {
      std::string key;
      if (weight->uses().empty() || weight->constant() == nullptr ||
          !AppendTensorKey(key, *weight->constant())) {
        continue;
      }
      Value*& same = first[key];
      if (same == nullptr || !InScope(*same, graph.return_node())) same = weight;
      if (same == weight || weight->is_output()) continue;
      // A copy with no past, since one in an external file cannot serve as a shape.
      same->set_initializer(same->constant()->Reshaped(same->constant()->dims()));
      weight->ReplaceAllUsesWith(*same);
      ++merged;
    }
  });
  return merged;
}

// Weights that are quantised must stay so, each with its own DequantizeLinear.
bool DequantizesWeight(const Node& node) {
  if (node.op != "DequantizeLinear" || node.input(0) == nullptr) return false;
  const Node* writer = node.input(0)->producer();
  const Value* source =
      writer != nullptr && writer->Is("QuantizeLinear") ? writer->input(0) : node.input(0);
  return source != nullptr && source->is_weight();
}

// An operator that is not known, or a function that may hold one, could be random too.
bool MayMerge(const Node& node) {
  return IsKnownOp(node) && !IsRandom(node) && !DequantizesWeight(node) &&
         node.graph().model().FindFunction(node) == nullptr;
}

}  // namespace

absl::Status MergeDuplicates(Rewriter& r, WeightBudget& /*budget*/) {
  if (const int merged = MergeConstants(r.model().graph()); merged > 0) {
    r.context().Count("merged constants", merged);
  }
  absl::flat_hash_map<std::string, Node*> first;
  first.reserve(r.model().graph().num_nodes());
  const auto merge = [&](Match& m, Rewriter& r) {
    Node& node = m.root();
    if (node.Is("Identity") || node.output() == nullptr || !node.subgraphs().empty()) return false;
    std::optional<std::string> key = NodeKey(node);
    if (!key) return false;
    Node*& same = first[*std::move(key)];
    if (same == nullptr || !InScope(*same->output(), node)) same = &node;
    return same != &node && MayMerge(node) && r.Replace(node, same->outputs());
  };
  return SweepAs(r, "merged nodes", {{"merge-duplicates", AnyOp(), merge}});
}

}  // namespace onnxopt
