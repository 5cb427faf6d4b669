// The IR: SSA values with use lists, nodes, and graphs nested in nodes.
//
// A node in a nested graph reads a value of an enclosing graph directly, and that read stands in
// the value's use list. A graph's outputs are the inputs of its return node, so they are uses too.
#ifndef ONNXOPT_GRAPH_H_
#define ONNXOPT_GRAPH_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "onnxopt/plan.h"
#include "onnxopt/tensor.h"
#include "onnxopt/type.h"

namespace onnxopt {

class Graph;
class Model;
class OpRegistry;
struct Function;

// What a file attaches to an object and no pass interprets.
struct Annotations {
  std::string doc;
  std::vector<std::pair<std::string, std::string>> metadata;
  std::string other_fields;  // Encoded fields that the IR has no place for.
};

// One input slot of one node.
struct Use {
  Node* node = nullptr;
  int slot = 0;

  Access access() const;  // From Stage::kAssigned on.
  void Set(Value* value) const;
};

class Value {
 public:
  Value(const Value&) = delete;
  Value& operator=(const Value&) = delete;
  ~Value();

  // Unique in the model and below Model::value_id_limit(), to index side tables.
  int id() const { return id_; }
  Graph& graph() const { return *graph_; }
  Node* producer() const { return producer_; }  // Null for inputs and initializers.
  int output_index() const { return output_index_; }
  // In no particular order. Copy the list before changing a use.
  absl::Span<const Use> uses() const { return uses_; }
  void ReplaceAllUsesWith(Value& other);

  bool is_input() const { return is_input_; }
  bool is_output() const;  // Of the graph that owns it.
  // Has a dense or sparse initializer. One that is an input too is only a default.
  bool is_weight() const { return initializer_.has_value() || sparse_initializer_ != nullptr; }
  const Tensor* initializer() const { return initializer_ ? &*initializer_ : nullptr; }
  const SparseTensor* sparse_initializer() const { return sparse_initializer_.get(); }
  // The dense initializer, unless a caller may override it or its file is absent.
  const Tensor* constant() const;
  void set_initializer(Tensor tensor);
  void set_initializer(SparseTensor tensor);

  std::string name;
  Type type;  // As declared; often unknown.
  Annotations annotations;
  ValuePlan plan;

 private:
  friend class Graph;
  friend class Node;
  Value(Graph& graph, std::string value_name);
  void Touch();

  int id_;
  int output_index_ = 0;
  bool is_input_ = false;
  Graph* graph_;
  Node* producer_ = nullptr;
  absl::InlinedVector<Use, 2> uses_;
  std::optional<Tensor> initializer_;
  std::shared_ptr<const SparseTensor> sparse_initializer_;
};

struct Attribute {
  // Inside a function: stands for the caller's attribute `name`, of ONNX's AttributeType `type`.
  struct Reference {
    std::string name;
    int type = 0;
  };
  // A graph is owned by the attribute's node: see Node::AddSubgraph.
  using Data =
      std::variant<std::monostate, int64_t, float, std::string, Tensor, SparseTensor, Type, Graph*,
                   std::vector<int64_t>, std::vector<float>, std::vector<std::string>,
                   std::vector<Tensor>, std::vector<SparseTensor>, std::vector<Type>,
                   std::vector<Graph*>, Reference>;

  std::string name;
  Data data;
  std::string doc = {};
};

class Node {
 public:
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node();

  // Unique in the model and below Model::node_id_limit(), to index side tables.
  int id() const { return id_; }
  Graph& graph() const { return *graph_; }
  Node* previous() const { return previous_; }
  Node* next() const { return next_; }  // The return node follows the last node.
  // Of two nodes of one graph, in amortised constant time. It counts as an edit among threads.
  bool Precedes(Node& other);

  // Whether this is `type` of ONNX's own domain, which the IR always spells "".
  bool Is(std::string_view type) const { return domain.empty() && op == type; }
  bool Is(std::string_view in_domain, std::string_view type) const {
    return domain == in_domain && op == type;
  }
  bool is_return() const;
  // The version of this node's domain where the node stands, or zero if it is not imported.
  int opset() const;

  // An omitted optional slot keeps its position and is null, as is any slot past the end.
  absl::Span<Value* const> inputs() const { return inputs_; }
  absl::Span<Value* const> outputs() const { return outputs_; }
  int num_inputs() const { return static_cast<int>(inputs_.size()); }
  int num_outputs() const { return static_cast<int>(outputs_.size()); }
  Value* input(int slot) const { return slot < num_inputs() ? inputs_[slot] : nullptr; }
  Value* output(int slot = 0) const { return slot < num_outputs() ? outputs_[slot] : nullptr; }
  void SetInput(int slot, Value* value);  // Adds omitted slots up to `slot`.
  void AddInput(Value* value) { SetInput(num_inputs(), value); }
  void RemoveInput(int slot);
  Value& AddOutput(std::string value_name);
  void AddOmittedOutput() { outputs_.push_back(nullptr); }
  void RemoveOutput(int slot);  // It must have no uses.

