// The built-in operators: a file of defs/ for each family.
#ifndef ONNXOPT_IR_OPS_BUILTIN_H_
#define ONNXOPT_IR_OPS_BUILTIN_H_

#include "onnxopt/op.h"

namespace onnxopt {

void AddBuiltinOps(OpRegistry& ops);

// The default shape rule of an elementwise operator, and its like with another result type.
absl::Status InferBroadcast(Site& site);
absl::Status InferBroadcastAs(Site& site, DType dtype);

}  // namespace onnxopt

#endif  // ONNXOPT_IR_OPS_BUILTIN_H_
