#include "tools/golden/script.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

bool IsComment(std::string_view line) { return line == "#" || line.starts_with("# "); }
bool IsCommand(std::string_view line) { return line.starts_with("$ "); }
bool IsFile(std::string_view line) {
  return line.size() > 6 && line.starts_with("-- ") && line.ends_with(" --");
}

std::vector<std::string_view> Lines(std::string_view text) {
  if (text.empty()) return {};
  std::vector<std::string_view> lines = absl::StrSplit(absl::StripSuffix(text, "\n"), '\n');
  for (std::string_view& line : lines) absl::ConsumeSuffix(&line, "\r");
  return lines;
}

}  // namespace

absl::StatusOr<std::vector<Section>> ParseScript(std::string_view text) {
  std::vector<Section> sections;
  bool has_command = false;
  int number = 0;
  for (const std::string_view line : Lines(absl::StripPrefix(text, "\xef\xbb\xbf"))) {
    ++number;
    if (IsCommand(line)) {
      sections.push_back({Section::Kind::kCommand, number, std::string(line.substr(2)), ""});
      has_command = true;
      continue;
    }
    if (IsFile(line)) {
      const std::string name(line.substr(3, line.size() - 6));
      if (name.starts_with('/') || absl::StrContains(name, "..")) {
        return Invalid("line ", number, ": a file must stay inside the test's folder");
      }
      sections.push_back({Section::Kind::kFile, number, name, ""});
      continue;
    }
    if (IsComment(line) || sections.empty()) {
      sections.push_back({Section::Kind::kComment, number, "", ""});
    }
    if (sections.back().kind == Section::Kind::kComment && !IsComment(line) &&
        !absl::StripAsciiWhitespace(line).empty()) {
      return Invalid("line ", number, " belongs to no file (-- NAME --) and no command ($ ...)");
    }
    absl::StrAppend(&sections.back().body, line, "\n");
  }
  if (!has_command) return Invalid("the test has no command; start one with '$ '");
  return sections;
}

std::string FormatScript(const std::vector<Section>& sections) {
  std::string text;
  for (const Section& section : sections) {
    if (section.kind == Section::Kind::kFile) absl::StrAppend(&text, "-- ", section.head, " --\n");
    if (section.kind == Section::Kind::kCommand) absl::StrAppend(&text, "$ ", section.head, "\n");
    text += section.body;
  }
  return text;
}

std::string Transcript(std::string_view output, int status) {
  std::string body;
  for (const std::string_view line : Lines(output)) {
    const bool special = IsComment(line) || IsCommand(line) || IsFile(line) ||
                         line.starts_with("[exit ") || line.starts_with('\\');
    absl::StrAppend(&body, special ? "\\" : "", line, "\n");
  }
  if (status != 0) absl::StrAppend(&body, "[exit ", status, "]\n");
  return body;
}

}  // namespace onnxopt
