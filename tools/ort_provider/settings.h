// The provider's options.
#ifndef ONNXOPT_TOOLS_ORT_PROVIDER_SETTINGS_H_
#define ONNXOPT_TOOLS_ORT_PROVIDER_SETTINGS_H_

#include <optional>

#include "onnxopt/session.h"
#include "tools/ort_provider/ort.h"

namespace onnxopt::ort {

struct Settings {
  SessionOptions session;
  std::optional<void*> stream;  // The caller's.
};

// `gpu` is the one that ONNX Runtime chose, which "auto" and "gpu" then stand for.
absl::StatusOr<Settings> ReadSettings(const OrtSessionOptions* options, int gpu);

// Sizes are given for the whole model. This drops those that name nothing of `part`.
Options ForPartition(Options options, const Model& part);

// ONNX Runtime checks the sizes of the model's own inputs only. Those that a file declares for
// other values are often stale, and a loop may change them. This keeps them for costs, but not as
// facts.
void DoubtSizes(Value& input, Options& options);

}  // namespace onnxopt::ort

#endif  // ONNXOPT_TOOLS_ORT_PROVIDER_SETTINGS_H_
