#include "passes/simplify/rewriter.h"

#include "ir/onnx/residency.h"
#include "onnxopt/elements.h"
#include "onnxopt/status.h"
#include "passes/prepare/normalize.h"
#include "passes/rewrite/disputes.h"

namespace onnxopt {
namespace {

constexpr int64_t kMaxListedElements = 64;

void SweepGraph(Graph& graph, absl::FunctionRef<void(Node&)> visit) {
  for (Node& node : graph.nodes()) {
    for (Graph* subgraph : node.subgraphs()) SweepGraph(*subgraph, visit);
    visit(node);
  }
}

void TakeOver(Value& from, Value& to) {
  to.name = from.name;
  to.type = from.type;
  to.annotations = from.annotations;
  from.ReplaceAllUsesWith(to);
}

}  // namespace

absl::Status Rewriter::Prepare() {
  constexpr int64_t kFreeInitializersIrVersion = 4;
  const int64_t version = model_.ir_version;
  RETURN_IF_ERROR(Normalize(model_, context_));
  model_.ir_version = std::max(version, kFreeInitializersIrVersion);
  namer_.reset();  // It has not seen the names that were just given.
  return absl::OkStatus();
}

absl::Status Rewriter::Refresh() {
  shapes_ = nullptr;
  ASSIGN_OR_RETURN(shapes_, AgreedFacts(model_, context_));
  first_new_value_ = model_.value_id_limit();
  new_facts_.clear();
  return absl::OkStatus();
}

Namer& Rewriter::namer() { return namer_ ? *namer_ : namer_.emplace(model_.graph()); }

void Rewriter::Sweep(absl::FunctionRef<void(Node&)> visit) { SweepGraph(model_.graph(), visit); }

void Rewriter::Apply(std::string_view statistic, absl::FunctionRef<bool(Node&)> rewrite) {
  int64_t count = 0;
  Sweep([&](Node& node) { count += rewrite(node) ? 1 : 0; });
  if (count > 0) context_.Count(statistic, count);
}

const Fact& Rewriter::fact(const Value& value) {
  if (value.id() < first_new_value_) return (*shapes_)[value];
  const auto [it, is_new] = new_facts_.try_emplace(value.id());
  if (const Tensor* tensor = value.constant(); tensor != nullptr && is_new) {
    it->second.kind = TypeKind::kTensor;
    it->second.dtype = tensor->dtype();
    it->second.shape = ToShape(tensor->dims());
  }
  return it->second;
}

const Shape* Rewriter::shape(const Value* value) {
  if (value == nullptr) return nullptr;
  const Fact& known = fact(*value);
  return known.is_tensor() && known.shape ? &*known.shape : nullptr;
}

const Tensor* Rewriter::constant(const Value* value) {
  return value != nullptr ? value->constant() : nullptr;
}

std::optional<Shape> Rewriter::elements(const Value* value) {
  if (value == nullptr) return std::nullopt;
  const Tensor* tensor = value->constant();
  if (tensor == nullptr) return fact(*value).elements;
  if (IsFloat(tensor->dtype()) || tensor->size() > kMaxListedElements) return std::nullopt;
  const absl::StatusOr<std::vector<int64_t>> values = ReadInt64s(*tensor);
  return values.ok() ? std::optional(ToShape(*values)) : std::nullopt;
}

std::optional<Dims> Rewriter::Ints(const Node& node, int slot, std::string_view attribute) {
  if (node.input(slot) == nullptr) {
    const absl::Span<const int64_t> values = node.GetInts(attribute);
    return Dims(values.begin(), values.end());
  }
  const std::optional<Shape> values = elements(node.input(slot));
  return values ? ToDims(*values) : std::nullopt;
}

bool Rewriter::SameShape(const Value* a, const Value* b) {
  const Shape* first = shape(a);
  const Shape* second = shape(b);
  return first != nullptr && second != nullptr && *first == *second;
}

Value& Rewriter::AddConstant(Graph& graph, std::string_view name, Tensor tensor) {
  return graph.AddInitializer(namer().ValueName(name), std::move(tensor));
}

Value& Rewriter::AddInts(Graph& graph, std::string_view name, absl::Span<const int64_t> values) {
  return AddConstant(
      graph, name,
      Tensor::Of<int64_t>(DType::kInt64, {std::ssize(values)}, {values.begin(), values.end()}));
}

Value& Rewriter::AddNode(Node& before, const std::string& op, absl::Span<Value* const> inputs) {
  std::string name = namer().NodeName(absl::StrCat(before.name, "_", op));
  Node& node = before.graph().AddNode(op, inputs, {namer().ValueName(name + "_out")}, &before);
  node.name = std::move(name);
  return *node.output();
}

void Rewriter::Become(Node& node, std::string op, absl::Span<Value* const> inputs) {
  const std::vector<Value*> copy(inputs.begin(), inputs.end());  // They may be the node's own.
  while (node.num_inputs() > 0) node.RemoveInput(node.num_inputs() - 1);
  while (!node.attributes().empty()) node.RemoveAttribute(std::string(node.attributes()[0].name));
  for (Value* input : copy) node.AddInput(input);
  node.op = std::move(op);
  model_.Touch();
}

void Rewriter::SetAxes(Node& node, absl::Span<const int64_t> axes) {
  if (node.opset() >= 13) {
    node.SetInput(1, &AddInts(node.graph(), absl::StrCat(node.name, "_axes"), axes));
  } else {
    node.SetAttribute({"axes", std::vector(axes.begin(), axes.end())});
  }
}

// At every opset, and in ONNX Runtime too.
bool Rewriter::IdentityTakes(const Value& value) {
  const Fact& known = fact(value);
  return known.is_tensor() && known.dtype != DType::kUndefined && known.dtype < DType::kBFloat16 &&
         model_.opset() != 0;
}

bool Rewriter::Replace(Node& node, absl::Span<Value* const> values) {
  const auto can_be_output = [&](const Value& value) {
    return value.producer() != nullptr && &value.graph() == &node.graph() && !value.is_output();
  };
  for (int slot = 0; slot < node.num_outputs(); ++slot) {
    Value* output = node.output(slot);
    if (output == nullptr || !output->is_output() || can_be_output(*values[slot])) continue;
    if (!node.Is("Identity")) {
      if (!IdentityTakes(*output)) return false;
      continue;
    }
    // The Identity stays, for the graph's output alone.
    bool changed = node.input(0) != values[0];
    if (changed) node.SetInput(0, values[0]);
    for (const Use use : std::vector(output->uses().begin(), output->uses().end())) {
      if (use.node == &node.graph().return_node()) continue;
      use.Set(values[0]);
      changed = true;
    }
    return changed;
  }
  for (int slot = 0; slot < node.num_outputs(); ++slot) {
    Value* output = node.output(slot);
    if (output == nullptr) continue;
    if (!output->is_output()) {
      output->ReplaceAllUsesWith(*values[slot]);
    } else if (can_be_output(*values[slot])) {
      TakeOver(*output, *values[slot]);
    } else {
      TakeOver(*output, AddNode(node, "Identity", {values[slot]}));
    }
  }
  node.graph().EraseNode(node);
  return true;
}

bool Rewriter::ReplaceWithConstants(Node& node, std::vector<Tensor> tensors) {
  for (const Value* output : node.outputs()) {
    if (output != nullptr && output->is_output() && !IdentityTakes(*output)) return false;
  }
  std::vector<Value*> values(node.num_outputs());
  for (int slot = 0; slot < node.num_outputs(); ++slot) {
    const Value* output = node.output(slot);
    if (output == nullptr) continue;
    std::string name =
        output->is_output() ? namer().ValueName(output->name + "_value") : output->name;
    values[slot] = &node.graph().AddInitializer(std::move(name), std::move(tensors[slot]));
  }
  return Replace(node, values);
}

bool Rewriter::TakeGrowth(int64_t bytes) {
  constexpr int64_t kNegligible = 64;  // Less than the node that goes.
  if (bytes <= kNegligible) return true;
  if (bytes > limits_.one_fold || bytes > limits_.total) return false;
  limits_.total -= bytes;
  return true;
}

Tensor Rewriter::Keep(Tensor tensor) {
  constexpr int64_t kBudget = 16 << 20;
  constexpr int64_t kWorthAFile = 256 << 10;
  if (kept_bytes_ + tensor.byte_size() > kBudget && tensor.byte_size() >= kWorthAFile) {
    return MoveToDisk(std::move(tensor));
  }
  kept_bytes_ += tensor.byte_size();
  return tensor;
}

bool InScope(const Value& value, const Node& node) {
  for (const Node* at = &node; at != nullptr; at = at->graph().parent()) {
    if (&at->graph() == &value.graph()) return true;
  }
  return false;
}

Node* WriterOf(const Value* value, std::string_view op) {
  Node* writer = value != nullptr ? value->producer() : nullptr;
  return writer != nullptr && writer->Is(op) && value->output_index() == 0 ? writer : nullptr;
}

bool IsReshaping(const Node& node) {
  return (node.Is("Reshape") || node.Is("Flatten") || node.Is("Squeeze") || node.Is("Unsqueeze")) &&
         node.input(0) != nullptr && node.output() != nullptr && node.num_outputs() == 1;
}

bool DequantizesWeight(const Node& node) {
  if (node.op != "DequantizeLinear" || node.input(0) == nullptr) return false;
  const Node* quantizer = WriterOf(node.input(0), "QuantizeLinear");
  const Value* source = quantizer != nullptr ? quantizer->input(0) : node.input(0);
  return source != nullptr && source->is_weight();
}

}  // namespace onnxopt
