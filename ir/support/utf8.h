#ifndef ONNXOPT_IR_SUPPORT_UTF8_H_
#define ONNXOPT_IR_SUPPORT_UTF8_H_

#include <cstdint>
#include <string>
#include <string_view>

namespace onnxopt {

struct Utf8Character {
  uint32_t code = 0;
  size_t length = 0;  // Zero when the bytes are not valid UTF-8.

  // It is no control character, and does not reorder the text around it.
  bool is_printable() const {
    const bool control = code < 0x20 || (code >= 0x7f && code < 0xa0);
    const bool reorders = (code >= 0x202a && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
    return !control && !reorders;
  }
};

// The character that starts `text`, which must not be empty.
Utf8Character DecodeUtf8(std::string_view text);

// False when `code` is a surrogate or lies beyond Unicode.
bool AppendUtf8(uint32_t code, std::string& text);

}  // namespace onnxopt

#endif  // ONNXOPT_IR_SUPPORT_UTF8_H_
