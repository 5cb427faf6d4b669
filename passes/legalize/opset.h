#ifndef ONNXOPT_PASSES_LEGALIZE_OPSET_H_
#define ONNXOPT_PASSES_LEGALIZE_OPSET_H_

#include "absl/status/status.h"
#include "onnxopt/graph.h"
#include "onnxopt/shapes.h"

namespace onnxopt {

// What to do with a node that the other opset cannot express as one node.
enum class Missing : uint8_t { kRefuse, kExpand };

// Moves a plain model to another version of ONNX's domain, with the same results. On failure the
// error names the node in the way, and the model is unchanged.
absl::Status MoveToOpset(Model& model, const Shapes& shapes, int opset, Missing missing);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_LEGALIZE_OPSET_H_
