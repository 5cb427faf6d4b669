#include "ir/support/interrupt.h"

#include <utility>

namespace onnxopt {
namespace {

thread_local InterruptScope* innermost_interrupt = nullptr;

}  // namespace

InterruptScope::InterruptScope(std::function<absl::Status()> poll)
    : poll_(std::move(poll)), outer_(std::exchange(innermost_interrupt, this)) {}

InterruptScope::~InterruptScope() { innermost_interrupt = outer_; }

absl::Status CheckInterrupt() {
  const InterruptScope* scope = innermost_interrupt;
  return scope != nullptr && scope->poll_ ? scope->poll_() : absl::OkStatus();
}

}  // namespace onnxopt
