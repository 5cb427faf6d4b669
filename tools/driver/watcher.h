#ifndef ONNXOPT_TOOLS_DRIVER_WATCHER_H_
#define ONNXOPT_TOOLS_DRIVER_WATCHER_H_

#include <chrono>
#include <iosfwd>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "onnxopt/pass.h"
#include "tools/driver/command.h"

namespace onnxopt {

// Follows the steps of one command: prints the IR, times them, and shows progress.
class Watcher {
 public:
  Watcher(const Command& command, bool show_progress, std::ostream& out, std::ostream& err)
      : command_(command), show_progress_(show_progress), out_(out), err_(err) {}
  ~Watcher() { ClearProgress(); }

  void Begin(std::string_view step);
  void End();
  Pipeline::Hooks hooks();

  // The position in the pipeline of the pass that began and did not end.
  std::optional<int> failed_pass() const {
    return in_pass_ ? std::optional(passes_) : std::nullopt;
  }
  void PrintTimes() const;

 private:
  using Clock = std::chrono::steady_clock;
  void ClearProgress();

  const Command& command_;
  bool show_progress_;
  std::ostream& out_;
  std::ostream& err_;
  bool progress_shown_ = false;
  bool in_pass_ = false;
  int passes_ = 0;
  Clock::time_point start_ = Clock::now();
  Clock::time_point step_start_;
  std::vector<std::pair<std::string, double>> milliseconds_;
};

}  // namespace onnxopt

#endif  // ONNXOPT_TOOLS_DRIVER_WATCHER_H_
