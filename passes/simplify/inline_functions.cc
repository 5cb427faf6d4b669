// Inlining, such that a function's constants are stored once however often it is called.
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "onnxopt/target.h"
#include "onnxopt/weights.h"
#include "passes/simplify/rewrites.h"

namespace onnxopt {
namespace {

// A call stays where the user means it as one node: a target has a kernel for it, or a pin would
// lose its match. Copies and fused calls are strip-lowering's.
bool MustStay(const Node& call, const TargetSet& targets) {
  const ResolvedPin* pin = targets.PinOf(call);
  return call.domain == kPlanDomain || (pin != nullptr && !pin->pin.pattern.ends_with('*')) ||
         targets.Lists(call);
}

// Up to this size a copy costs no more than a node, and MergeDuplicates finds it by its bytes.
constexpr int64_t kMaxUnsharedBytes = 256;

// About what an attribute takes in a file, without its graphs.
int64_t StoredBytes(const Attribute& attribute) {
  if (const auto* tensor = std::get_if<Tensor>(&attribute.data)) return HeldBytes(*tensor);
  return std::ssize(EncodePlainAttribute(attribute));
}

// A copy of a node shares the bytes of a tensor, but not those of a list. This gives Constant nodes
// their long lists as tensors, and equal lists the same tensor.
class ListPool {
 public:
  void Convert(Node& node) {
    if (!node.Is("Constant") || node.attributes().size() != 1) return;
    const Attribute& attribute = node.attributes()[0];
    std::string encoded = EncodePlainAttribute(attribute);
    if (std::ssize(encoded) <= kMaxUnsharedBytes) return;
    std::optional<Tensor>& tensor = tensors_[std::move(encoded)];
    if (!tensor) tensor = DenseValue(attribute);
    if (!tensor) return;
    node.RemoveAttribute(std::string(attribute.name));
    node.SetAttribute({"value", *tensor});
  }

 private:
  absl::flat_hash_map<std::string, std::optional<Tensor>> tensors_;
};

// The tables of operators such as TreeEnsemble are attributes, which nodes cannot share. A function
// that holds some is inlined once, and after that only while the copies stay within a budget.
class TableBudget {
 public:
  bool Take(const Function& function) {
    constexpr int64_t kLeastTableBytes = 4096;
    const auto [entry, is_first] = bytes_.try_emplace(&function, 0);
    int64_t& bytes = entry->second;
    if (!is_first) {
      if (bytes > left_) return false;
      left_ -= bytes;
      return true;
    }
    ForEachNode(function.body, [&](const Node& node) {
      if (node.Is("Constant")) return;
      for (const Attribute& attribute : node.attributes()) {
        if (const int64_t size = StoredBytes(attribute); size >= kLeastTableBytes) bytes += size;
      }
    });
    return true;
  }

