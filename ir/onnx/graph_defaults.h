// A function's attribute may have a graph as its default. In the IR only a node can own a graph.
#ifndef ONNXOPT_IR_ONNX_GRAPH_DEFAULTS_H_
#define ONNXOPT_IR_ONNX_GRAPH_DEFAULTS_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace onnxopt {

// Both take an encoded ModelProto.
bool HasGraphDefaults(std::string_view model);

// The same model with each such default written into the function's body. Where some calls give
// the attribute and others do not, the others get a copy of the function.
absl::StatusOr<std::string> SubstituteGraphDefaults(std::string_view model);

}  // namespace onnxopt

#endif  // ONNXOPT_IR_ONNX_GRAPH_DEFAULTS_H_
