// ONNX Runtime computes sizes on the CPU. These rewrites keep that from causing copies.
#ifndef ONNXOPT_PASSES_CURES_SIZES_H_
#define ONNXOPT_PASSES_CURES_SIZES_H_

#include "onnxopt/pass.h"
#include "onnxopt/target.h"

namespace onnxopt {

absl::Status CureSizes(Model& model, const TargetSet& targets, PassContext& context);

// The one integer that `value` is, or is a cast of, if CureSizes can bring it to the GPU without a
// copy. Otherwise null.
Value* SizeBehind(const Value& value, const Shapes& shapes, const TargetSet& targets);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_CURES_SIZES_H_
