// RegexFullMatch, for the syntax that RE2 and the standard library share. Anything else is refused.
#include <regex>
#include <string>

#include "runtime/cpu/registry.h"
#include "runtime/cpu/unicode.h"

namespace onnxopt::cpu {
namespace {

constexpr size_t kMaxPatternBytes = 4096;

struct Pattern final : KernelState {
  std::wregex expression;
};

Prepared PreparePattern(const Node& node, const Shapes& /*shapes*/) {
  const std::string_view given = node.GetString("pattern", "");
  const auto refuse = [&](std::string_view cause) {
    return Unsupported("the CPU kernel of RegexFullMatch cannot take its pattern: ", cause);
  };
  if (given.size() > kMaxPatternBytes) return refuse("it is over 4096 bytes long");
  std::string_view text = given;
  std::regex::flag_type flags = std::regex::ECMAScript | std::regex::nosubs;
#ifdef __GLIBCXX__
  flags |= std::regex_constants::__polynomial;  // Neither backtracks nor recurses over the text.
#endif
  if (text.starts_with("(?i)")) {
    text.remove_prefix(4);
    flags |= std::regex::icase;
  }
  // The standard library would read these as plain letters.
  for (size_t at = text.find('\\'); at < text.size() - 1 && at != text.npos;
       at = text.find('\\', at + 2)) {
    if (std::string_view("aACEpPQz").find(text[at + 1]) != text.npos) {
      return refuse(absl::StrCat("it uses ", text.substr(at, 2)));
    }
  }
  auto pattern = std::make_unique<Pattern>();
  try {
    pattern->expression.assign(DecodeUtf8(text), flags);
  } catch (const std::regex_error& error) {
    return refuse(error.what());
  }
  return pattern;
}

absl::Status RunFullMatch(Call& call) {
  const Tensor& texts = call.input(0);
  bool* y = call.Write<bool>();
  for (int64_t i = 0; i < texts.size(); ++i) {
    y[i] = std::regex_match(DecodeUtf8(texts.data<std::string>()[i]),
                            call.prepared<Pattern>()->expression);
  }
  return absl::OkStatus();
}

constexpr Operator kRegexOperators[] = {
    {"RegexFullMatch", RunFullMatch, kStrings, 1, PreparePattern}};

}  // namespace

Operators RegexOperators() { return kRegexOperators; }

}  // namespace onnxopt::cpu