  absl::Span<const Attribute> attributes() const { return attributes_; }
  const Attribute* FindAttribute(std::string_view key) const;
  // Null when the attribute is absent or of another type.
  template <typename T>
  const T* Get(std::string_view key) const {
    const Attribute* attribute = FindAttribute(key);
    return attribute != nullptr ? std::get_if<T>(&attribute->data) : nullptr;
  }
  int64_t GetInt(std::string_view key, int64_t fallback) const;
  float GetFloat(std::string_view key, float fallback) const;
  std::string_view GetString(std::string_view key, std::string_view fallback) const;
  absl::Span<const int64_t> GetInts(std::string_view key) const;  // Empty when absent.
  Graph* GetGraph(std::string_view key) const;
  void SetAttribute(Attribute attribute);
  void RemoveAttribute(std::string_view key);

  // An empty graph as the attribute `key`, or as one more element of it when `in_list`.
  Graph& AddSubgraph(std::string key, bool in_list = false);
  absl::Span<Graph* const> subgraphs() const { return subgraphs_; }
  // Of a node that has had a graph: expires when the node is erased.
  std::weak_ptr<const void> lifetime() const { return lifetime_; }
  // The values from outside this node that its graphs read, at any depth, in order of first read.
  std::vector<Value*> Captures() const;

  // For messages: "node 'conv1' (Conv)", or by its first output when it has no name.
  std::string Describe() const;

  std::string op;
  std::string domain;
  std::string overload;
  std::string name;
  Annotations annotations;
  NodePlan plan;

 private:
  friend class Graph;
  explicit Node(Graph& graph);
  void DropInputs();  // Its graphs' too.
  void Touch();

  int id_;
  Graph* graph_;
  Node* previous_ = nullptr;
  Node* next_ = nullptr;
  int64_t position_ = 0;  // Ascending with gaps, while the graph is numbered.
  absl::InlinedVector<Value*, 3> inputs_;
  absl::InlinedVector<int, 3> use_positions_;  // Of each input slot in its value's use list.
  absl::InlinedVector<Value*, 1> outputs_;
  std::vector<Attribute> attributes_;
  std::vector<Graph*> subgraphs_;
  std::shared_ptr<const void> lifetime_;
};

// The nodes of a graph in order. The current node may be erased or moved; nodes inserted directly
// after it are not visited.
class NodeRange {
 public:
  class Iterator {
   public:
    explicit Iterator(Node* node) : node_(node), next_(node->next()) {}
    Node& operator*() const { return *node_; }
    Iterator& operator++() { return *this = Iterator(next_); }
    bool operator==(const Iterator& other) const { return node_ == other.node_; }

   private:
    Node* node_;
    Node* next_;
  };

  explicit NodeRange(Node& end) : end_(&end) {}
  Iterator begin() const { return Iterator(end_->next()); }
  Iterator end() const { return Iterator(end_); }

 private:
  Node* end_;
};

class Graph {
 public:
  // A graph of `model` that no node holds: its main graph, or the body of `function`.
  explicit Graph(Model& model, const Function* function = nullptr);
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph();

  Model& model() const { return *model_; }
  Node* parent() const { return parent_; }                // The node that holds this graph.
  const Function* function() const { return function_; }  // The one it stands in, at any depth.

  NodeRange nodes() const { return NodeRange(*return_); }
  int num_nodes() const { return num_nodes_; }
  // Not one of nodes(). The list is a ring through it, so its next() is the first node.
  Node& return_node() const { return *return_; }
  // Inserts before `before`, or at the end. `op` is of ONNX's domain until `domain` is set.
  Node& AddNode(std::string op, absl::Span<Value* const> inputs,
                absl::Span<const std::string> output_names = {}, Node* before = nullptr);
  // Takes `node` from wherever it is in this model.
  void MoveNode(Node& node, Node* before);
  void EraseNode(Node& node);  // Its outputs must have no uses.

  absl::Span<Value* const> inputs() const { return inputs_; }
  Value& AddInput(std::string value_name, Type type = {});
  // An input with an initializer becomes a plain weight; any other must have no uses.
  void RemoveInput(int index);

  absl::Span<Value* const> outputs() const { return return_->inputs(); }
  void AddOutput(Value& value) { return_->AddInput(&value); }

  // Those that are inputs too are in both lists.
  absl::Span<Value* const> initializers() const { return initializers_; }
  Value& AddInitializer(std::string value_name, Tensor tensor);
  Value& AddInitializer(std::string value_name, SparseTensor tensor);
  // Lists an input among the initializers. Give it a tensor with Value::set_initializer.
  void AddDefault(Value& input) { initializers_.push_back(&input); }
  // Erases the initializers that are not inputs and have no uses, and returns their number.
  int EraseUnusedInitializers();

  std::string name;
  Annotations annotations;

 private:
  friend class Node;
  void Link(Node& node, Node* before);
  void Unlink(Node& node);
  void Number();
  Value& AddWeight(std::string value_name);

