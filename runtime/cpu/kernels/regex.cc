// RegexFullMatch. ONNX defines its syntax as RE2's.
#include <re2/re2.h>

#include <string>

#include "ir/support/text.h"
#include "runtime/cpu/registry.h"

namespace onnxopt::cpu {
namespace {

struct Pattern final : KernelState {
  explicit Pattern(std::string_view text) : expression(text, RE2::Quiet) {}
  RE2 expression;
};

Prepared PreparePattern(const Node& node, const Shapes& /*shapes*/) {
  auto pattern = std::make_unique<Pattern>(node.GetString("pattern", ""));
  if (pattern->expression.ok()) return pattern;
  return Invalid("its pattern is not in RE2's syntax: ", Printable(pattern->expression.error()));
}

absl::Status RunFullMatch(Call& call) {
  const Tensor& texts = call.input(0);
  bool* y = call.Write<bool>();
  for (int64_t i = 0; i < texts.size(); ++i) {
    y[i] = RE2::FullMatch(texts.data<std::string>()[i], call.prepared<Pattern>()->expression);
  }
  return absl::OkStatus();
}

constexpr Operator kRegexOperators[] = {
    {"RegexFullMatch", RunFullMatch, kStrings, 1, PreparePattern}};

}  // namespace

Operators RegexOperators() { return kRegexOperators; }

}  // namespace onnxopt::cpu
