// What one set of input shapes settles about a program, in the form that the executor reads.
#ifndef ONNXOPT_RUNTIME_EXECUTE_SCHEDULE_H_
#define ONNXOPT_RUNTIME_EXECUTE_SCHEDULE_H_

#include <optional>
#include <vector>

#include "ir/shapes/sizer.h"
#include "passes/planning/binding.h"
#include "runtime/execute/program.h"

namespace onnxopt {

struct Place {
  DType dtype;  // Undefined unless the value is a tensor of known shape.
  const Dims& dims;
  Space space = Space::kHost;
  std::optional<int64_t> offset = {};
  int gpu = 0;

  bool is_known() const { return dtype != DType::kUndefined; }
};

// Steps [begin, end) of the main graph, which have one GPU's work, none for the host and no memory
// that is allocated as they run, so that they can be captured and replayed.
struct Segment {
  int begin = 0;
  int end = 0;
  int gpu = 0;

  bool operator==(const Segment&) const = default;
};

struct Schedule {
  Place PlaceOf(const Value& value) const;

  std::shared_ptr<const Sizes> sizes;
  std::shared_ptr<const Binding> binding;  // Null for an unplanned program. Others may share it.
  uint64_t number = 0;                     // Unique in the process.
  // Equal for schedules whose products with weights are of much the same size. Those share kernels'
  // choices and captured graphs.
  uint64_t variant = 0;
  // By Step::index: inference has checked the step's operands, and they never change shape.
  std::vector<bool> settled;
  std::vector<Segment> segments;
  bool hoists = true;  // The steps of Lifetime::kBinding can run before all others.
};

Schedule MakeSchedule(const Program& program, std::shared_ptr<const Sizes> sizes,
                      std::shared_ptr<const Binding> binding);

// The least of 1 to 8, 16, 32, 64, 96, 128, 160, 192, 224, 256, 320... that is `size` or more.
int64_t BucketOf(int64_t size);

}  // namespace onnxopt

#endif  // ONNXOPT_RUNTIME_EXECUTE_SCHEDULE_H_
