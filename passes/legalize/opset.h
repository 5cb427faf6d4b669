#ifndef ONNXOPT_PASSES_LEGALIZE_OPSET_H_
#define ONNXOPT_PASSES_LEGALIZE_OPSET_H_

#include "onnxopt/builder.h"

namespace onnxopt {

// What to do with a node that the other opset cannot express as one node.
enum class Missing : uint8_t { kRefuse, kExpand };

// Moves a plain model to another version of ONNX's domain, with the same results. On failure the
// error names the node in the way, and the model is unchanged.
absl::Status MoveToOpset(Model& model, const Shapes& shapes, int opset, Missing missing);

// The node's expansion, moved to `opset` if it is written for another.
absl::StatusOr<Body> ExpandAt(const Node& node, const Shapes& shapes, int opset);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_LEGALIZE_OPSET_H_
