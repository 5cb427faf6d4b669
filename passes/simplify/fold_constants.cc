#include "ir/elements.h"
#include "ir/onnx/residency.h"
#include "ir/traits.h"
#include "passes/simplify/rewrites.h"

namespace onnxopt {
namespace {

// A fold holds its inputs and its results in memory at once.
constexpr int64_t kMaxWorkingBytes = 192 << 20;
// Where only the result tells its size, as for NonZero, the inputs must be this small.
constexpr int64_t kMaxUnsizedInputBytes = 64 << 10;

// Strings count as short ones.
int64_t Weigh(DType dtype, absl::Span<const int64_t> dims) {
  return ByteSize(dtype == DType::kString ? DType::kComplex128 : dtype, dims).value_or(INT64_MAX);
}

std::optional<Tensor> InferredConstant(const Fact& fact) {
  if (fact.constant && fact.constant->has_data() && fact.constant->byte_size() <= 4096) {
    return fact.constant->Reshaped(fact.constant->dims());
  }
  const std::optional<Dims> dims = fact.dims();
  const std::optional<Dims> elements = fact.elements ? ToDims(*fact.elements) : std::nullopt;
  if (!dims || !elements || ElementCount(*dims) != std::ssize(*elements)) return std::nullopt;
  absl::StatusOr<Tensor> tensor = Tensor::Allocate(fact.dtype, *dims);
  if (!tensor.ok()) return std::nullopt;
  for (int64_t i = 0; i < tensor->size(); ++i) {
    StoreInt64(fact.dtype, tensor->mutable_data(), i, (*elements)[i]);
  }
  return *std::move(tensor);
}

// The weights that only `node` reads, and that its fold therefore frees.
std::vector<Value*> ReadOnlyBy(const Node& node) {
  std::vector<Value*> weights;
  for (int slot = 0; slot < node.num_inputs(); ++slot) {
    Value* input = node.input(slot);
    if (input == nullptr || !input->is_weight() || input->is_input()) continue;
    // Each is counted at one of its slots.
    const Use first = input->uses()[0];
    if (first.node == &node && first.slot == slot &&
        std::ranges::all_of(input->uses(), [&](Use use) { return use.node == &node; })) {
      weights.push_back(input);
    }
  }
  return weights;
}

class Folder {
 public:
  Folder(Rewriter& rewriter, Node& node) : rewriter_(rewriter), node_(node) {}

  bool FromFacts() {
    std::vector<Tensor> results;
    int64_t bytes = 0;
    for (const Value* output : node_.outputs()) {
      std::optional<Tensor> tensor =
          output != nullptr ? InferredConstant(rewriter_.fact(*output)) : Tensor();
      if (!tensor) return false;
      bytes += results.emplace_back(*std::move(tensor)).byte_size();
    }
    return Affordable(bytes) && rewriter_.ReplaceWithConstants(node_, std::move(results));
  }

  bool ByEvaluating() {
    for (const Value* input : node_.inputs()) {
      if (input != nullptr && input->constant() == nullptr) return false;
    }
    std::vector<const Tensor*> inputs;
    int64_t input_bytes = 0;
    for (const Value* input : node_.inputs()) {
      const Tensor* tensor = inputs.emplace_back(rewriter_.constant(input));
      if (tensor != nullptr) input_bytes += Weigh(tensor->dtype(), tensor->dims());
    }
    const std::optional<std::vector<Fact>> facts = Infer(inputs);
    if (!facts) return false;
    const std::optional<int64_t> bytes = BytesOf(*facts);
    if (bytes && IsReshaping(node_)) return FoldView(*inputs[0], *(*facts)[0].dims());

    Evaluator* evaluator = rewriter_.context().evaluator();
    if (evaluator == nullptr) return false;
    // Without a size, a result must be no more than a list of the input's positions.
    const bool is_selection = node_.Is("NonZero") || node_.Is("Compress") || node_.Is("Unique");
    if (bytes ? input_bytes + *bytes > kMaxWorkingBytes || !Affordable(*bytes)
              : !is_selection || input_bytes > kMaxUnsizedInputBytes) {
      return false;
    }
    // A node that fails is left to fail in the run that reaches it, if one ever does.
    absl::StatusOr<std::vector<Tensor>> results = evaluator->Evaluate(node_, inputs);
    for (const Tensor* input : inputs) {
      if (input != nullptr) ReleasePages(*input);
    }
    if (!results.ok() || std::ssize(*results) < node_.num_outputs()) return false;
    int64_t actual_bytes = 0;
    for (Tensor& result : *results) {
      actual_bytes += result.byte_size();
      result = rewriter_.Keep(std::move(result));
    }
    if (!bytes && !Affordable(actual_bytes)) return false;

    const std::vector<Value*> freed = ReadOnlyBy(node_);
    if (!rewriter_.ReplaceWithConstants(node_, *std::move(results))) return false;
    for (Value* weight : freed) weight->set_initializer(Tensor());  // Before the next fold.
    return true;
  }

