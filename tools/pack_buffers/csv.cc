#include "tools/pack_buffers/csv.h"

#include <iconv.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

absl::StatusOr<std::string> DecodeUtf16(std::string bytes) {
  const iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<intptr_t>(converter) == -1) {
    return absl::ErrnoToStatus(errno, "this machine cannot read UTF-16; save the file as UTF-8");
  }
  std::string text(bytes.size() * 2, '\0');
  char* in = bytes.data();
  char* out = text.data();
  size_t in_left = bytes.size();
  size_t out_left = text.size();
  iconv(converter, &in, &in_left, &out, &out_left);
  iconv_close(converter);
  if (in_left > 0) return Invalid("this UTF-16 text is damaged at byte ", bytes.size() - in_left);
  text.resize(text.size() - out_left);
  return text;
}

bool AllDigits(std::string_view text) {
  return !text.empty() && std::ranges::all_of(text, absl::ascii_isdigit);
}

// The digits of a whole number that is written with these marks; nothing if it is not one.
std::optional<std::string> WholeDigits(std::string_view text, char thousands, char decimal) {
  const std::pair<std::string_view, std::string_view> parts =
      absl::StrSplit(text, absl::MaxSplits(decimal, 1));
  if (parts.second.find_first_not_of('0') != std::string_view::npos) return std::nullopt;
  const std::vector<std::string_view> groups = absl::StrSplit(parts.first, thousands);
  if (!std::ranges::all_of(groups, AllDigits)) return std::nullopt;
  const auto has_three = [](std::string_view group) { return group.size() == 3; };
  if (groups.size() > 1 && (groups[0].size() > 3 || groups[0][0] == '0' ||
                            !std::all_of(groups.begin() + 1, groups.end(), has_three))) {
    return std::nullopt;
  }
  return absl::StrJoin(groups, "");
}

// A number with an exponent is exact only if it shows its digits down to the units.
absl::StatusOr<int64_t> ParseWithExponent(std::string_view cell) {
  const std::string text = absl::StrReplaceAll(cell, {{",", "."}, {"E", "e"}});
  const size_t mark = text.find('e');
  double value = 0;
  int exponent = 0;
  if (mark == std::string::npos || !absl::SimpleAtod(text, &value) ||
      !absl::SimpleAtoi(text.substr(mark + 1), &exponent) || value != std::floor(value)) {
    return Invalid("'", cell, "' is not a whole number such as 1048576 or 1,048,576");
  }
  const size_t decimals = mark - std::min(text.find('.'), mark - 1) - 1;
  if (std::cmp_less(decimals, exponent) || std::abs(value) >= 0x1p53) {
    return Invalid("'", cell, "' may have been rounded; format the column to show all digits");
  }
  return static_cast<int64_t>(value);
}

}  // namespace

absl::StatusOr<std::string> DecodeText(std::string bytes) {
  if (bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff")) {
    ASSIGN_OR_RETURN(bytes, DecodeUtf16(std::move(bytes)));
  }
  if (absl::StrContains(bytes, '\0')) {
    return Invalid("this is neither UTF-8 nor UTF-16 with a byte order mark; save it as UTF-8 CSV");
  }
  return std::string(absl::StripPrefix(bytes, "\ufeff"));
}

absl::Status CsvReader::ReadRow(std::vector<std::string>& cells) {
  row_line_ = next_line_++;
  cells.clear();
  do {
    RETURN_IF_ERROR(ReadCell(cells.emplace_back()));
  } while (absl::ConsumePrefix(&rest_, std::string_view(&separator_, 1)));
  absl::ConsumePrefix(&rest_, "\r");
  absl::ConsumePrefix(&rest_, "\n");
  return absl::OkStatus();
}

absl::Status CsvReader::ReadCell(std::string& cell) {
  while (rest_.starts_with(' ')) rest_.remove_prefix(1);
  if (absl::ConsumePrefix(&rest_, "\"")) {
    while (true) {
      const size_t quote = rest_.find('"');
      if (quote == std::string_view::npos) return Invalid("a quotation mark is never closed");
      cell += rest_.substr(0, quote);
      rest_.remove_prefix(quote + 1);
      if (!absl::ConsumePrefix(&rest_, "\"")) break;
      cell += '"';
    }
    next_line_ += std::ranges::count(cell, '\n');
  }
  const auto* end = std::ranges::find_if(
      rest_, [&](char c) { return c == separator_ || c == '\r' || c == '\n'; });
  cell.append(rest_.begin(), end);
  rest_ = {end, rest_.end()};
  absl::StripAsciiWhitespace(&cell);
  return absl::OkStatus();
}

absl::StatusOr<int64_t> ParseWholeNumber(std::string_view cell, char separator) {
  int64_t number = 0;
  if (absl::SimpleAtoi(cell, &number)) return number;
  if (cell.empty()) return Invalid("the cell is empty");
  const std::string_view text = absl::StripPrefix(cell, "-");
  // "1.024" is a fraction or has a thousands mark. So is "1,024", unless commas separate the cells.
  const size_t mark = text.find_first_of(separator == ',' ? "." : ".,");
  if (mark <= 3 && text.size() == mark + 4 && text[0] != '0' && AllDigits(text.substr(0, mark)) &&
      AllDigits(text.substr(mark + 1))) {
    return Invalid("'", cell, "' has two readings; write it with no '", text.substr(mark, 1), "'");
  }
  std::optional<std::string> digits = WholeDigits(text, ',', '.');
  if (!digits) digits = WholeDigits(text, '.', ',');
  if (!digits) return ParseWithExponent(cell);
  if (!absl::SimpleAtoi(*digits, &number)) return Invalid("'", cell, "' overflows 64 bits");
  return text.size() < cell.size() ? -number : number;
}

std::string CsvCell(std::string_view text) {
  if (text.find_first_of(",\"\r\n") == std::string_view::npos) return std::string(text);
  return absl::StrCat("\"", absl::StrReplaceAll(text, {{"\"", "\"\""}}), "\"");
}

}  // namespace onnxopt
