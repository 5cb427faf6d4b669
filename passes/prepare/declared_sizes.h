// The shapes that a file declares for its values, at the user's sizes. They prove nothing, so no
// rewrite and no offset rests on them; a memory limit counts them where inference knows no better.
#ifndef ONNXOPT_PASSES_PREPARE_DECLARED_SIZES_H_
#define ONNXOPT_PASSES_PREPARE_DECLARED_SIZES_H_

#include <optional>

#include "absl/status/status.h"
#include "onnxopt/graph.h"
#include "onnxopt/options.h"

namespace onnxopt {

// Notes the sizes on the values, in memory only, so that they outlast the names of the axes.
absl::Status RecordDeclaredSizes(Model& model, const Options& options);

// Empty when no rank is declared. An axis without a size is negative.
std::optional<Dims> DeclaredSizes(const Value& value);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_PREPARE_DECLARED_SIZES_H_
