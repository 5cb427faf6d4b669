#ifndef ONNXOPT_RUNTIME_EXECUTE_OBSERVER_H_
#define ONNXOPT_RUNTIME_EXECUTE_OBSERVER_H_

#include <chrono>
#include <map>
#include <vector>

#include "runtime/execute/lane.h"

namespace onnxopt {

// Serves RunOptions: times each step, and shows what it wrote.
class Observer {
 public:
  Observer(RunOptions options, Lane& lane) : options_(std::move(options)), lane_(lane) {}
  Observer(const Observer&) = delete;
  Observer& operator=(const Observer&) = delete;
  ~Observer();

  absl::Status Before(const Step& step);
  absl::Status After(const Step& step);
  // Fills in the trace, once the run has finished.
  absl::Status Finish();

 private:
  // A moment on the host's clock, or on a stream.
  struct Mark {
    double host_us = 0;
    EventHandle event = nullptr;
    int gpu = 0;
  };
  struct Span {
    const Step* step;
    Mark start;
    Mark end;
    std::string kernel = {};
  };

  absl::StatusOr<Mark> MarkOn(const Step& step);
  absl::StatusOr<double> Microseconds(const Mark& mark) const;
  absl::Status Show(const Step& step, const Value& value);

  RunOptions options_;
  Lane& lane_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  // The first mark on each GPU, which relates its clock to the host's.
  std::map<int, Mark> origins_;
  std::vector<EventHandle> events_;
  std::vector<Span> spans_;
  std::vector<size_t> open_;  // Control flow nests.
  bool explaining_ = false;
};

}  // namespace onnxopt

#endif  // ONNXOPT_RUNTIME_EXECUTE_OBSERVER_H_
