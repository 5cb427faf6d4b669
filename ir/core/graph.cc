// Graphs and models.
#include "onnxopt/graph.h"

#include <algorithm>
#include <atomic>
#include <tuple>
#include <unordered_map>

#include "absl/container/flat_hash_set.h"
#include "onnxopt/edit.h"

namespace onnxopt {
namespace {

// Between the positions of neighbours, and from a new node's predecessor to it. So tens of
// thousands of nodes can go before one node until the graph is numbered again.
constexpr int64_t kPositionGap = int64_t{1} << 31;
constexpr int64_t kPositionStep = 1 << 15;

std::atomic<uint64_t> models_made = 0;

bool SameDomain(std::string_view a, std::string_view b) {
  const auto canonical = [](std::string_view domain) { return domain == "ai.onnx" ? "" : domain; };
  return canonical(a) == canonical(b);
}

}  // namespace

Graph::Graph(Model& model, const Function* function)
    : model_(&model), function_(function), return_(new Node(*this)) {
  return_->previous_ = return_->next_ = return_;
}

Graph::~Graph() {
  for (const Node& node : nodes()) delete &node;
  delete return_;
  for (const Value* weight : initializers_) {
    if (!weight->is_input_) delete weight;
  }
  for (const Value* input : inputs_) delete input;
}

void Graph::Link(Node& node, Node* before) {
  node.next_ = before != nullptr ? before : return_;
  node.previous_ = node.next_->previous_;
  node.previous_->next_ = node.next_->previous_ = &node;
  ++num_nodes_;
  if (numbered_) {
    const int64_t last = node.previous_ == return_ ? 0 : node.previous_->position_;
    node.position_ = last + std::min(kPositionStep, (node.next_->position_ - last) / 2);
    numbered_ = node.position_ > last;
  }
  node.Touch();
}

void Graph::Number() {
  int64_t position = 0;
  for (Node& node : nodes()) node.position_ = position += kPositionGap;
  return_->position_ = INT64_MAX;
  numbered_ = true;
}

void Graph::Unlink(Node& node) {
  node.previous_->next_ = node.next_;
  node.next_->previous_ = node.previous_;
  --num_nodes_;
  model_->Touch();
}

Node& Graph::AddNode(std::string op, absl::Span<Value* const> inputs,
                     absl::Span<const std::string> output_names, Node* before) {
  auto* node = new Node(*this);
  node->op = std::move(op);
  for (Value* input : inputs) node->AddInput(input);
  for (const std::string& output_name : output_names) node->AddOutput(output_name);
  Link(*node, before);
  return *node;
}

void Graph::MoveNode(Node& node, Node* before) {
  if (before == &node) return;
  node.graph_->Unlink(node);
  node.graph_ = this;
  for (Value* output : node.outputs_) {
    if (output != nullptr) output->graph_ = this;
  }
  for (Graph* subgraph : node.subgraphs_) {
    if (subgraph->function_ == function_) break;
    ForEachGraph(*subgraph, [&](Graph& graph) { graph.function_ = function_; });
  }
  Link(node, before);
}

void Graph::EraseNode(Node& node) {
  node.DropInputs();
  Unlink(node);
  delete &node;
}

Value& Graph::AddInput(std::string value_name, Type type) {
  auto* value = new Value(*this, std::move(value_name));
  value->type = std::move(type);
  value->is_input_ = true;
  inputs_.push_back(value);
  return *value;
}

void Graph::RemoveInput(int index) {
  Value* value = inputs_[index];
  inputs_.erase(inputs_.begin() + index);
  value->is_input_ = false;
  if (!value->is_weight()) delete value;
  model_->Touch();
}

Value& Graph::AddWeight(std::string value_name) {
  return *initializers_.emplace_back(new Value(*this, std::move(value_name)));
}

Value& Graph::AddInitializer(std::string value_name, Tensor tensor) {
  Value& value = AddWeight(std::move(value_name));
  value.set_initializer(std::move(tensor));
  return value;
}

Value& Graph::AddInitializer(std::string value_name, SparseTensor tensor) {
  Value& value = AddWeight(std::move(value_name));
  value.set_initializer(std::move(tensor));
  return value;
}

int Graph::EraseUnusedInitializers() {
  const size_t erased = std::erase_if(initializers_, [](const Value* weight) {
    if (weight->is_input_ || !weight->uses_.empty()) return false;
    delete weight;
    return true;
  });
  if (erased > 0) model_->Touch();
  return static_cast<int>(erased);
}

struct Model::FunctionTable {
  using Key = std::tuple<std::string, std::string, std::string>;  // Name, domain and overload.
  using KeyView = std::tuple<std::string_view, std::string_view, std::string_view>;
  struct Hash {
    using is_transparent = void;
    size_t operator()(const KeyView& key) const { return absl::HashOf(key); }
  };

  std::vector<std::unique_ptr<Function>> list;
  std::unordered_map<Key, Function*, Hash, std::equal_to<>> index;
};

Model::Model()
    : id_(++models_made),
      functions_(std::make_unique<FunctionTable>()),
      graph_(std::make_unique<Graph>(*this)) {}

Model::~Model() = default;

int Model::opset(std::string_view in_domain) const {
  // ONNX binds a node to the highest version when a domain is imported more than once.
  int64_t version = 0;
  for (const OpsetImport& entry : opsets) {
    if (SameDomain(entry.domain, in_domain)) version = std::max(version, entry.version);
  }
  return static_cast<int>(version);
}

void Model::SetOpset(std::string_view in_domain, int64_t version) {
  bool found = false;
  for (OpsetImport& entry : opsets) {
    if (!SameDomain(entry.domain, in_domain)) continue;
    entry.version = version;
    found = true;
  }
  if (!found) opsets.push_back({std::string(in_domain), version});
  Touch();
}

absl::Span<const std::unique_ptr<Function>> Model::functions() const { return functions_->list; }

Function& Model::AddFunction(std::string in_domain, std::string name, std::string overload) {
  Function& function = *functions_->list.emplace_back(std::make_unique<Function>(*this));
  function.domain = in_domain;
  function.name = name;
  function.overload = overload;
  if (in_domain == "ai.onnx") in_domain.clear();
  functions_
      ->index[FunctionTable::Key(std::move(name), std::move(in_domain), std::move(overload))] =
      &function;
  Touch();
  return function;
}

Function* Model::FindFunction(std::string_view in_domain, std::string_view name,
                              std::string_view overload) const {
  if (functions_->index.empty()) return nullptr;
  const auto found = functions_->index.find(std::tuple(name, in_domain, overload));
  return found != functions_->index.end() ? found->second : nullptr;
}

Function* Model::FindFunction(const Node& node) const {
  return FindFunction(node.domain, node.op, node.overload);
}

void Model::EraseFunctions(absl::Span<Function* const> doomed) {
  const absl::flat_hash_set<const Function*> set(doomed.begin(), doomed.end());
  std::erase_if(functions_->index, [&](const auto& entry) { return set.contains(entry.second); });
  std::erase_if(functions_->list, [&](const auto& entry) { return set.contains(entry.get()); });
  if (!set.empty()) Touch();
}

std::unique_ptr<Model> Model::Clone() const {
  auto copy = std::make_unique<Model>();
  copy->ir_version = ir_version;
  copy->opsets = opsets;
  copy->annotations = annotations;
  copy->plan = plan;
  copy->ops = ops;
  ValueMapping mapping;
  CloneGraph(graph(), copy->graph(), mapping);
  for (const auto& function : functions()) CloneFunction(*function, *copy);
  return copy;
}

}  // namespace onnxopt
