// Adding nodes and constants to a graph.
#ifndef ONNXOPT_BUILDER_H_
#define ONNXOPT_BUILDER_H_

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "onnxopt/edit.h"
#include "onnxopt/graph.h"
#include "onnxopt/operands.h"

namespace onnxopt {

// What a Rewriter and an Expansion share. An operator is named "domain:Op", or "Op" in ONNX's own
// domain, and its domain is imported if need be. An omitted input is null. A request that cannot
// be met gives a stand-in, and fails the rule or the expansion.
class Builder {
 public:
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;
  virtual ~Builder() = default;

  Graph& graph() const { return *graph_; }
  Model& model() const { return graph_->model(); }
  int opset() const { return model().opset(); }  // Of ONNX's domain.

  // A node with one output, which is returned.
  Value* Add(std::string_view op, absl::Span<Value* const> inputs,
             std::vector<Attribute> attributes = {});
  Node& AddNode(std::string_view op, absl::Span<Value* const> inputs, int num_outputs,
                std::vector<Attribute> attributes = {});
  // A node with the operator, the attributes and the output slots of `node`, and copies of its
  // graphs.
  Node& AddLike(const Node& node, absl::Span<Value* const> inputs);
  // Folds the cast of a small constant.
  Value* Cast(Value* value, DType dtype);
  // These give `axes` as an attribute or as an input, whichever the opset wants.
  Value* AlongAxes(std::string_view op, Value* value, absl::Span<const int64_t> axes);
  void SetAxes(Node& node, absl::Span<const int64_t> axes);

  // `name` is made unique.
  Value* Constant(Tensor tensor, std::string_view name = "");
  // `elements` has one number for each element, or one for all.
  Value* Constant(DType dtype, absl::Span<const int64_t> dims, absl::Span<const double> elements);
  Value* Scalar(DType dtype, double value) { return Constant(dtype, {}, {value}); }
  Value* Ints(absl::Span<const int64_t> values, std::string_view name = "");

  // Fails the rule or the expansion, with the first such error. Returns false.
  bool Fail(const absl::Status& error);

 protected:
  explicit Builder(Graph* graph) : graph_(graph) {}
  // Gives `node` the operator called `op`.
  static void SetOp(Node& node, std::string_view op);
  bool HoldNoGraph(absl::Span<const Attribute> attributes);  // Or else it fails.
  virtual std::string NodeName(std::string_view op) = 0;
  virtual std::string ValueName(std::string_view wanted) = 0;  // Which may be empty.

  Graph* graph_;
  Node* before_ = nullptr;  // Null stands for the graph's end.
  absl::Status error_;
};

// Nodes that could stand for one node. They are the main graph of a model of their own, so they can
// be inferred, rewritten, run or thrown away without touching the node's. The graph has an input
// and an output for each slot of the node that is not omitted.
struct Body {
  std::unique_ptr<Model> model;
  // What the nodes read for each input slot: the graph's input, or a weight if the slot is
  // constant.
  std::vector<Value*> operands;
};

// Builds a Body. It is what OpDef::expand is given.
class Expansion : public Builder {
 public:
  Expansion(const Node& node, const Shapes& shapes, int opset);

  // The node that is expanded, and what is known of it.
  const Node& node() const { return in_.node(); }
  const Operands& in() const { return in_; }
  const Fact& result(int slot) const { return shapes_[*node().output(slot)]; }
  // These are of its first input. The last two are -1 where unknown.
  DType dtype() const { return in_[0].dtype; }
  int64_t rank() const { return in_[0].rank(); }
  int64_t SizeOf(int64_t axis) const;

  // Its inputs, as values to build on.
  Value* input(int slot) const { return slot < in_.size() ? body_.operands[slot] : nullptr; }
  const std::vector<Value*>& inputs() const { return body_.operands; }
  // Scalars of dtype(): a number, and the node's attribute or its default.
  Value* Number(double value) { return Scalar(dtype(), value); }
  Value* Parameter(std::string_view attribute);

  // Short forms of Add.
  Value* Op(std::string_view op, Value* a) { return Add(op, {a}); }
  Value* Op(std::string_view op, Value* a, Value* b) { return Add(op, {a, b}); }
  Value* Op(std::string_view op, Value* a, double b) { return Op(op, a, Number(b)); }
  Value* Where(Value* test, Value* a, Value* b) { return Add("Where", {test, a, b}); }
  Value* Scale(Value* value, double by) { return by == 1 ? value : Op("Mul", value, by); }

  // Says that the nodes are written for this opset of ONNX. They are moved to the model's later.
  void UseOpset(int version) { model().SetOpset("", version); }
  // Whether one of the node's opset and this one's is below `version`, and the other is not.
  bool Crosses(int version) const { return (node().opset() < version) != (opset() < version); }

  // Every output of the node that is not omitted needs a result.
  void SetResult(int slot, Value* value);
  // Drops the nodes that no result needs.
  absl::StatusOr<Body> Finish() &&;

 private:
  std::string NodeName(std::string_view /*op*/) override { return ""; }
  std::string ValueName(std::string_view wanted) override;

  const Shapes& shapes_;
  const Operands in_;
  Body body_;
  std::vector<Value*> results_;
};

// The facts of a body. Fails unless its nodes pass CheckNode and its results can be the node's.
absl::StatusOr<Shapes> CheckBody(const Body& body, const Node& node, const Shapes& shapes);

// Puts the nodes of `body` in the place of `node`, which it was made for, and erases that. The new
// nodes are named after it, and its outputs keep their names. Returns the new nodes.
std::vector<Node*> ReplaceWithBody(Node& node, const Body& body, Namer& namer);

}  // namespace onnxopt

#endif  // ONNXOPT_BUILDER_H_
