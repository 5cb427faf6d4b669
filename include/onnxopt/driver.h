// The onnx-opt command as a function, for a build of it that has your extensions built in, and the
// commands' flags for programs that take options as text.
#ifndef ONNXOPT_DRIVER_H_
#define ONNXOPT_DRIVER_H_

#include <iosfwd>
#include <memory>
#include <string_view>

#include "absl/status/status.h"
#include "onnxopt/extensions.h"

namespace onnxopt {

struct Driver : Extensions {
  std::shared_ptr<Evaluator> evaluator = {};
  bool show_progress = false;  // Set it when `err` is a terminal.

  // Returns the exit status: 0 done, 1 refused or failed, 2 wrong usage.
  int Main(int argc, const char* const* argv, std::ostream& out, std::ostream& err) const;
};

struct SessionOptions;

// Does to `options` what a flag of onnx-run does: ("max-dim", "batch=8") or ("max_dim", "batch=8").
// A switch takes "1", "0", "true" or "false", and ("reuse", "0") is --no-reuse.
absl::Status SetOption(std::string_view name, std::string_view value, SessionOptions& options);

}  // namespace onnxopt

#endif  // ONNXOPT_DRIVER_H_
