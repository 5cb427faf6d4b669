// Computing a node in a wider type.
#ifndef ONNXOPT_PASSES_LEGALIZE_WIDEN_H_
#define ONNXOPT_PASSES_LEGALIZE_WIDEN_H_

#include <vector>

#include "onnxopt/op.h"

namespace onnxopt {

// The node between casts, once for each wider type that gives the same result, narrowest first.
// The bodies are not checked.
std::vector<Body> Widen(const Node& node, const Shapes& shapes);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_LEGALIZE_WIDEN_H_
