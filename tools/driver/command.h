// What one onnx-opt command line asks for.
#ifndef ONNXOPT_TOOLS_DRIVER_COMMAND_H_
#define ONNXOPT_TOOLS_DRIVER_COMMAND_H_

#include <optional>
#include <string>
#include <vector>

#include "onnxopt/io.h"
#include "onnxopt/options.h"
#include "tools/driver/flags.h"
#include "tools/driver/run_paths.h"

namespace onnxopt {

struct Command {
  std::string input;
  std::string output;
  SaveOptions save;
  Options options;
  std::string emit;  // Empty unless given.

  std::vector<std::string> reports;
  bool explain = false;
  bool quiet = false;
  std::optional<int64_t> max_copies;
  bool no_cpu_fallback = false;

  std::optional<std::string> passes;
  std::vector<std::string> extensions;
  std::vector<std::string> explained_rules;
  bool print = false;
  std::vector<std::string> print_after;
  bool time_passes = false;
  bool statistics = false;
  std::string reproducer;
  bool reproduces_faults = true;  // Writes one for an internal fault, even unasked.
  bool list_passes = false;
  bool list_targets = false;

  void AddFlags(Flags& flags);
  RunPaths Paths() const;
};

}  // namespace onnxopt

#endif  // ONNXOPT_TOOLS_DRIVER_COMMAND_H_
