// What the rewrites of this folder share.
#ifndef ONNXOPT_PASSES_SIMPLIFY_REWRITER_H_
#define ONNXOPT_PASSES_SIMPLIFY_REWRITER_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "absl/functional/function_ref.h"
#include "onnxopt/edit.h"
#include "onnxopt/pass.h"
#include "onnxopt/shapes.h"

namespace onnxopt {

// Bytes by which folding may grow the weights.
struct GrowthLimits {
  int64_t one_fold = 256 << 10;
  int64_t total = 16 << 20;
};

// Edits a normalised model, and keeps it so.
//
// A rewrite keeps what each surviving value means, so facts outlive it: one inference serves a
// whole round of rewrites. Of a value that is newer, only a constant's facts are known.
class Rewriter {
 public:
  Rewriter(Model& model, PassContext& context, GrowthLimits limits = {})
      : model_(model), context_(context), limits_(limits) {}

  // Normalises the model, but raises its IR version no further than initializers need.
  absl::Status Prepare();
  // Infers again, if the model has changed.
  absl::Status Refresh();

  Model& model() const { return model_; }
  PassContext& context() const { return context_; }
  Namer& namer();

  // Visits every node in order, each after those of its graphs. `visit` may erase the node that it
  // is given and add nodes before it. What it has seen is in scope wherever InScope says so.
  void Sweep(absl::FunctionRef<void(Node&)> visit);
  // Likewise, and counts the nodes for which `rewrite` returns true.
  void Apply(std::string_view statistic, absl::FunctionRef<bool(Node&)> rewrite);

  const Fact& fact(const Value& value);
  // These are null for an omitted slot, for what is no tensor and where nothing is known.
  const Shape* shape(const Value* value);
  const Tensor* constant(const Value* value);
  std::optional<Shape> elements(const Value* value);
  // The integers of the input `slot` if the node has it, else of the attribute; none without both.
  std::optional<Dims> Ints(const Node& node, int slot, std::string_view attribute = "");
  bool SameShape(const Value* a, const Value* b);

  Value& AddConstant(Graph& graph, std::string_view name, Tensor tensor);
  Value& AddInts(Graph& graph, std::string_view name, absl::Span<const int64_t> values);
  // A node of one output before `before`, named after it.
  Value& AddNode(Node& before, const std::string& op, absl::Span<Value* const> inputs);
  // Gives a node another operator and inputs, and no attributes.
  void Become(Node& node, std::string op, absl::Span<Value* const> inputs);
  // Gives the node `axes` as its opset wants them: as input 1 from 13 on, else as an attribute.
  void SetAxes(Node& node, absl::Span<const int64_t> axes);

  // Erases `node`, whose outputs equal `values`. An output of a graph keeps its name and its own
  // writer, if need be an Identity. False, with no change, where that would gain nothing.
  bool Replace(Node& node, absl::Span<Value* const> values);
  bool ReplaceWithConstants(Node& node, std::vector<Tensor> tensors);

  // Whether the weights may grow by `bytes`; if so, they are counted as having grown.
  bool TakeGrowth(int64_t bytes);
  // A computed weight in the form in which to keep it: beyond a budget, on disk.
  Tensor Keep(Tensor tensor);

 private:
  bool IdentityTakes(const Value& value);

  Model& model_;
  PassContext& context_;
  GrowthLimits limits_;
  int64_t kept_bytes_ = 0;
  std::optional<Namer> namer_;
  std::shared_ptr<const Shapes> shapes_;
  int first_new_value_ = 0;
  absl::node_hash_map<int, Fact> new_facts_;  // By Value::id().
};

// Whether `node` may read `value`, given that a sweep has passed its writer.
bool InScope(const Value& value, const Node& node);
// The writer of `value` if that is ONNX's `op` and this is its first output.
Node* WriterOf(const Value* value, std::string_view op);
// Whether the operator only gives its first input another shape.
bool IsReshaping(const Node& node);
// Weights that are quantised must stay so, each with its own DequantizeLinear.
bool DequantizesWeight(const Node& node);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_SIMPLIFY_REWRITER_H_
