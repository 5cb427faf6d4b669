// Inference over graphs: the main one, those nested in nodes, and the bodies of functions.
#ifndef ONNXOPT_IR_SHAPES_WALKER_H_
#define ONNXOPT_IR_SHAPES_WALKER_H_

#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "ir/shapes/join.h"
#include "onnxopt/op.h"
#include "onnxopt/shapes.h"
#include "onnxopt/status.h"

namespace onnxopt {

// The main graph, or the body of a function in one call.
struct Frame {
  Shapes& shapes;
  const Node* call = nullptr;  // Its attribute references are resolved.
  const Function* function = nullptr;
  absl::flat_hash_set<const Value*> omitted = {};  // The inputs that the call left out.
};

// What follows a node whose shapes cannot agree.
enum class OnError : uint8_t {
  kStop,
  kGoOn,  // For a graph that may never run. The first error is still returned.
};

class Walker {
 public:
  virtual ~Walker() = default;

  // Infers the main graph at these input sizes.
  absl::StatusOr<Shapes> InferModel(const Model& model, const InputShapes& inputs,
                                    OnError on_error);
  // The facts of the graph's inputs and captures must be set.
  absl::Status InferGraph(const Graph& graph, Frame& frame, OnError on_error);
  // A node that holds no graph. Element values are followed only if `evaluate`.
  absl::Status InferPlain(Site& site, const Model& model, bool evaluate);
  absl::StatusOr<Shapes> InferBody(const Function& function, const Operands& call);
  // These bring one part of `shapes` up to date: a weight or an input of the main graph, and a node
  // with its graphs, whose inputs and captures must be.
  void InferSource(const Value& value, Shapes& shapes);
  absl::Status InferAgain(const Node& node, Shapes& shapes);

 protected:
  // Lets a walker say more of a node's outputs, or of an input of the model, than the rules do.
  virtual void RefineNode(const Node& /*node*/, Site& /*site*/, Frame& /*frame*/) {}
  virtual void RefineInput(const Value& /*input*/, Fact& /*fact*/) {}
  virtual void InferWeights(const Graph& graph, Frame& frame);
  virtual absl::Status InferNode(const Node& node, Frame& frame, OnError on_error);
  // Of an input of the main graph that is at `position`.
  static absl::StatusOr<Fact> InferInput(const Value& input, int position,
                                         const InputShapes& sizes);

 private:
  absl::Status InferFunctionCall(const Function& function, Site& site);

  // `node` holds the graphs; the site's node has its other attributes.
  absl::Status InferNested(const Node& node, Site& site, Frame& frame, OnError on_error);
  absl::Status InferIf(const Node& node, Site& site, Frame& frame, OnError on_error);
  absl::Status InferLoop(const Graph& body, Site& site, Frame& frame, OnError on_error);
  absl::Status InferScan(const Graph& body, Site& site, Frame& frame, OnError on_error);
  absl::Status InferSequenceMap(const Graph& body, Site& site, Frame& frame);
  // Widens the facts of `count` carried inputs of `body`, from `first_input` on, until they cover
  // what it returns from `first_output` on.
  absl::Status Converge(const Graph& body, int first_input, int first_output, int count,
                        Frame& frame);

  int call_depth_ = 0;
  int64_t called_nodes_ = 0;
  int64_t repeated_nodes_ = 0;  // Visited in loops, on the way to a fixed point.
  absl::Status limit_error_;    // Not forgiven, even in a graph that never runs.
};

// Forgets what runtimes disagree on.
class AgreedWalker final : public Walker {
  void RefineNode(const Node& node, Site& site, Frame& frame) override;
};

}  // namespace onnxopt

#endif  // ONNXOPT_IR_SHAPES_WALKER_H_
