// The ways to say one node with other nodes. None knows of targets, and none checks its draft.
#ifndef ONNXOPT_PASSES_LEGALIZE_REWRITES_H_
#define ONNXOPT_PASSES_LEGALIZE_REWRITES_H_

#include <optional>
#include <vector>

#include "onnxopt/operands.h"
#include "passes/legalize/draft.h"

namespace onnxopt {

// Arithmetic in these types would round at every step, where a kernel rounds once.
inline bool IsHalf(DType dtype) { return dtype == DType::kFloat16 || dtype == DType::kBFloat16; }

// The node as simpler operators, by this project's own formulas.
std::optional<Draft> ExpandByFormula(const Node& node, const Shapes& shapes, int opset);

// Einsum's formula. Null for a diagonal, for one sum over several sizes that are not constant, and
// where half precision would round more than once.
Value* ExpandEinsum(const Operands& in, Draft& draft);

// The node as ONNX's function body, for the operators whose body is numerically sound.
std::optional<Draft> ExpandByFunction(const Node& node, const Shapes& shapes, int opset);

// The node between casts, once for each wider type that gives the same result, narrowest first.
std::vector<Draft> Widen(const Node& node, const Shapes& shapes);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_LEGALIZE_REWRITES_H_
