#include "passes/report/json_writer.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "ir/utf8.h"

namespace onnxopt {

void JsonWriter::NewLine() {
  text_ += '\n';
  text_.append(static_cast<size_t>(depth_) * 2, ' ');
}

void JsonWriter::Word(std::string_view word) {
  if (!after_key_) {
    if (!first_) text_ += ',';
    if (depth_ <= kLevelsWithLines) {
      NewLine();
    } else if (!first_) {
      text_ += ' ';
    }
  }
  first_ = after_key_ = false;
  text_ += word;
}

JsonWriter& JsonWriter::Key(std::string_view key) {
  String(key);
  text_ += ": ";
  after_key_ = true;
  return *this;
}

void JsonWriter::Open(char bracket) {
  Word({&bracket, 1});
  ++depth_;
  first_ = true;
}

void JsonWriter::Close(char bracket) {
  if (--depth_ < kLevelsWithLines && !first_) NewLine();
  text_ += bracket;
  first_ = false;
}

void JsonWriter::String(std::string_view text) {
  Word("\"");
  while (!text.empty()) {
    const Utf8Character character = DecodeUtf8(text);
    const auto [point, length] = character;
    if (length == 0) {
      absl::StrAppendFormat(&text_, "\\\\x%02x", static_cast<uint8_t>(text.front()));
    } else if (point == '"' || point == '\\') {
      absl::StrAppend(&text_, "\\", text.substr(0, 1));
    } else if (!character.is_printable() || point == '<') {
      absl::StrAppendFormat(&text_, "\\u%04x", point);
    } else {
      text_ += text.substr(0, length);
    }
    text.remove_prefix(length == 0 ? 1 : length);
  }
  text_ += '"';
}

void JsonWriter::Integer(std::optional<int64_t> number) {
  number ? Word(absl::StrCat(*number)) : Null();
}

void JsonWriter::Number(std::optional<double> number) {
  if (!number || !std::isfinite(*number)) return Null();
  std::string digits = absl::StrFormat("%.6f", *number);
  while (digits.ends_with('0') && !digits.ends_with(".0")) digits.pop_back();
  Word(digits);
}

}  // namespace onnxopt
