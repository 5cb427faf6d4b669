#ifndef ONNXOPT_IR_ONNX_TEXT_DIFFERENCE_H_
#define ONNXOPT_IR_ONNX_TEXT_DIFFERENCE_H_

#include <optional>
#include <string>

#include "google/protobuf/message.h"

namespace onnxopt {

// The path of the first field in which two messages of one type differ, as "graph.node[2].name".
// Reals are compared by their bits, which protobuf's MessageDifferencer cannot do. A number or a
// string that is absent equals its default, except as the choice of a oneof.
std::optional<std::string> FirstDifference(const google::protobuf::Message& original,
                                           const google::protobuf::Message& copy);

}  // namespace onnxopt

#endif  // ONNXOPT_IR_ONNX_TEXT_DIFFERENCE_H_
