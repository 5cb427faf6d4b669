// The onnx-opt command as a function, for a build of it that has your extensions built in.
#ifndef ONNXOPT_DRIVER_H_
#define ONNXOPT_DRIVER_H_

#include <iosfwd>
#include <memory>

#include "onnxopt/extensions.h"

namespace onnxopt {

struct Driver : Extensions {
  std::shared_ptr<Evaluator> evaluator = {};
  bool show_progress = false;  // Set it when `err` is a terminal.

  // Returns the exit status: 0 done, 1 refused or failed, 2 wrong usage.
  int Main(int argc, const char* const* argv, std::ostream& out, std::ostream& err) const;
};

}  // namespace onnxopt

#endif  // ONNXOPT_DRIVER_H_
