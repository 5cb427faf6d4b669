// Rules, and the rewriter that runs them. docs/extending.md explains both.
#ifndef ONNXOPT_REWRITE_H_
#define ONNXOPT_REWRITE_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "onnxopt/builder.h"
#include "onnxopt/edit.h"
#include "onnxopt/pass.h"
#include "onnxopt/pattern.h"

namespace onnxopt {

class Rewriter;

struct Rule {
  static constexpr char kUncounted[] = "-";

  std::string name;
  Pattern match;
  // Says whether it did anything. The nodes that it adds stand before the root.
  std::function<bool(Match&, Rewriter&)> apply;
  std::string summary = {};    // For --list-passes.
  std::string statistic = {};  // Under which --stats counts it, if not under its name.
};

// Edits a model, and keeps its facts true. It hears of edits made on nodes directly too, but not of
// an assignment to Node::op or to an input's type, nor of edits inside a function. After an error
// it runs no more rules.
class Rewriter : public Builder, private EditListener {
 public:
  Rewriter(Model& model, PassContext& context);
  ~Rewriter() override;

  PassContext& context() const { return context_; }
  Namer& namer();
  const absl::Status& status() const;

  // Runs the rules on each node at any depth, and again on what they change, until none applies.
  // Erases the nodes that they leave unread. Fails, naming them, if they do not come to rest.
  absl::Status Apply(absl::Span<const Rule> rules);
  // Offers each node that is there now to each rule once, after the nodes of its graphs.
  enum class Order : uint8_t { kForwards, kBackwards };
  absl::Status Sweep(absl::Span<const Rule> rules, Order order = Order::kForwards);
  // No pattern matches this node from now on.
  void Exclude(const Node& node);
  // Returns false, and gives --explain-rule the reason.
  template <typename... Parts>
  bool Decline(const Parts&... why) {
    if (explaining_) why_not_ = absl::StrCat(why...);
    return false;
  }

  // They hold for every input, new values included. A fact lasts until the next edit.
  const Shapes& shapes() const;
  const Fact& fact(const Value& value) const { return shapes()[value]; }
  // Null for an omitted slot, for what is no tensor and where the rank is unknown.
  const Shape* shape(const Value* value) const;
  bool SameShape(const Value* a, const Value* b) const;  // For every input.
  // Infers the whole model anew: after an edit that it cannot hear of, or for more precise facts.
  absl::Status Refresh();

  // Where new nodes go. A rule starts with its root, and otherwise they go to the end of the model.
  void InsertBefore(Node& node);

  // With each of the rest, you promise that the values that remain mean what they did.

  // Erases `node`, whose outputs equal `values`; those that nothing reads need none. A new value
  // gets the old one's name. An output of a graph keeps its name and a writer of its own, if need
  // be an Identity. False, with no change, where that would gain nothing.
  bool Replace(Node& node, absl::Span<Value* const> values);
  bool Replace(Node& node, Value* value) { return Replace(node, absl::MakeConstSpan(&value, 1)); }
  bool ReplaceWithConstants(Node& node, std::vector<Tensor> tensors);
  // By the nodes of its expansion, which are returned.
  std::vector<Node*> ReplaceWithBody(Node& node, const Body& body);
  // Gives a node another operator, inputs and attributes. Outside a rule, its results may change.
  bool Become(Node& node, std::string_view op, absl::Span<Value* const> inputs,
              std::vector<Attribute> attributes = {});
  // Copies `nodes` into the local function `op`, and replaces `results` with the outputs of a call,
  // which is returned. That stands where new nodes go, which must be before their readers. Erases
  // those of the nodes that are then unread. Equal bodies share a function; others get "op_N".
  Node& Outline(absl::Span<Node* const> nodes, absl::Span<Value* const> results,
                std::string_view op);
  // Any other such edits. This spares inferring again all that follows them.
  void Keeping(absl::FunctionRef<void()> edits);

 private:
  class Facts;
  class Worklist;

  std::string NodeName(std::string_view op) override;
  std::string ValueName(std::string_view wanted) override;
  void Edited(Node& node) override;
  void Unread(Value& value) override;
  void Refilled(Value& weight) override;
  void Erased(Node& node) override;

  absl::Status Drive(absl::Span<const Rule> rules, Order order, bool to_rest);
  bool Try(const Rule& rule, Node& node, bool explain);
  absl::Status CheckEdits(int root, bool shapes_agreed);
  absl::Status CheckReplacement(const Value& old, const Value* value) const;
  bool IdentityTakes(const Value& value) const;

  PassContext& context_;
  std::unique_ptr<Facts> facts_;
  EditListener* outer_listener_;
  Model& model_;
  Worklist* worklist_ = nullptr;
  std::optional<Namer> namer_;
  std::vector<bool> excluded_;
  int first_new_value_ = 0;  // Of the running rule.
  int first_new_node_ = 0;
  bool explaining_ = false;
  std::string why_not_;
  std::vector<std::pair<int, std::vector<Fact>>> promised_;  // By Become: a node's id and results.
  std::map<std::string, std::string> outlined_;  // The name that each wanted name and body got.
};

// Brings a model into the form that rules expect, and changes nothing in one that has it. The
// default pipeline starts with it.
// - Nodes, values and nested graphs have names that are unique over all scopes.
// - Outside functions there is no Constant node, so the weights are exactly the initializers.
// - Each tensor that a nested graph returns is written by a node of that graph, and returned once.
// - Only the inputs and outputs of graphs have names for their axes.
// - The IR version is 4 or more, so that a new weight need not be an input.
absl::Status Normalize(Model& model, PassContext& context);

}  // namespace onnxopt

#endif  // ONNXOPT_REWRITE_H_
