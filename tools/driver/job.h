// The work of one onnx-opt command line, or of one call of Python's lower().
#ifndef ONNXOPT_TOOLS_DRIVER_JOB_H_
#define ONNXOPT_TOOLS_DRIVER_JOB_H_

#include <functional>
#include <iosfwd>
#include <memory>
#include <string>
#include <vector>

#include "onnxopt/driver.h"
#include "tools/driver/command.h"
#include "tools/driver/watcher.h"

namespace onnxopt {

class Job {
 public:
  // Gives a fresh model at each call. `notes` may be null.
  using Loader =
      std::function<absl::StatusOr<std::unique_ptr<Model>>(std::vector<std::string>* notes)>;

  Job(const Driver& driver, Command& command, Loader load, std::ostream& out, std::ostream& err);

  absl::Status Run();
  // What the command has asked for on `err`, whether or not the run failed.
  void PrintExplanations();  // May add warnings.
  void PrintFigures() const;

  // Both are null if the model did not load.
  std::unique_ptr<Model> model;
  std::unique_ptr<PassContext> context;

 private:
  std::vector<std::string> DefaultTargets() const;
  absl::Status Transform();
  std::string WriteReproducer(const Pipeline& pipeline, int failed);

  const Driver& driver_;
  Command& command_;
  const Loader load_;
  std::ostream& out_;
  std::ostream& err_;
  Watcher watcher_;
};

}  // namespace onnxopt

#endif  // ONNXOPT_TOOLS_DRIVER_JOB_H_
