#ifndef ONNXOPT_PASSES_REPORT_JSON_WRITER_H_
#define ONNXOPT_PASSES_REPORT_JSON_WRITER_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace onnxopt {

// Writes JSON as it goes, with a line for each entry of the outer two levels. Its text holds no
// control character and no '<', so it is as safe inside a <script> element as on a terminal.
class JsonWriter {
 public:
  JsonWriter& Key(std::string_view key);

  void Open(char bracket);   // '{' or '['.
  void Close(char bracket);  // '}' or ']'.
  // A byte that is no part of valid UTF-8 becomes the four characters \xNN.
  void String(std::string_view text);
  void StringOrNull(std::string_view text) { text.empty() ? Null() : String(text); }
  void Integer(std::optional<int64_t> number);
  void Number(std::optional<double> number);
  void Null() { Word("null"); }

  template <typename Items, typename Write>
  void List(const Items& items, const Write& write) {
    Open('[');
    for (const auto& item : items) write(item);
    Close(']');
  }

  std::string Finish() && { return std::move(text_) + "\n"; }

 private:
  static constexpr int kLevelsWithLines = 2;

  void Word(std::string_view word);
  void NewLine();

  std::string text_;
  int depth_ = 0;
  bool first_ = true;
  bool after_key_ = true;
};

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_REPORT_JSON_WRITER_H_
