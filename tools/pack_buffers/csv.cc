#include "tools/pack_buffers/csv.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "ir/status.h"

namespace onnxopt {
namespace {

constexpr std::string_view kNoBreakSpace = "\u00a0";
constexpr std::string_view kNarrowSpace = "\u202f";

void AppendUtf8(uint32_t code, std::string& text) {
  constexpr uint32_t kLeads[] = {0, 0xc0, 0xe0, 0xf0};
  int trailing = 0;
  for (const uint32_t limit : {0x80, 0x800, 0x10000}) trailing += code >= limit ? 1 : 0;
  text += static_cast<char>(kLeads[trailing] | code >> (6 * trailing));
  while (trailing-- > 0) text += static_cast<char>(0x80 | ((code >> (6 * trailing)) & 0x3f));
}

absl::StatusOr<std::string> DecodeUtf16(std::string_view bytes, bool big_endian) {
  if (bytes.size() % 2 != 0) return Invalid("this UTF-16 text is cut short");
  const auto unit = [&](size_t at) -> uint32_t {
    return static_cast<uint8_t>(bytes[at + (big_endian ? 0 : 1)]) << 8 |
           static_cast<uint8_t>(bytes[at + (big_endian ? 1 : 0)]);
  };
  std::string text;
  for (size_t at = 0; at < bytes.size(); at += 2) {
    uint32_t code = unit(at);
    if ((code & 0xfc00) == 0xd800 && at + 2 < bytes.size()) {
      at += 2;
      code = 0x10000 + ((code & 0x3ff) << 10) + (unit(at) & 0x3ff);
    }
    AppendUtf8(code, text);
  }
  return text;
}

std::string_view Trim(std::string_view text) {
  do {
    text = absl::StripAsciiWhitespace(text);
  } while (absl::ConsumePrefix(&text, kNoBreakSpace) || absl::ConsumeSuffix(&text, kNoBreakSpace));
  return text;
}

bool AllDigits(std::string_view text) {
  return !text.empty() && std::ranges::all_of(text, absl::ascii_isdigit);
}

// Whether the groups are those of a number with thousands marks.
bool AreThousands(const std::vector<std::string_view>& groups) {
  return groups[0].size() <= 3 && groups[0][0] != '0' && groups.back().size() == 3 &&
         std::all_of(groups.begin() + 1, groups.end(),  // India groups by two.
                     [](std::string_view group) { return group.size() == 2 || group.size() == 3; });
}

absl::StatusOr<int64_t> ParseScientific(std::string_view cell) {
  const std::string text = absl::StrReplaceAll(cell, {{",", "."}, {"E", "e"}});
  const size_t exponent_at = text.find('e');
  double value = 0;
  int exponent = 0;
  if (exponent_at == std::string::npos || !absl::SimpleAtod(text, &value) ||
      !absl::SimpleAtoi(text.substr(exponent_at + 1), &exponent) || value != std::floor(value)) {
    return Invalid("'", cell, "' is not a whole number");
  }
  // Spreadsheets round to two decimals in their scientific format, and unasked from 1E+11 on.
  const bool two_decimals = text.find('.') + 3 == exponent_at;
  if (std::abs(value) >= 1e11 || (two_decimals && exponent > 2)) {
    return Invalid("'", cell, "' may have been rounded; format the column to show all digits");
  }
  return static_cast<int64_t>(value);
}

}  // namespace

absl::StatusOr<std::string> DecodeText(std::string bytes) {
  if (bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff")) {
    ASSIGN_OR_RETURN(bytes, DecodeUtf16(bytes, /*big_endian=*/bytes[0] == '\xfe'));
  } else if (bytes.size() >= 2 && (bytes[0] == 0) != (bytes[1] == 0)) {
    ASSIGN_OR_RETURN(bytes, DecodeUtf16(bytes, /*big_endian=*/bytes[0] == 0));
  }
  if (absl::StrContains(bytes, '\0')) {
    return Invalid("this is not a text file; if it is a workbook, save it as CSV");
  }
  while (bytes.starts_with("\ufeff")) bytes.erase(0, 3);
  if (bytes.ends_with('\x1a')) bytes.pop_back();  // DOS's end of file.
  return bytes;
}

absl::Status CsvReader::ReadRow(std::vector<std::string>& cells) {
  row_line_ = next_line_++;
  cells.clear();
  do {
    RETURN_IF_ERROR(ReadCell(cells.emplace_back()));
  } while (absl::ConsumePrefix(&rest_, std::string_view(&separator_, 1)));
  while (rest_.starts_with("\r\r\n")) rest_.remove_prefix(1);
  absl::ConsumePrefix(&rest_, "\r");
  absl::ConsumePrefix(&rest_, "\n");
  return absl::OkStatus();
}

absl::Status CsvReader::ReadCell(std::string& cell) {
  while (rest_.starts_with(' ')) rest_.remove_prefix(1);
  // A spreadsheet writes ="007" to keep text from becoming a number.
  if (absl::ConsumePrefix(&rest_, "\"") || absl::ConsumePrefix(&rest_, "=\"")) {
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
  if (const std::string_view trimmed = Trim(cell); trimmed.size() != cell.size()) {
    cell = std::string(trimmed);
  }
  return absl::OkStatus();
}

absl::StatusOr<int64_t> ParseWholeNumber(std::string_view cell, char separator) {
  int64_t number = 0;
  if (absl::SimpleAtoi(cell, &number)) return number;
  if (cell.empty()) return Invalid("the cell is empty");
  const std::string text = absl::StrReplaceAll(
      cell, {{kNoBreakSpace, " "}, {kNarrowSpace, " "}, {"\u2019", "'"}, {"\u2212", "-"}});
  std::string_view digits = text;
  const bool negative = absl::ConsumePrefix(&digits, "-");
  std::vector<std::string_view> groups = absl::StrSplit(digits, absl::ByAnyChar(".,' "));
  if (!std::ranges::all_of(groups, AllDigits)) return ParseScientific(cell);
  const auto mark_before = [&](size_t group) { return *(groups[group].data() - 1); };
  if (const size_t last = groups.size() - 1; last > 0) {
    const char mark = mark_before(last);
    // Where commas separate the cells, a comma is not the decimal mark.
    const bool may_be_decimal = mark == '.' || (mark == ',' && separator != ',');
    if (may_be_decimal && last == 1 && AreThousands(groups)) {
      return Invalid("'", cell, "' has two readings; write it with no '", std::string(1, mark),
                     "'");
    }
    const bool is_decimal = (mark == '.' || mark == ',') && (last == 1 || mark != mark_before(1)) &&
                            (may_be_decimal || !AreThousands(groups));
    if (is_decimal) {
      if (groups[last].find_first_not_of('0') != std::string_view::npos) {
        return Invalid("'", cell, "' is not a whole number");
      }
      groups.pop_back();
    }
  }
  if (groups.size() > 1 && !AreThousands(groups)) {
    return Invalid("'", cell, "' is not a whole number");
  }
  if (!absl::SimpleAtoi(absl::StrJoin(groups, ""), &number)) {
    return Invalid("'", cell, "' overflows 64 bits");
  }
  return negative ? -number : number;
}

std::string CsvCell(std::string_view text) {
  if (text.find_first_of(",\"\r\n") == std::string_view::npos) return std::string(text);
  return absl::StrCat("\"", absl::StrReplaceAll(text, {{"\"", "\"\""}}), "\"");
}

}  // namespace onnxopt
