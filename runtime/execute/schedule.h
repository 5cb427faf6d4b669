// What one set of input shapes settles about a program, in the form that the executor reads.
#ifndef ONNXOPT_RUNTIME_EXECUTE_SCHEDULE_H_
#define ONNXOPT_RUNTIME_EXECUTE_SCHEDULE_H_

#include <array>
#include <optional>
#include <vector>

#include "passes/planning/binding.h"
#include "runtime/execute/program.h"

namespace onnxopt {

struct Place {
  DType dtype = DType::kUndefined;  // Undefined unless the value is a tensor of known shape.
  Dims dims;
  Space space = Space::kHost;
  std::optional<int64_t> offset;

  bool is_known() const { return dtype != DType::kUndefined; }
};

// Steps [begin, end) of the main graph, which have no work for the host and no changing address, so
// that they can be captured and replayed.
struct Segment {
  int begin = 0;
  int end = 0;
};

struct Schedule {
  std::shared_ptr<const Shapes> shapes;
  std::vector<Place> places;  // By Value::id().
  // By Step::index: inference has checked the step's operands, and they never change shape.
  std::vector<bool> settled;
  std::vector<Segment> segments;
  std::array<int64_t, 3> arena_bytes = {};  // By Space.
  std::vector<int64_t> workspace_offsets;
};

// An unplanned program's binding has shapes and no buffers.
Schedule MakeSchedule(const Program& program, const Binding& binding);

// Whether the step hands on its input's bytes instead of copying them.
bool SharesBytes(const Program& program, const Step& step);

}  // namespace onnxopt

#endif  // ONNXOPT_RUNTIME_EXECUTE_SCHEDULE_H_
