#include "tools/driver/watcher.h"

#include <algorithm>
#include <ostream>

#include "absl/strings/str_format.h"

namespace onnxopt {

void Watcher::Begin(std::string_view step) {
  step_start_ = Clock::now();
  milliseconds_.emplace_back(step, 0);
  if (show_progress_) {
    err_ << "\r\x1b[K" << step << "..." << std::flush;
    progress_shown_ = true;
  }
}

void Watcher::End() {
  milliseconds_.back().second =
      std::chrono::duration<double, std::milli>(Clock::now() - step_start_).count();
  ClearProgress();
}

void Watcher::ClearProgress() {
  if (std::exchange(progress_shown_, false)) err_ << "\r\x1b[K" << std::flush;
}

Pipeline::Hooks Watcher::hooks() {
  const auto before = [this](const Pass& pass, const Model& /*model*/) {
    Begin(pass.info().name);
    in_pass_ = true;
    return absl::OkStatus();
  };
  const auto after = [this](const Pass& pass, const Model& model) {
    End();
    in_pass_ = false;
    ++passes_;
    const std::string_view name = pass.info().name;
    if (std::ranges::any_of(command_.print_after,
                            [&](const auto& asked) { return asked == name || asked == "all"; })) {
      out_ << "// after " << name << '\n' << PrintModel(model);
    }
    return absl::OkStatus();
  };
  return {before, after};
}

void Watcher::PrintTimes() const {
  const auto print = [&](std::string_view step, double milliseconds) {
    err_ << absl::StrFormat("%10.2f ms  %s\n", milliseconds, step);
  };
  for (const auto& [step, milliseconds] : milliseconds_) print(step, milliseconds);
  print("total", std::chrono::duration<double, std::milli>(Clock::now() - start_).count());
}

}  // namespace onnxopt