  Model* model_;
  const Function* function_;
  Node* parent_ = nullptr;
  Node* return_;
  int num_nodes_ = 0;
  bool numbered_ = false;
  std::vector<Value*> inputs_;
  std::vector<Value*> initializers_;
};

struct OpsetImport {
  std::string domain;  // As the file spells it: "ai.onnx" means "".
  int64_t version = 0;
};

// A model-local function.
struct Function {
  explicit Function(Model& model) : body(model, this) {}

  std::string domain;
  std::string name;
  std::string overload;
  std::vector<OpsetImport> opsets;
  // One without a default holds std::monostate.
  std::vector<Attribute> attributes;
  Graph body;  // Its annotations are the function's.
};

// Hears of each edit of a model, as it is made. A Rewriter is one.
class EditListener {
 public:
  virtual ~EditListener() = default;
  // It was added or moved, or its inputs, outputs or attributes changed.
  virtual void Edited(Node& node) = 0;
  virtual void Unread(Value& value) = 0;  // It lost its last use.
  virtual void Refilled(Value& weight) = 0;
  virtual void Erased(Node& node) = 0;  // Only its id() and next() may still be read.
};

class Model {
 public:
  Model();
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;
  ~Model();

  Graph& graph() const { return *graph_; }

  // Zero when `in_domain` is not imported.
  int opset(std::string_view in_domain = "") const;
  void SetOpset(std::string_view in_domain, int64_t version);

  absl::Span<const std::unique_ptr<Function>> functions() const;
  Function& AddFunction(std::string in_domain, std::string name, std::string overload = "");
  Function* FindFunction(std::string_view in_domain, std::string_view name,
                         std::string_view overload = "") const;
  // The function that `node` calls, if any.
  Function* FindFunction(const Node& node) const;
  void EraseFunctions(absl::Span<Function* const> doomed);

  // A deep copy that shares the bytes of the weights.
  std::unique_ptr<Model> Clone() const;

  int value_id_limit() const { return static_cast<int>(values_.size()); }
  int node_id_limit() const { return static_cast<int>(nodes_.size()); }
  // Null once it is erased. No id is used again, so an id is a reference that cannot dangle.
  Value* FindValue(int id) const { return values_[id]; }
  Node* FindNode(int id) const { return nodes_[id]; }
  uint64_t id() const { return id_; }  // Unique in the process.
  // Grows with every change of nodes, edges, attributes or initializers, so that an analysis knows
  // when it is stale. Call Touch() after changing an operator or an input's type in place.
  uint64_t revision() const { return revision_; }
  void Touch() { ++revision_; }
  // Returns the one that it replaces. Either may be null.
  EditListener* SetListener(EditListener* listener) { return std::exchange(listener_, listener); }

  int64_t ir_version = 10;
  std::vector<OpsetImport> opsets;
  Annotations annotations;  // The producer, version and the like are among its other fields.
  ModelPlan plan;
  // The definitions of its operators; null stands for the built-in ones. A pipeline or a session
  // that has operators among its extensions sets it.
  std::shared_ptr<const OpRegistry> ops;

 private:
  friend class Value;
  friend class Node;
  struct FunctionTable;

  const uint64_t id_;
  std::vector<Value*> values_;  // By id.
  std::vector<Node*> nodes_;
  uint64_t revision_ = 0;
  EditListener* listener_ = nullptr;
  std::unique_ptr<FunctionTable> functions_;
  std::unique_ptr<Graph> graph_;
};

// Calls `visit` on every node of `graph` and of the graphs in it: a node, then the graphs that it
// had. `visit` may erase the node that it is given, and those before it.
template <typename Visit>
void ForEachNode(const Graph& graph, const Visit& visit) {
  for (Node& node : graph.nodes()) {
    if (node.subgraphs().empty()) {
      visit(node);
      continue;
    }
    const std::weak_ptr<const void> alive = node.lifetime();
    visit(node);
    if (alive.expired()) continue;
    for (Graph* subgraph : node.subgraphs()) ForEachNode(*subgraph, visit);
  }
}

// Whether `test` holds for one of the nodes that ForEachNode visits.
template <typename Test>
bool AnyNode(const Graph& graph, const Test& test) {
  bool found = false;
  ForEachNode(graph, [&](Node& node) { found = found || test(node); });
  return found;
}

// Calls `visit` on `graph`, then on the graphs that are in it by then.
template <typename Visit>
void ForEachGraph(Graph& graph, const Visit& visit) {
  visit(graph);
  for (Node& node : graph.nodes()) {
    for (Graph* subgraph : node.subgraphs()) ForEachGraph(*subgraph, visit);
  }
}

// Calls `visit` on every value that `graph` itself owns: inputs, weights, then nodes' outputs.
template <typename Visit>
void ForEachValue(const Graph& graph, const Visit& visit) {
  for (Value* input : graph.inputs()) visit(*input);
  for (Value* weight : graph.initializers()) {
    if (!weight->is_input()) visit(*weight);
  }
  for (Node& node : graph.nodes()) {
    for (Value* output : node.outputs()) {
      if (output != nullptr) visit(*output);
    }
  }
}

}  // namespace onnxopt

#endif  // ONNXOPT_GRAPH_H_
