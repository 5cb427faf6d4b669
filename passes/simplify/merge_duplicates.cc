// Common subexpressions, by value numbering: equal keys mean equal results.
#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "onnxopt/weights.h"
#include "passes/simplify/rewrites.h"

namespace onnxopt {
namespace {

// Larger weights would have to be read to be compared.
constexpr int64_t kMaxComparedBytes = 256;

void AppendNumber(std::string& key, int64_t number) {
  key.append(reinterpret_cast<const char*>(&number), sizeof(number));
}

// False for a tensor that is not compared.
bool AppendTensor(std::string& key, const Tensor& tensor) {
  if (BitWidth(tensor.dtype()) == 0 || !tensor.has_data() ||
      tensor.byte_size() > kMaxComparedBytes) {
    return false;
  }
  AppendNumber(key, static_cast<int64_t>(tensor.dtype()));
  AppendNumber(key, tensor.rank());
  for (const int64_t size : tensor.dims()) AppendNumber(key, size);
  if (tensor.size() > 0) key.append(tensor.data<char>(), tensor.byte_size());
  return true;
}

std::optional<std::string> KeyOf(const Node& node) {
  std::string key = absl::StrCat(node.domain, ":", node.op, ":", node.overload, ":");
  AppendNumber(key, node.num_inputs());
  for (const Value* input : node.inputs()) AppendNumber(key, input != nullptr ? input->id() : -1);
  for (const Value* output : node.outputs()) key += output != nullptr ? 'o' : '-';
  absl::InlinedVector<const Attribute*, 8> attributes;
  for (const Attribute& attribute : node.attributes()) attributes.push_back(&attribute);
  std::ranges::sort(attributes, {}, &Attribute::name);
  for (const Attribute* attribute : attributes) {
    const std::string encoded = EncodePlainAttribute(*attribute);
    absl::StrAppend(&key, ":", encoded.size(), ":", encoded.empty() ? attribute->name : encoded);
    const auto* tensor = std::get_if<Tensor>(&attribute->data);
    if (encoded.empty() && (tensor == nullptr || !AppendTensor(key, *tensor))) return std::nullopt;
  }
  return key;
}

int MergeConstants(Graph& root) {
  absl::flat_hash_map<std::string, Value*> first;
  int merged = 0;
  ForEachGraph(root, [&](const Graph& graph) {
    for (Value* weight : graph.initializers()) {
      std::string key;
      if (weight->uses().empty() || weight->constant() == nullptr ||
          !AppendTensor(key, *weight->constant())) {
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
    std::optional<std::string> key = KeyOf(node);
    if (!key) return false;
    Node*& same = first[*std::move(key)];
    if (same == nullptr || !InScope(*same->output(), node)) same = &node;
    return same != &node && MayMerge(node) && r.Replace(node, same->outputs());
  };
  return SweepAs(r, "merged nodes", {{"merge-duplicates", AnyOp(), merge}});
}

}  // namespace onnxopt
