// A copy of a model that is edited as ONNX Runtime edits its own while it opens a session.
//
// Only the graph's form matters here, never its results. So a large constant has no bytes, and a
// fused node need not be one that could run. Value::type holds what ONNX Runtime knows of a value:
// what the file declares and ONNX's own inference adds, which is far less than Shapes would tell.
#ifndef ONNXOPT_PASSES_ONNXRUNTIME_REPLICA_H_
#define ONNXOPT_PASSES_ONNXRUNTIME_REPLICA_H_

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "onnxopt/graph.h"
#include "onnxopt/pass.h"
#include "onnxopt/shapes.h"

namespace onnxopt::ort {

class Replica {
 public:
  // `evaluator` may be null.
  Replica(const Model& model, Evaluator* evaluator);

  Model& model() const { return *model_; }
  Evaluator* evaluator() const { return evaluator_; }

  // Adds what inference now tells of the node's results. Cheap if its operands are as they were.
  void Infer(Node& node);
  void InferAll();

  // Calls `edit` on each node in order, and says whether the model changed. It may erase any node.
  bool Visit(absl::FunctionRef<void(Node&)> edit);
  // The same, and then infers again, as ONNX Runtime does after each transformer.
  bool Sweep(absl::FunctionRef<void(Node&)> edit);

 private:
  void InferGraph(const Graph& graph);
  void InferControlFlow(Node& node);
  void Learn(Value& value, const Type& type);

  std::unique_ptr<Model> model_;
  Evaluator* evaluator_;
  std::vector<uint32_t> versions_;  // By Value::id(): how often its type has changed.
  std::vector<size_t> inferred_;    // By Node::id(): a hash of the operands that it last saw.
};

// An initializer that no caller can override. Its bytes may be missing.
bool IsConstant(const Value* value);
// Of a constant that is small enough to have been kept.
std::optional<std::vector<int64_t>> IntsOf(const Value* value);
std::optional<double> ScalarOf(const Value* value);
// Empty unless every size is known.
std::optional<Dims> DimsOf(const Value& value);
// Whether ONNX Runtime would fold or merge it: an operator of ONNX that has no graph or chance.
bool IsDeterministic(const Node& node);

// Whether the node's operator has that name and last changed at one of those opsets. ONNX Runtime's
// rewrites list the versions that they know, and pass over a newer one.
bool IsVersion(const Node* node, std::string_view op, std::initializer_list<int> versions);
// The node of the reader's own graph that writes its input `slot`, if it is an `op`, or any.
Node* WriterOf(const Node* reader, int slot, std::string_view op = "");
// One for each slot that reads `value`, and one for each node whose graphs do.
std::vector<Node*> ReadersOf(const Value& value);
// The reader of the node's results if there is just one, and its graph returns none of them.
Node* OnlyReaderOf(const Node* node);

Value& AddConstant(Graph& graph, std::string_view name, Tensor tensor);
// Erases the node, with the nodes before it that served nothing else.
void EraseUpwards(Node& node);
// The readers of the node's first result get `value`, and the node goes.
void Replace(Node& node, Value& value);

// What our own rule says of the results, from the inputs' present types and constants alone.
absl::StatusOr<std::vector<Fact>> InferFromInputs(const Node& node);

}  // namespace onnxopt::ort

#endif  // ONNXOPT_PASSES_ONNXRUNTIME_REPLICA_H_
