#ifndef ONNXOPT_RUNTIME_SESSION_STATE_H_
#define ONNXOPT_RUNTIME_SESSION_STATE_H_

#include <memory>
#include <optional>

#include "runtime/session/engine.h"

namespace onnxopt {

std::unique_ptr<State> MakeState(std::shared_ptr<Engine> engine);

// A run of a model with state, whose caller gives and takes that as any other input and output.
// It has finished on return.
absl::StatusOr<std::unique_ptr<PendingRun>> RunWithGivenState(std::shared_ptr<Engine> engine,
                                                              Inputs inputs, Outputs outputs,
                                                              std::optional<StreamHandle> stream,
                                                              const RunOptions& options);

}  // namespace onnxopt

#endif  // ONNXOPT_RUNTIME_SESSION_STATE_H_
