// ONNX's text syntax and protobuf's text format, to and from an encoded ModelProto.
#ifndef ONNXOPT_IR_ONNX_TEXT_FORMATS_H_
#define ONNXOPT_IR_ONNX_TEXT_FORMATS_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace onnxopt {

enum class TextFormat : uint8_t { kOnnx, kProto };

absl::StatusOr<std::string> TextToBinary(std::string_view text, TextFormat format);
// Reads the text back, and fails with the name of what it would lose. A tensor keeps the bits of
// its elements, but not always the field that held them.
absl::StatusOr<std::string> BinaryToText(std::string_view binary, TextFormat format);

}  // namespace onnxopt

#endif  // ONNXOPT_IR_ONNX_TEXT_FORMATS_H_
