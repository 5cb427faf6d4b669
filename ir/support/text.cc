#include "ir/support/text.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "ir/support/utf8.h"

namespace onnxopt {
namespace {

// Levenshtein's, ignoring case. A swap of two neighbours counts as one edit.
size_t EditDistance(std::string_view given, std::string_view known) {
  const std::string a = absl::AsciiStrToLower(given);
  const std::string b = absl::AsciiStrToLower(known);
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  std::vector<size_t> above = row;
  std::vector<size_t> two_above = row;
  for (size_t i = 1; i <= a.size(); ++i) {
    two_above.swap(above);
    above.swap(row);
    row[0] = i;
    for (size_t j = 1; j <= b.size(); ++j) {
      row[j] =
          std::min({above[j] + 1, row[j - 1] + 1, above[j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        row[j] = std::min(row[j], two_above[j - 2] + 1);
      }
    }
  }
  return row.back();
}

}  // namespace

bool GlobMatches(std::string_view pattern, std::string_view text) {
  size_t p = 0;
  size_t t = 0;
  size_t after_star = std::string_view::npos;
  size_t star_end = 0;
  while (t < text.size()) {
    if (p < pattern.size() && pattern[p] == '*') {
      after_star = ++p;
      star_end = t;
    } else if (p < pattern.size() && (pattern[p] == '?' || pattern[p] == text[t])) {
      ++p;
      ++t;
    } else if (after_star != std::string_view::npos) {
      p = after_star;
      t = ++star_end;
    } else {
      return false;
    }
  }
  return pattern.find_first_not_of('*', p) == std::string_view::npos;
}

std::string Suggest(std::string_view wrong, absl::Span<const std::string> known) {
  const std::string* nearest = nullptr;
  size_t least = std::max<size_t>(2, wrong.size() / 3) + 1;
  for (const std::string& candidate : known) {
    const bool is_prefix = wrong.size() >= 3 && candidate.starts_with(wrong);
    const size_t distance = std::min(EditDistance(wrong, candidate), is_prefix ? 2 : SIZE_MAX);
    if (distance < least) {
      least = distance;
      nearest = &candidate;
    }
  }
  if (nearest != nullptr) return absl::StrCat("; did you mean '", Printable(*nearest), "'?");
  if (known.empty() || known.size() > 12) return "";
  return absl::StrCat("; known: ", Printable(absl::StrJoin(known, ", ")));
}

std::string Printable(std::string_view text) {
  std::string out;
  out.reserve(text.size());
  while (!text.empty()) {
    const Utf8Character character = DecodeUtf8(text);
    const size_t length = character.is_printable() ? character.length : 0;
    if (length == 0) absl::StrAppendFormat(&out, "\\x%02x", static_cast<uint8_t>(text[0]));
    out.append(text.substr(0, length));
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return out;
}

std::string FormatBytes(int64_t bytes) {
  if (bytes < 1024) return absl::StrCat(bytes, " B");
  auto amount = static_cast<double>(bytes) / 1024;
  std::string_view prefixes = "KMGTPE";
  for (; amount >= 1024; amount /= 1024) prefixes.remove_prefix(1);
  return absl::StrFormat("%.1f %ciB", amount, prefixes[0]);
}

}  // namespace onnxopt
