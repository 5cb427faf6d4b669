// The onnx-opt command as a function, for a build of it that has passes or targets of your own.
#ifndef ONNXOPT_DRIVER_H_
#define ONNXOPT_DRIVER_H_

#include <iosfwd>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "onnxopt/pass.h"

namespace onnxopt {

struct Driver {
  PassRegistry passes;
  // Puts the pass `first` of the registry into the default pipeline, before the pass `second`.
  std::vector<std::pair<std::string, std::string>> insert_before;
  std::vector<std::shared_ptr<const Target>> targets;
  std::shared_ptr<Evaluator> evaluator;
  bool show_progress = false;  // Set it when `err` is a terminal.

  // Returns the exit status: 0 done, 1 refused or failed, 2 wrong usage.
  int Main(int argc, const char* const* argv, std::ostream& out, std::ostream& err) const;
};

}  // namespace onnxopt

#endif  // ONNXOPT_DRIVER_H_
