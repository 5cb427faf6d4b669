// Looking into runs: their time, and where two devices part.
#ifndef ONNXOPT_TOOLS_ONNX_RUN_MEASURE_H_
#define ONNXOPT_TOOLS_ONNX_RUN_MEASURE_H_

#include <string>

#include "tools/onnx_run/request.h"

namespace onnxopt {

// A line with the latency of `repeats` runs.
absl::StatusOr<std::string> Benchmark(Session& session, const Inputs& inputs, int repeats);

// Of a run after the first, in Chrome's trace event format.
absl::Status WriteTrace(Session& session, const Inputs& inputs, const std::string& path);

// Runs the model's own nodes on request.compare too. Fails at the first value that differs, and
// otherwise returns a line that says how many agree.
absl::StatusOr<std::string> CompareDevices(Session& session, const Inputs& inputs,
                                           const Request& request);

}  // namespace onnxopt

#endif  // ONNXOPT_TOOLS_ONNX_RUN_MEASURE_H_
