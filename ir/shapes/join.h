// Merging what is known of values.
#ifndef ONNXOPT_IR_SHAPES_JOIN_H_
#define ONNXOPT_IR_SHAPES_JOIN_H_

#include "onnxopt/shapes.h"

namespace onnxopt {

// The more telling of two sizes that a run requires to be equal.
const Dim& Prefer(const Dim& a, const Dim& b);
// What holds of a value that is one of the two. Sizes that differ become new unknowns.
Fact Join(const Fact& a, const Fact& b, bool choice_depends_on_data = true);

}  // namespace onnxopt

#endif  // ONNXOPT_IR_SHAPES_JOIN_H_
