// Values and nodes.
#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "ir/support/text.h"
#include "onnxopt/graph.h"

namespace onnxopt {
namespace {

bool Holds(const Node& node, const Graph& graph) {
  for (const Node* above = graph.parent(); above != nullptr; above = above->graph().parent()) {
    if (above == &node) return true;
  }
  return false;
}

}  // namespace

Access Use::access() const { return node->plan.reads[slot]; }
void Use::Set(Value* value) const { node->SetInput(slot, value); }

Value::Value(Graph& graph, std::string value_name)
    : name(std::move(value_name)), id_(graph.model().value_id_limit()), graph_(&graph) {
  graph.model().values_.push_back(this);
  graph.model().Touch();
}

Value::~Value() { graph_->model().values_[id_] = nullptr; }

void Value::ReplaceAllUsesWith(Value& other) {
  if (&other == this) return;
  while (!uses_.empty()) Use(uses_.back()).Set(&other);
}

bool Value::is_output() const {
  const Node& end = graph_->return_node();
  // Either list may be long, so search the shorter.
  if (end.inputs().size() < uses_.size()) {
    return std::ranges::find(end.inputs(), this) != end.inputs().end();
  }
  return std::ranges::any_of(uses_, [&](const Use& use) { return use.node == &end; });
}

const Tensor* Value::constant() const {
  if (!initializer_ || !initializer_->has_data()) return nullptr;
  // IR 3 lists every initializer among the main graph's inputs, and lets nobody override them.
  const bool only_listed = graph_->model().ir_version < 4 && graph_->parent() == nullptr;
  return !is_input_ || only_listed ? &*initializer_ : nullptr;
}

void Value::Touch() {
  Model& model = graph_->model();
  model.Touch();
  if (model.listener_ != nullptr) model.listener_->Refilled(*this);
}

void Value::set_initializer(Tensor tensor) {
  initializer_ = std::move(tensor);
  sparse_initializer_ = nullptr;
  Touch();
}

void Value::set_initializer(SparseTensor tensor) {
  initializer_.reset();
  sparse_initializer_ = std::make_shared<SparseTensor>(std::move(tensor));
  Touch();
}

Node::Node(Graph& graph) : id_(graph.model().node_id_limit()), graph_(&graph) {
  graph.model().nodes_.push_back(this);
}

// Leaves use lists alone: a node is destroyed only after DropInputs, or with all that it reads.
Node::~Node() {
  if (EditListener* listener = graph_->model().listener_) listener->Erased(*this);
  graph_->model().nodes_[id_] = nullptr;
  for (const Graph* subgraph : subgraphs_) delete subgraph;
  for (const Value* value : outputs_) delete value;
}

void Node::Touch() {
  Model& model = graph_->model();
  model.Touch();
  if (model.listener_ != nullptr) model.listener_->Edited(*this);
}

bool Node::is_return() const { return this == &graph_->return_node(); }

bool Node::Precedes(Node& other) {
  if (!graph_->numbered_) graph_->Number();
  return position_ < other.position_;
}

int Node::opset() const {
  if (const Function* function = graph_->function()) {
    for (const OpsetImport& entry : function->opsets) {
      if (entry.domain == domain || (domain.empty() && entry.domain == "ai.onnx")) {
        return static_cast<int>(entry.version);
      }
    }
  }
  return graph_->model().opset(domain);
}

void Node::SetInput(int slot, Value* value) {
  if (slot >= num_inputs()) {
    inputs_.resize(slot + 1, nullptr);
    use_positions_.resize(slot + 1, 0);
  }
  if (Value* old = inputs_[slot]) {
    const Use moved = old->uses_.back();
    old->uses_[use_positions_[slot]] = moved;
    moved.node->use_positions_[moved.slot] = use_positions_[slot];
    old->uses_.pop_back();
    EditListener* listener = graph_->model().listener_;
    if (listener != nullptr && old->uses_.empty()) listener->Unread(*old);
  }
  inputs_[slot] = value;
  if (value != nullptr) {
    use_positions_[slot] = static_cast<int>(value->uses_.size());
    value->uses_.push_back({this, slot});
  }
  Touch();
}

void Node::RemoveInput(int slot) {
  for (int next = slot + 1; next <= num_inputs(); ++next) SetInput(next - 1, input(next));
  inputs_.pop_back();
  use_positions_.pop_back();
  if (slot < std::ssize(plan.reads)) plan.reads.erase(plan.reads.begin() + slot);
}

void Node::DropInputs() {
  for (int slot = 0; slot < num_inputs(); ++slot) SetInput(slot, nullptr);
  for (const Graph* subgraph : subgraphs_) {
    for (Node& node : subgraph->nodes()) node.DropInputs();
    subgraph->return_node().DropInputs();
  }
}

Value& Node::AddOutput(std::string value_name) {
  auto* value = new Value(*graph_, std::move(value_name));
  value->producer_ = this;
  value->output_index_ = num_outputs();
  outputs_.push_back(value);
  Touch();
  return *value;
}

void Node::RemoveOutput(int slot) {
  delete outputs_[slot];
  outputs_.erase(outputs_.begin() + slot);
  for (int later = slot; later < num_outputs(); ++later) {
    if (outputs_[later] != nullptr) outputs_[later]->output_index_ = later;
  }
  Touch();
}

const Attribute* Node::FindAttribute(std::string_view key) const {
  const auto found = std::ranges::find(attributes_, key, &Attribute::name);
  return found != attributes_.end() ? &*found : nullptr;
}

int64_t Node::GetInt(std::string_view key, int64_t fallback) const {
  const auto* found = Get<int64_t>(key);
  return found != nullptr ? *found : fallback;
}

float Node::GetFloat(std::string_view key, float fallback) const {
  const auto* found = Get<float>(key);
  return found != nullptr ? *found : fallback;
}

std::string_view Node::GetString(std::string_view key, std::string_view fallback) const {
  const auto* found = Get<std::string>(key);
  return found != nullptr ? *found : fallback;
}

absl::Span<const int64_t> Node::GetInts(std::string_view key) const {
  const auto* found = Get<std::vector<int64_t>>(key);
  return found != nullptr ? absl::MakeConstSpan(*found) : absl::Span<const int64_t>();
}

Graph* Node::GetGraph(std::string_view key) const {
  Graph* const* found = Get<Graph*>(key);
  return found != nullptr ? *found : nullptr;
}

void Node::SetAttribute(Attribute attribute) {
  const auto found = std::ranges::find(attributes_, attribute.name, &Attribute::name);
  if (found != attributes_.end()) {
    *found = std::move(attribute);
  } else {
    attributes_.push_back(std::move(attribute));
  }
  Touch();
}

void Node::RemoveAttribute(std::string_view key) {
  std::vector<Graph*> doomed;
  if (const auto* list = Get<std::vector<Graph*>>(key)) doomed = *list;
  if (Graph* single = GetGraph(key)) doomed.push_back(single);
  for (Graph* subgraph : doomed) {
    for (Node& node : subgraph->nodes()) node.DropInputs();
    subgraph->return_node().DropInputs();
    std::erase(subgraphs_, subgraph);
    delete subgraph;
  }
  std::erase_if(attributes_, [&](const Attribute& attribute) { return attribute.name == key; });
  Touch();
}

Graph& Node::AddSubgraph(std::string key, bool in_list) {
  if (lifetime_ == nullptr) lifetime_ = std::make_shared<char>();
  auto* subgraph = new Graph(graph_->model(), graph_->function());
  subgraph->parent_ = this;
  subgraphs_.push_back(subgraph);
  if (in_list) {
    std::vector<Graph*> list;
    if (const auto* earlier = Get<std::vector<Graph*>>(key)) list = *earlier;
    list.push_back(subgraph);
    SetAttribute({std::move(key), std::move(list)});
  } else {
    SetAttribute({std::move(key), subgraph});
  }
  return *subgraph;
}

std::vector<Value*> Node::Captures() const {
  std::vector<Value*> captures;
  absl::flat_hash_set<const Value*> seen;
  const auto note_reads = [&](const Node& reader) {
    for (Value* value : reader.inputs()) {
      if (value == nullptr || &value->graph() == &reader.graph()) continue;
      if (seen.insert(value).second && !Holds(*this, value->graph())) captures.push_back(value);
    }
  };
  for (Graph* subgraph : subgraphs_) {
    ForEachGraph(*subgraph, [&](const Graph& graph) {
      for (const Node& reader : graph.nodes()) note_reads(reader);
      note_reads(graph.return_node());
    });
  }
  return captures;
}

std::string Node::Describe() const {
  if (is_return()) return absl::StrCat("the outputs of graph '", Printable(graph_->name), "'");
  if (!name.empty()) return absl::StrCat("node '", Printable(name), "' (", Printable(op), ")");
  for (const Value* value : outputs_) {
    if (value == nullptr) continue;
    return absl::StrCat("the ", Printable(op), " node that writes '", Printable(value->name), "'");
  }
  return absl::StrCat("an unnamed ", Printable(op), " node");
}

}  // namespace onnxopt
