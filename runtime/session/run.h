// One run, from the caller's inputs to the caller's outputs.
#ifndef ONNXOPT_RUNTIME_SESSION_RUN_H_
#define ONNXOPT_RUNTIME_SESSION_RUN_H_

#include <memory>
#include <optional>

#include "runtime/session/cells.h"

namespace onnxopt {

absl::StatusOr<std::unique_ptr<PendingRun>> StartRun(
    std::shared_ptr<Engine> engine, const Inputs& inputs, const Session::Outputs& outputs,
    std::optional<StreamHandle> stream, const RunOptions& options, Cells* state = nullptr,
    const OutputMemory& memory = nullptr);

}  // namespace onnxopt

#endif  // ONNXOPT_RUNTIME_SESSION_RUN_H_
