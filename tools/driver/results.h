#ifndef ONNXOPT_TOOLS_DRIVER_RESULTS_H_
#define ONNXOPT_TOOLS_DRIVER_RESULTS_H_

#include <iosfwd>

#include "onnxopt/pass.h"
#include "tools/driver/command.h"
#include "tools/driver/watcher.h"

namespace onnxopt {

// What --emit makes of `model`. Null stands for the model itself.
absl::StatusOr<std::unique_ptr<Model>> Emit(const Model& model, std::string_view form);

// Prints and writes all that `command` asks of a model whose passes have run.
absl::Status WriteResults(const Command& command, Model& model, PassContext& context,
                          Watcher& watcher, std::ostream& out);

}  // namespace onnxopt

#endif  // ONNXOPT_TOOLS_DRIVER_RESULTS_H_
