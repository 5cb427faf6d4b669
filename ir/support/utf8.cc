#include "ir/support/utf8.h"

#include <utf8proc.h>

namespace onnxopt {

Utf8Character DecodeUtf8(std::string_view text) {
  utf8proc_int32_t code = 0;
  const utf8proc_ssize_t length = utf8proc_iterate(
      reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text), &code);
  if (length <= 0) return {};
  return {static_cast<uint32_t>(code), static_cast<size_t>(length)};
}

bool AppendUtf8(uint32_t code, std::string& text) {
  const auto character = static_cast<utf8proc_int32_t>(code);
  if (!utf8proc_codepoint_valid(character)) return false;
  utf8proc_uint8_t bytes[4];
  text.append(bytes, bytes + utf8proc_encode_char(character, bytes));
  return true;
}

}  // namespace onnxopt
