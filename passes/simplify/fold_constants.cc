#include "passes/simplify/fold_constants.h"

#include "onnxopt/cost.h"
#include "onnxopt/elements.h"
#include "onnxopt/weights.h"

namespace onnxopt {
namespace {

// A fold holds its inputs, its scratch and its results in memory at once.
constexpr int64_t kMaxWorkingBytes = 192 << 20;
// Where only the result tells its size, as for NonZero, the inputs must be this small.
constexpr int64_t kMaxUnsizedInputBytes = 64 << 10;

// A sweep may take kBaseSteps, and kStepsPerByte for each byte of weights beyond those that folds
// themselves may have made. Folds under kFreeSteps cost no more than handling their node does.
constexpr double kBaseSteps = 1 << 26;
constexpr double kStepsPerByte = 16;
constexpr double kFreeSteps = 4096;
constexpr double kStepsPerString = 64;

// The most that a string of the node's results takes.
int64_t BoundString(const Node& node, absl::Span<const Tensor* const> inputs) {
  constexpr size_t kLongestNumber = 32;
  size_t longest = kLongestNumber;
  for (const Tensor* input : inputs) {
    if (input == nullptr || input->dtype() != DType::kString) continue;
    for (const std::string& text : absl::Span(input->data<std::string>(), input->size())) {
      longest = std::max(longest, text.size());
    }
  }
  return static_cast<int64_t>(sizeof(std::string) + longest * (node.Is("StringConcat") ? 2 : 1));
}

std::optional<Tensor> InferredConstant(const Fact& fact) {
  if (fact.constant && fact.constant->has_data() && fact.constant->size() <= 4096 &&
      HeldBytes(*fact.constant) <= 4096) {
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

// Vectors are zero points and biases, which are not worth a node.
bool WidensLevels(const Node& node, const Shapes& shapes) {
  if (!node.Is("Cast") || node.input(0) == nullptr || node.output() == nullptr) return false;
  const Fact& levels = shapes[*node.input(0)];
  return IsInteger(levels.dtype) && BitWidth(levels.dtype) <= 16 && levels.rank() > 1 &&
         IsFloat(shapes[*node.output()].dtype);
}

class Folder {
 public:
  Folder(Rewriter& r, WeightBudget& budget, Node& node, double& steps_left)
      : r_(r), budget_(budget), node_(node), steps_left_(steps_left) {}

  bool FromFacts() {
    std::vector<Tensor> results;
    int64_t bytes = 0;
    for (const Value* output : node_.outputs()) {
      std::optional<Tensor> tensor =
          output != nullptr ? InferredConstant(r_.fact(*output)) : Tensor();
      if (!tensor) return false;
      bytes += HeldBytes(results.emplace_back(*std::move(tensor)));
    }
    return Affordable(bytes) && r_.ReplaceWithConstants(node_, std::move(results));
  }

  bool ByEvaluating() {
    for (const Value* input : node_.inputs()) {
      if (input != nullptr && input->constant() == nullptr) return false;
    }
    std::vector<const Tensor*> inputs;
    int64_t input_bytes = 0;
    for (const Value* input : node_.inputs()) {
      const Tensor* tensor = inputs.emplace_back(input != nullptr ? input->constant() : nullptr);
      if (tensor == nullptr) continue;
      // Even weighing strings is work.
      if (tensor->dtype() == DType::kString && !TakeSteps(static_cast<double>(tensor->size()))) {
        return false;
      }
      input_bytes += HeldBytes(*tensor);
    }
    const std::optional<std::vector<Fact>> facts = Infer(inputs);
    if (!facts) return false;
    const std::optional<int64_t> bytes = BytesOf(*facts, BoundString(node_, inputs));
    if (bytes && IsView(node_) && node_.num_outputs() == 1)
      return FoldView(*inputs[0], *(*facts)[0].dims());

    Evaluator* evaluator = r_.context().evaluator();
    if (evaluator == nullptr) return r_.Decline("there is no evaluator");
    // Without a size, a result must be no more than a list of the input's positions.
    const bool is_selection = node_.Is("NonZero") || node_.Is("Compress") || node_.Is("Unique");
    if (!bytes && (!is_selection || input_bytes > kMaxUnsizedInputBytes)) return false;
    const Demand demand = DemandOf(inputs, *facts);
    const auto moved = static_cast<double>(input_bytes + bytes.value_or(0));
    const double steps = demand.steps + moved / 8;
    if (moved + demand.scratch_bytes > kMaxWorkingBytes || !HasSteps(steps) ||
        (bytes && !Affordable(*bytes))) {
      return r_.Decline("it would pass a limit on growth, memory or work");
    }
    TakeSteps(steps);
    // A node that fails is left to fail in the run that reaches it, if one ever does.
    absl::StatusOr<std::vector<Tensor>> results = evaluator->Evaluate(node_, inputs);
    const bool usable = results.ok() && std::ssize(*results) >= node_.num_outputs() &&
                        !ResultsAreDisputed({node_, inputs}, *results);
    for (const Tensor* input : inputs) {
      if (input != nullptr) ReleasePages(*input);
    }
    if (!usable) return r_.Decline("it fails, or runtimes may differ on its result");
    int64_t actual_bytes = 0;
    for (Tensor& result : *results) {
      actual_bytes += HeldBytes(result);
      result = budget_.Keep(std::move(result));
    }
    if (!bytes && !Affordable(actual_bytes)) return false;

    const std::vector<Value*> freed = ReadOnlyBy(node_);
    if (!r_.ReplaceWithConstants(node_, *std::move(results))) return false;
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

  Demand DemandOf(absl::Span<const Tensor* const> inputs, const std::vector<Fact>& facts) const {
    const Operands operands(node_, inputs);
    Demand demand = BoundDemand(operands, facts);
    if (operands[0].dtype == DType::kString || facts[0].dtype == DType::kString) {
      demand.steps += kStepsPerString * EstimateElements(facts[0]);
    }
    return demand;
  }

  bool HasSteps(double steps) const { return steps <= std::max(kFreeSteps, steps_left_); }
  bool TakeSteps(double steps) {
    if (!HasSteps(steps)) return false;
    if (steps > kFreeSteps) steps_left_ -= steps;
    return true;
  }

  // The most that the results take.
  std::optional<int64_t> BytesOf(const std::vector<Fact>& facts, int64_t string_bytes) const {
    constexpr int64_t kTooLarge = int64_t{1} << 40;
    int64_t bytes = 0;
    for (int slot = 0; slot < node_.num_outputs(); ++slot) {
      if (node_.output(slot) == nullptr) continue;
      std::optional<Dims> dims = facts[slot].dims();
      if (!dims) return std::nullopt;
      const bool is_text = facts[slot].dtype == DType::kString;
      if (is_text) dims->push_back(string_bytes);
      const DType dtype = is_text ? DType::kUint8 : facts[slot].dtype;
      bytes += std::min(ByteSize(dtype, *dims).value_or(kTooLarge), kTooLarge);
    }
    return bytes;
  }

  bool Affordable(int64_t bytes) {
    for (const Value* weight : ReadOnlyBy(node_)) {
      if (const Tensor* tensor = weight->initializer()) bytes -= HeldBytes(*tensor);
    }
    return budget_.TakeGrowth(bytes);
  }

  // Reads no bytes: the result is the same stretch of the file.
  bool FoldView(const Tensor& input, const Dims& dims) {
    if (!Affordable(HeldBytes(input))) return false;
    Tensor view = input.Reshaped(dims);
    if (view.byte_size() > 4096) view.set_origin(input.origin());
    return r_.ReplaceWithConstants(node_, {std::move(view)});
  }

  Rewriter& r_;
  WeightBudget& budget_;
  Node& node_;
  double& steps_left_;
};

}  // namespace

bool WeightBudget::TakeGrowth(int64_t bytes) {
  constexpr int64_t kNegligible = 64;  // Less than the node that goes.
  if (bytes <= kNegligible) return true;
  if (bytes > one_fold || bytes > total) return false;
  total -= bytes;
  return true;
}

Tensor WeightBudget::Keep(Tensor tensor) {
  constexpr int64_t kInMemory = 16 << 20;
  constexpr int64_t kWorthAFile = 256 << 10;
  if (kept + tensor.byte_size() > kInMemory && tensor.byte_size() >= kWorthAFile) {
    return MoveToDisk(std::move(tensor));
  }
  kept += tensor.byte_size();
  return tensor;
}

ConstantFolder::ConstantFolder(Rewriter& r, WeightBudget& budget) : r_(r), budget_(budget) {
  int64_t bytes = -WeightBudget().total;
  ForEachGraph(r.model().graph(), [&](const Graph& graph) {
    for (const Value* weight : graph.initializers()) {
      if (const Tensor* tensor = weight->constant()) bytes += tensor->byte_size();
    }
  });
  steps_left_ = kBaseSteps + kStepsPerByte * static_cast<double>(std::max<int64_t>(bytes, 0));
}

bool ConstantFolder::Fold(Node& node) {
  if (!node.domain.empty() || !node.subgraphs().empty() || node.num_outputs() == 0 ||
      node.Is("DequantizeLinear") || (budget_.keep_levels && WidensLevels(node, r_.shapes()))) {
    return false;
  }
  // The Identity before an output is as far as folding goes.
  if (node.Is("Identity") && node.input(0) != nullptr && node.input(0)->constant() != nullptr) {
    return node.num_outputs() == 1 && r_.Replace(node, node.input(0));
  }
  const auto is_fixed = [&](const Value* value) {
    return value == nullptr || value->constant() != nullptr;
  };
  const Value* output = node.output();
  const bool is_inferred =
      output != nullptr && (r_.fact(*output).constant || r_.fact(*output).elements);
  if ((!is_inferred && !std::ranges::all_of(node.inputs(), is_fixed)) || IsRandom(node))
    return false;
  Folder folder(r_, budget_, node, steps_left_);
  return folder.FromFacts() || folder.ByEvaluating();
}

absl::Status FoldConstants(Rewriter& r, WeightBudget& budget) {
  ConstantFolder folder(r, budget);
  const auto fold = [&](Match& m, Rewriter& /*r*/) { return folder.Fold(m.root()); };
  RETURN_IF_ERROR(SweepAs(r, "folded constants", {{"fold-constants", AnyOp(), fold}}));
  ForEachGraph(r.model().graph(), [](Graph& graph) { graph.EraseUnusedInitializers(); });
  return absl::OkStatus();
}

}  // namespace onnxopt
