#ifndef ONNXOPT_IR_UTF8_H_
#define ONNXOPT_IR_UTF8_H_

#include <cstdint>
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
inline Utf8Character DecodeUtf8(std::string_view text) {
  const auto byte = [&](size_t index) { return static_cast<uint8_t>(text[index]); };
  if (byte(0) < 0x80) return {byte(0), 1};
  if (byte(0) < 0xc2 || byte(0) > 0xf4) return {};
  const size_t length = byte(0) < 0xe0 ? 2 : byte(0) < 0xf0 ? 3 : 4;
  if (text.size() < length) return {};
  uint32_t code = byte(0) & (0x7f >> length);
  for (size_t index = 1; index < length; ++index) {
    if ((byte(index) & 0xc0) != 0x80) return {};
    code = code << 6 | (byte(index) & 0x3f);
  }
  constexpr uint32_t kSmallest[] = {0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  if (code < kSmallest[length] || code > 0x10ffff || surrogate) return {};
  return {code, length};
}

}  // namespace onnxopt

#endif  // ONNXOPT_IR_UTF8_H_
