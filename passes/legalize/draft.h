#ifndef ONNXOPT_PASSES_LEGALIZE_DRAFT_H_
#define ONNXOPT_PASSES_LEGALIZE_DRAFT_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "onnxopt/edit.h"
#include "onnxopt/graph.h"
#include "onnxopt/shapes.h"

namespace onnxopt {

// Nodes that could replace one node. They stand in a model of their own, so they can be inferred,
// matched against a target and thrown away without touching the user's model.
class Draft {
 public:
  // Starts with a stand-in for each input of `node`, which is a weight if the input is constant.
  Draft(const Node& node, const Shapes& shapes, int opset);

  Model& model() const { return *model_; }
  int opset() const { return model_->opset(); }
  Value* input(int slot) const { return slot < std::ssize(inputs_) ? inputs_[slot] : nullptr; }
  const std::vector<Value*>& inputs() const { return inputs_; }

  Value* Add(std::string op, absl::Span<Value* const> inputs,
             std::vector<Attribute> attributes = {});
  // A node with the operator, the attributes and the output slots of `node`.
  Node& AddLike(const Node& node, absl::Span<Value* const> inputs);
  Value* Constant(Tensor tensor);
  Value* Constant(DType dtype, absl::Span<const int64_t> dims, absl::Span<const double> elements);
  Value* Scalar(DType dtype, double value) { return Constant(dtype, {}, {value}); }
  Value* Ints(absl::Span<const int64_t> values);
  // Folds the cast of a small constant.
  Value* Cast(Value* value, DType dtype);
  // Gives `op` its axes as an attribute or as an input, whichever the opset wants.
  Value* AlongAxes(std::string op, Value* value, std::vector<int64_t> axes);

  // One value for each output of the node that is not omitted. Drops what none of them needs.
  void Return(absl::Span<Value* const> values);
  // Fails unless ONNX's schemas admit every node, and the results have the node's types.
  absl::StatusOr<Shapes> Check() const;
  // Erases `node`, the one that this draft was made for. Its outputs keep their names.
  void Replace(Node& node, Namer& namer) const;

 private:
  std::string FreshName() const;

  std::unique_ptr<Model> model_ = std::make_unique<Model>();
  std::vector<Value*> inputs_;
  std::vector<DType> result_types_;
};

// The type that the facts give a value, with a dynamic axis for each size that is no constant.
Type InferredType(const Value& value, const Shapes& shapes);
std::vector<Type> InferredInputTypes(const Node& node, const Shapes& shapes);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_LEGALIZE_DRAFT_H_
