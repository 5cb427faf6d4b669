// Pipelines as text: "a,b{key=value other=value}".
#include "passes/manager/pipeline_text.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "ir/support/text.h"
#include "onnxopt/pass.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

// Null when `text` fits the field, else what it should have been.
const char* Assign(const PassOption& option, std::string_view text) {
  if (bool* const* field = std::get_if<bool*>(&option.field)) {
    return absl::SimpleAtob(text, *field) ? nullptr : "true or false";
  }
  if (int64_t* const* field = std::get_if<int64_t*>(&option.field)) {
    return absl::SimpleAtoi(text, *field) ? nullptr : "an integer";
  }
  if (double* const* field = std::get_if<double*>(&option.field)) {
    return absl::SimpleAtod(text, *field) ? nullptr : "a number";
  }
  *std::get<std::string*>(option.field) = text;
  return nullptr;
}

absl::Status SetOptions(Pass& pass, std::string_view text) {
  const std::vector<PassOption> options = pass.options();
  for (const std::string_view setting :
       absl::StrSplit(text, absl::ByAnyChar(", \t\n"), absl::SkipEmpty())) {
    const size_t equals = setting.find('=');
    const std::string_view key = setting.substr(0, equals);
    const auto option = std::ranges::find(options, key, &PassOption::name);
    if (option == options.end()) {
      std::vector<std::string> known;
      known.reserve(options.size());
      for (const PassOption& other : options) known.emplace_back(other.name);
      return Invalid(pass.info().name, " has no option '", Printable(key), "'",
                     Suggest(key, known));
    }
    const std::string_view value =
        equals == std::string_view::npos ? "true" : setting.substr(equals + 1);
    if (const char* expected = Assign(*option, value)) {
      return Invalid("option ", key, " of ", pass.info().name, " must be ", expected, ", not '",
                     Printable(value), "'");
    }
  }
  return absl::OkStatus();
}

}  // namespace

std::string FormatOption(const PassOption& option) {
  if (bool* const* field = std::get_if<bool*>(&option.field)) {
    return absl::StrCat(option.name, "=", **field ? "true" : "false");
  }
  return std::visit([&](const auto* field) { return absl::StrCat(option.name, "=", *field); },
                    option.field);
}

absl::StatusOr<Pipeline> Pipeline::Parse(std::string_view text, const PassRegistry& registry) {
  Pipeline pipeline;
  std::string_view rest = absl::StripAsciiWhitespace(text);
  while (!rest.empty()) {
    const std::string_view name = rest.substr(0, rest.find_first_of(",{"));
    rest.remove_prefix(name.size());
    ASSIGN_OR_RETURN(std::unique_ptr<Pass> pass, registry.Create(absl::StripAsciiWhitespace(name)));
    if (rest.starts_with('{')) {
      const size_t close = rest.find('}');
      if (close == std::string_view::npos) {
        return Invalid("the options of ", pass->info().name, " have no closing '}'");
      }
      RETURN_IF_ERROR(SetOptions(*pass, rest.substr(1, close - 1)));
      rest = absl::StripLeadingAsciiWhitespace(rest.substr(close + 1));
    }
    if (!rest.empty() && !absl::ConsumePrefix(&rest, ",")) {
      return Invalid("expected ',' before '", Printable(rest), "' in the pipeline");
    }
    pipeline.Add(std::move(pass));
  }
  return pipeline;
}

std::string FormatPass(Pass& pass) {
  const std::vector<PassOption> options = pass.options();
  if (options.empty()) return std::string(pass.info().name);
  const auto format = [](std::string* out, const PassOption& option) {
    *out += FormatOption(option);
  };
  return absl::StrCat(pass.info().name, "{", absl::StrJoin(options, " ", format), "}");
}

std::string Pipeline::ToString() const {
  return absl::StrJoin(passes_, ",",
                       [](std::string* out, const auto& pass) { *out += FormatPass(*pass); });
}

}  // namespace onnxopt
