// Which axis of each operand a GPU kernel would like to vary fastest in memory.
#ifndef ONNXOPT_PASSES_PLANNING_FASTEST_AXES_H_
#define ONNXOPT_PASSES_PLANNING_FASTEST_AXES_H_

#include <optional>
#include <vector>

#include "onnxopt/shapes.h"

namespace onnxopt {

// The axis of its result along which the node's kernel works, whatever that result's layout: the
// channels of a convolution, or the rows of a normalisation.
std::optional<int> WorkingAxis(const Node& node, const Shapes& shapes);

// For each input, the axis along which it is read while the kernel goes along `axis` of its
// result; -1 where there is none. It sees through the movements of a fused call.
std::vector<int> FastestAxes(const Node& node, const Shapes& shapes, int axis);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_PLANNING_FASTEST_AXES_H_
