#include "python/native/calls.h"

#include <unistd.h>

#include <atomic>
#include <ctime>
#include <thread>

#include "ir/support/guarded.h"

namespace onnxopt::python {
namespace {

// Each level takes several kilobytes of a stack that Python's own limit does not count.
constexpr int kMostNestedCalls = 24;
constexpr int64_t kPollEveryMs = 50;
constexpr int64_t kWaitAtExitMs = 10'000;

thread_local Call* current_call = nullptr;
// Python ends a daemon thread that asks for the GIL too late by unwinding its stack, which C++
// does not survive. So at exit such threads are stopped, and let into C++ no more.
std::atomic<bool> exiting = false;
int calls_in_flight = 0;  // Under the GIL.

bool IsMainThread() { return gettid() == getpid(); }

int64_t CoarseMilliseconds() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1'000'000;
}

absl::Status CheckNotExiting() {
  return exiting && !IsMainThread() ? absl::CancelledError("Python is exiting") : absl::OkStatus();
}

void StopOtherThreads() {
  exiting = true;
  const int64_t deadline = CoarseMilliseconds() + kWaitAtExitMs;
  while (calls_in_flight > 0 && CoarseMilliseconds() < deadline) {
    const nb::gil_scoped_release unlocked;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

std::string Describe(const nb::python_error& error) {
  try {
    return nb::cast<std::string>(Import("errors", "_describe")(error.value()));
  } catch (const std::exception&) {
    return "an exception was raised";
  }
}

void RaiseFailure(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Failure& failure) {
    const nb::object error = Import("errors", "_from_status")(
        absl::StatusCodeToString(failure.status.code()), std::string(failure.status.message()));
    PyErr_SetObject(error.type().ptr(), error.ptr());
  }
}

}  // namespace

Call::Call()
    : outer_(current_call),
      depth_(outer_ != nullptr ? outer_->depth_ + 1 : 1),
      interrupt_([this] { return Poll(); }) {
  Check(CheckNotExiting());
  if (depth_ > kMostNestedCalls) {
    Check(Invalid("calls of onnxopt are nested more than ", kMostNestedCalls,
                  " deep; does an extension use itself?"));
  }
  current_call = this;
  ++calls_in_flight;
}

Call::~Call() {
  current_call = outer_;
  --calls_in_flight;
}

const Call* Call::current() { return current_call; }

absl::Status Call::Poll() {
  if (raised_) return absl::CancelledError("stopped by an exception");
  const int64_t now = CoarseMilliseconds();
  if (next_poll_ms_ == 0) next_poll_ms_ = now + kPollEveryMs;
  if (now < next_poll_ms_) return absl::OkStatus();
  RETURN_IF_ERROR(CheckNotExiting());
  next_poll_ms_ = now + kPollEveryMs;
  if (!IsMainThread()) return absl::OkStatus();  // No other runs a signal's handler.
  return WithGil([] {
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  });
}

void Call::Finish(const absl::Status& status) {
  if (!raised_) return Check(status);
  nb::python_error error = *std::move(raised_);
  raised_.reset();
  // It says at which pass, rule and node.
  if (!status.ok() && !absl::IsCancelled(status))
    error.value().attr("add_note")(std::string(status.message()));
  throw error;
}

void WithoutGil(absl::FunctionRef<absl::Status()> work) {
  Call call;
  absl::Status status;
  {
    const nb::gil_scoped_release unlocked;
    status = Guarded(work);
  }
  call.Finish(status);
}

void DestroyWithoutGil(absl::FunctionRef<void()> destroy) {
  if (exiting) return destroy();
  ++calls_in_flight;
  {
    const nb::gil_scoped_release unlocked;
    destroy();
  }
  --calls_in_flight;
}

absl::Status WithGil(absl::FunctionRef<void()> work) {
  RETURN_IF_ERROR(CheckNotExiting());
  const nb::gil_scoped_acquire locked;
  try {
    work();
    return absl::OkStatus();
  } catch (const Failure& failure) {
    return failure.status;
  } catch (nb::python_error& error) {
    const bool is_fault = error.matches(PyExc_Exception);
    const std::string message = Describe(error);
    if (current_call != nullptr && !current_call->raised_)
      current_call->raised_.emplace(std::move(error));
    return is_fault ? absl::UnknownError(message) : absl::CancelledError(message);
  } catch (const std::exception& error) {
    return Invalid(error.what());
  }
}

Held Hold(nb::object object) {
  return {new nb::object(std::move(object)), [](const nb::object* held) {
            const nb::gil_scoped_acquire locked;
            delete held;
          }};
}

nb::object Import(const char* module, const char* name) {
  return nb::module_::import_(absl::StrCat("onnxopt.", module).c_str()).attr(name);
}

void BindCalls(nb::module_& /*module*/) {
  nb::register_exception_translator(RaiseFailure);
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(StopOtherThreads));
}

}  // namespace onnxopt::python