 private:
  absl::flat_hash_map<const Function*, int64_t> bytes_;
  int64_t left_ = 4 << 20;
};

// Equal for weights that are copies of one large constant; empty for a small one.
std::optional<std::string> IdentityOf(const Value& weight) {
  const auto describe = [](const Tensor& tensor) {
    const void* bytes = tensor.data() != nullptr ? tensor.data() : tensor.origin().get();
    return absl::StrCat(absl::Hex(bytes), FormatTensorType(tensor.dtype(), tensor.dims()));
  };
  if (const SparseTensor* sparse = weight.sparse_initializer()) {
    return absl::StrCat(describe(sparse->values), describe(sparse->indices),
                        FormatTensorType(sparse->values.dtype(), sparse->dims));
  }
  const Tensor& tensor = *weight.initializer();
  const bool is_small = tensor.dtype() == DType::kString ? tensor.size() == 0
                                                         : tensor.byte_size() <= kMaxUnsharedBytes;
  const bool is_nameless = tensor.data() == nullptr && tensor.origin() == nullptr;
  return is_small || is_nameless ? std::nullopt : std::optional(describe(tensor));
}

// Leaves one weight of each set of copies, among those whose ids are `first_id` or more. Returns
// how many went.
int ShareConstants(Rewriter& r, int first_id) {
  Graph& main = r.model().graph();
  std::vector<Value*> weights;
  ForEachGraph(main, [&](const Graph& graph) {
    std::ranges::copy_if(graph.initializers(), std::back_inserter(weights), [&](const Value* each) {
      return each->id() >= first_id && !each->is_input();
    });
  });
  absl::flat_hash_map<std::string, Value*> kept;
  int shared = 0;
  for (Value* weight : weights) {
    std::optional<std::string> identity = IdentityOf(*weight);
    if (!identity) continue;
    Value*& first = kept.try_emplace(*std::move(identity), weight).first->second;
    if (first == weight) continue;
    if (!InScope(*first, weight->graph().return_node())) first = &MoveWeight(*first, main);
    Value* same = first;
    if (weight->is_output()) {  // It keeps its name.
      Node& node = weight->graph().AddNode("Identity", {first}, {weight->name},
                                           weight->graph().return_node().next());
      node.name = r.namer().NodeName(node.op);
      same = node.output();
      same->type = weight->type;
    }
    weight->ReplaceAllUsesWith(*same);
    ++shared;
  }
  if (shared > 0) ForEachGraph(main, [](Graph& graph) { graph.EraseUnusedInitializers(); });
  return shared;
}

void EraseUncalled(Model& model) {
  absl::flat_hash_set<const Function*> called;
  std::vector<const Graph*> pending = {&model.graph()};
  while (!pending.empty()) {
    const Graph* graph = pending.back();
    pending.pop_back();
    ForEachNode(*graph, [&](const Node& node) {
      const Function* callee = model.FindFunction(node);
      if (callee != nullptr && called.insert(callee).second) pending.push_back(&callee->body);
    });
  }
  std::vector<Function*> uncalled;
  for (const std::unique_ptr<Function>& function : model.functions()) {
    if (!called.contains(function.get())) uncalled.push_back(function.get());
  }
  model.EraseFunctions(uncalled);
}

}  // namespace

absl::Status InlineFunctions(Model& model, PassContext& context) {
  if (model.functions().empty()) return absl::OkStatus();
  // A model that was built in memory has not met these limits, and a recursion would never end.
  RETURN_IF_ERROR(CheckFunctionLimits(model));
  ASSIGN_OR_RETURN(const TargetSet targets, TargetSet::Resolve(context));
  const int first_new_value = model.value_id_limit();
  ListPool lists;
  for (const std::unique_ptr<Function>& function : model.functions()) {
    ForEachNode(function->body, [&](Node& node) { lists.Convert(node); });
  }
  TableBudget tables;
  Namer namer(model.graph());
  std::vector<Graph*> pending = {&model.graph()};
  while (!pending.empty()) {
    Graph& graph = *pending.back();
    pending.pop_back();
    for (Node* node = graph.return_node().next(); !node->is_return(); node = node->next()) {
      if (CanInline(*node) && !MustStay(*node, targets) &&
          tables.Take(*model.FindFunction(*node))) {
        Node& call = *std::exchange(node, node->previous());  // Its body comes next.
        InlineCall(call, namer);
        context.Count("inlined calls");
      } else {
        lists.Convert(*node);  // The list may have come from the call.
        pending.insert(pending.end(), node->subgraphs().begin(), node->subgraphs().end());
      }
    }
  }
  EraseUncalled(model);
  RETURN_IF_ERROR(Normalize(model, context));  // Bodies bring Constant nodes and unnamed ones.
  Rewriter r(model, context);
  if (const int shared = ShareConstants(r, first_new_value); shared > 0) {
    context.Count("shared constants", shared);
    // Else each call would fold its own copy of what follows from them.
    WeightBudget budget;
    return Repeat(r, 1, [&] { return MergeDuplicates(r, budget); });
  }
  return absl::OkStatus();
}

}  // namespace onnxopt
