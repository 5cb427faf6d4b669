#ifndef ONNXOPT_IR_ONNX_TEXT_PRINTER_H_
#define ONNXOPT_IR_ONNX_TEXT_PRINTER_H_

#include <string>

#include "onnx/onnx_pb.h"

namespace onnxopt {

// ONNX's text syntax, as ONNX's own parser reads it. ONNX's printer will not do: it rounds reals,
// and leaves out the elements of most types and parts of functions.
//
// Numbers must be in raw_data. What the syntax cannot hold is left out or replaced so that the text
// still parses, and comparing that with `model` then names it.
std::string PrintOnnxText(const onnx::ModelProto& model);

}  // namespace onnxopt

#endif  // ONNXOPT_IR_ONNX_TEXT_PRINTER_H_
