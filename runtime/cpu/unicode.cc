#include "runtime/cpu/unicode.h"

#include <bit>
#include <clocale>
#include <cstdint>
#include <cwctype>

#include "absl/strings/ascii.h"

namespace onnxopt::cpu {
namespace {

constexpr uint32_t kStrayBytes = 0xdc00;

void AppendUtf8(uint32_t code, std::string& text) {
  if (code < 0x80 || (code & ~0xffU) == kStrayBytes) {
    text += static_cast<char>(code);
    return;
  }
  const int following = code < 0x800 ? 1 : (code < 0x10000 ? 2 : 3);
  text += static_cast<char>((0xff80U >> following) | (code >> (6 * following)));
  for (int i = following - 1; i >= 0; --i)
    text += static_cast<char>(0x80 | ((code >> (6 * i)) & 0x3f));
}

}  // namespace

std::wstring DecodeUtf8(std::string_view text) {
  std::wstring codes;
  while (!text.empty()) {
    const auto lead = static_cast<uint8_t>(text[0]);
    const size_t length = std::countl_one(lead);
    uint32_t code = lead & (0x7fU >> length);
    size_t used = 1;
    for (; used < length && used < text.size() && (text[used] & 0xc0) == 0x80; ++used) {
      code = code << 6 | (text[used] & 0x3f);
    }
    if (length == 1 || length > 4 || used < length) {
      code = kStrayBytes | lead;
      used = 1;
    }
    codes += static_cast<wchar_t>(code);
    text.remove_prefix(used);
  }
  return codes;
}

std::string ChangeCase(std::string_view text, bool upper) {
  static const locale_t kLocale = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  if (kLocale == nullptr) return upper ? absl::AsciiStrToUpper(text) : absl::AsciiStrToLower(text);
  std::string changed;
  for (const wchar_t code : DecodeUtf8(text)) {
    AppendUtf8(upper ? towupper_l(code, kLocale) : towlower_l(code, kLocale), changed);
  }
  return changed;
}

}  // namespace onnxopt::cpu
