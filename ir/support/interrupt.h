// Stopping long work from outside, as Ctrl-C in Python does.
#ifndef ONNXOPT_IR_SUPPORT_INTERRUPT_H_
#define ONNXOPT_IR_SUPPORT_INTERRUPT_H_

#include <functional>

#include "absl/status/status.h"

namespace onnxopt {

// While it lives, lowering and runs on this thread call `poll` often, and stop with its error.
// Once `poll` has failed it must keep failing, since some callers take an error for "leave it".
class InterruptScope {
 public:
  explicit InterruptScope(std::function<absl::Status()> poll);
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope();

 private:
  friend absl::Status CheckInterrupt();

  std::function<absl::Status()> poll_;  // Null suspends an outer scope.
  InterruptScope* outer_;
};

absl::Status CheckInterrupt();

}  // namespace onnxopt

#endif  // ONNXOPT_IR_SUPPORT_INTERRUPT_H_
