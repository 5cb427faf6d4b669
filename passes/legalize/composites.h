// What the passes that expand whole layers share.
#ifndef ONNXOPT_PASSES_LEGALIZE_COMPOSITES_H_
#define ONNXOPT_PASSES_LEGALIZE_COMPOSITES_H_

#include "onnxopt/pass.h"

namespace onnxopt {

// Gives an opset to a model that imports none of ONNX's operators, if it has a layer to expand.
void ImportOnnxForExpansions(Model& model);

// Expansions transpose weights and repeat each other's masks. This folds and merges all that.
// With `keep_levels`, quantised weights that a Cast reads stay as small as they are.
absl::Status SimplifyAgain(Model& model, PassContext& context, bool keep_levels = false);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_LEGALIZE_COMPOSITES_H_