 private:
  // Empty unless all outputs are tensors.
  std::optional<std::vector<Fact>> Infer(absl::Span<const Tensor* const> inputs) const {
    std::vector<Datum> data(inputs.size());
    std::vector<const Datum*> slots(inputs.size());
    for (size_t slot = 0; slot < inputs.size(); ++slot) {
      if (inputs[slot] != nullptr) slots[slot] = &(data[slot] = *inputs[slot]);
    }
    absl::StatusOr<std::vector<Fact>> facts = InferOutputs(node_, slots);
    if (!facts.ok() || std::ssize(*facts) < node_.num_outputs()) return std::nullopt;
    for (int slot = 0; slot < node_.num_outputs(); ++slot) {
      if (node_.output(slot) != nullptr && !(*facts)[slot].is_tensor()) return std::nullopt;
    }
    return *std::move(facts);
  }

  std::optional<int64_t> BytesOf(const std::vector<Fact>& facts) const {
    int64_t bytes = 0;
    for (int slot = 0; slot < node_.num_outputs(); ++slot) {
      if (node_.output(slot) == nullptr) continue;
      const std::optional<Dims> dims = facts[slot].dims();
      if (!dims) return std::nullopt;
      bytes += std::min(Weigh(facts[slot].dtype, *dims), int64_t{1} << 40);
    }
    return bytes;
  }

  bool Affordable(int64_t bytes) {
    for (const Value* weight : ReadOnlyBy(node_)) {
      if (const Tensor* tensor = weight->initializer()) {
        bytes -= Weigh(tensor->dtype(), tensor->dims());
      }
    }
    return rewriter_.TakeGrowth(bytes);
  }

  // Reads no bytes: the result is the same stretch of the file.
  bool FoldView(const Tensor& input, const Dims& dims) {
    if (!Affordable(Weigh(input.dtype(), dims))) return false;
    Tensor view = input.Reshaped(dims);
    if (view.byte_size() > 4096) view.set_origin(input.origin());
    return rewriter_.ReplaceWithConstants(node_, {std::move(view)});
  }

  Rewriter& rewriter_;
  Node& node_;
};

}  // namespace

bool FoldConstant(Rewriter& rewriter, Node& node) {
  if (!node.domain.empty() || !node.subgraphs().empty() || node.num_outputs() == 0 ||
      node.Is("DequantizeLinear")) {
    return false;
  }
  // The Identity before an output is as far as folding goes.
  if (node.Is("Identity") && rewriter.constant(node.input(0)) != nullptr) {
    return node.num_outputs() == 1 && rewriter.Replace(node, {node.input(0)});
  }
  const auto is_fixed = [&](const Value* value) {
    return value == nullptr || value->constant() != nullptr;
  };
  const Value* output = node.output();
  const bool is_inferred =
      output != nullptr && (rewriter.fact(*output).constant || rewriter.fact(*output).elements);
  if ((!is_inferred && !std::ranges::all_of(node.inputs(), is_fixed)) || IsRandom(node))
    return false;
  Folder folder(rewriter, node);
  return folder.FromFacts() || folder.ByEvaluating();
}

void FoldConstants(Rewriter& rewriter) {
  rewriter.Apply("folded constants", [&](Node& node) { return FoldConstant(rewriter, node); });
  ForEachGraph(rewriter.model().graph(), [](Graph& graph) { graph.EraseUnusedInitializers(); });
}

}  // namespace onnxopt
