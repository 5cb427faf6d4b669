#include "tools/driver/flags.h"

#include <CLI/CLI.hpp>
#include <cmath>
#include <ostream>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "ir/support/text.h"
#include "onnxopt/status.h"

namespace onnxopt {

struct Flags::Parser {
  CLI::App app;
  std::vector<std::string> long_names;
};

std::string_view ProjectVersion() { return ONNXOPT_VERSION; }

Flags::Flags(const std::string& program, const std::string& description,
             const std::string& examples)
    : program_(program), parser_(std::make_unique<Parser>()) {
  CLI::App& app = parser_->app;
  app.name(program)->description(description)->footer(examples)->allow_extras();
  app.get_formatter()->enable_footer_formatting(false);
  app.set_help_flag("-h,--help", "Print this help")->group(heading_);
  app.set_version_flag("--version", program + " " ONNXOPT_VERSION, "Print the version")
      ->group(heading_);
}

Flags::~Flags() = default;

void Flags::Add(const std::string& names, const std::string& value_name, const std::string& help,
                Handler handle) {
  const auto handle_all = [names, handle = std::move(handle)](const CLI::results_t& values) {
    for (const std::string& value : values) {
      const absl::Status status = handle(value);
      if (!status.ok()) throw CLI::ValidationError(names, std::string(status.message()));
    }
    return true;
  };
  CLI::Option* option = parser_->app.add_option(names, handle_all, help);
  option->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)->option_text(value_name);
  if (!names.starts_with('-')) {
    option->expected(1, value_name.ends_with("...") ? -1 : 1);
    return;
  }
  option->group(heading_);
  for (const std::string& name : option->get_lnames()) parser_->long_names.push_back("--" + name);
}

void Flags::AddSwitch(const std::string& names, const std::string& help,
                      std::function<void()> handle) {
  const CLI::Option* option =
      parser_->app.add_flag_callback(names, std::move(handle), help)->group(heading_);
  for (const std::string& name : option->get_lnames()) parser_->long_names.push_back("--" + name);
}

absl::Status Flags::Parse(std::vector<std::string> arguments) {
  // CLI11 takes its arguments reversed, and would give "--flag=" the next argument as its value.
  std::vector<std::string> reversed;
  for (; !arguments.empty(); arguments.pop_back()) {
    std::string& argument = arguments.back();
    if (argument.starts_with("--") && argument.find('=') == argument.size() - 1) {
      reversed.emplace_back();
      argument.pop_back();
    }
    reversed.push_back(std::move(argument));
  }
  try {
    parser_->app.parse(reversed);
  } catch (const CLI::Success&) {
    throw;
  } catch (const CLI::ParseError& error) {
    return Invalid(error.what());
  }
  for (const std::string& extra : parser_->app.remaining()) {
    if (extra == "--") continue;
    if (!extra.starts_with('-')) return Invalid("unexpected argument '", extra, "'");
    const std::string name = extra.substr(0, extra.find('='));
    return Invalid("unknown flag ", name, Suggest(name, parser_->long_names));
  }
  return absl::OkStatus();
}

absl::Status Flags::Set(std::string_view name, std::string_view value) {
  std::string flag = absl::StrCat(name.size() == 1 ? "-" : "--", name);
  std::ranges::replace(flag, '_', '-');
  const std::string opposite = absl::StrCat("--no", flag.substr(1));
  const bool is_opposite = parser_->app.get_option_no_throw(opposite) != nullptr;
  if (is_opposite) flag = opposite;
  const CLI::Option* option = parser_->app.get_option_no_throw(flag);
  if (option == nullptr || option == parser_->app.get_help_ptr() ||
      option == parser_->app.get_version_ptr()) {
    std::vector<std::string> names;
    for (const std::string& known : parser_->long_names) names.push_back(known.substr(2));
    return Invalid("unknown option '", Printable(name), "'", Suggest(name, names));
  }
  if (option->get_expected_min() > 0) {
    return Parse({absl::StrCat(flag, name.size() == 1 && !value.empty() ? "" : "=", value)});
  }
  bool is_on = false;
  if (!absl::SimpleAtob(value, &is_on)) {
    return Invalid(name, ": '", Printable(value), "' is none of 1, 0, true and false");
  }
  return is_on != is_opposite ? Parse({flag}) : absl::OkStatus();
}

std::optional<int> Flags::Parse(int argc, const char* const* argv, std::ostream& out,
                                std::ostream& err) {
  try {
    const absl::Status status = Parse({argv + std::min(argc, 1), argv + argc});
    return status.ok() ? std::nullopt : std::optional(WrongUsage(err, status.message()));
  } catch (const CLI::Success& request) {
    return parser_->app.exit(request, out, err);
  }
}

void Flags::Tell(std::ostream& err, std::string_view kind, std::string_view message) const {
  err << program_ << ": " << kind << ": ";
  for (const std::string_view line : absl::StrSplit(message, '\n')) err << Printable(line) << '\n';
}

int Flags::Fail(std::ostream& err, const absl::Status& status) const {
  Tell(err, "error", status.message());
  return kExitFailed;
}

int Flags::WrongUsage(std::ostream& err, std::string_view message) const {
  Tell(err, "error", message);
  err << "Try '" << program_ << " --help'.\n";
  return kExitUsage;
}

absl::StatusOr<int64_t> ParseInteger(std::string_view text, int64_t least, int64_t most) {
  int64_t number = 0;
  if (absl::SimpleAtoi(text, &number) && number >= least && number <= most) return number;
  return Invalid("'", text, "' is not an integer ",
                 most == INT64_MAX ? absl::StrCat("of ", least, " or more")
                                   : absl::StrCat("from ", least, " to ", most));
}

absl::StatusOr<int64_t> ParseBytes(std::string_view text) {
  const size_t digits = std::min(text.find_first_not_of("0123456789."), text.size());
  const std::string unit = absl::AsciiStrToUpper(absl::StripAsciiWhitespace(text.substr(digits)));
  double scale = unit.empty() || unit == "B" ? 1 : 0;
  if (const size_t power = std::string_view("KMGT").find(unit[0]); power != std::string::npos) {
    const std::string_view rest = std::string_view(unit).substr(1);
    if (rest.empty() || rest == "IB") scale = std::pow(1024, power + 1);
    if (rest == "B") scale = std::pow(1000, power + 1);
  }
  double amount = 0;
  if (scale == 0 || !absl::SimpleAtod(text.substr(0, digits), &amount) || amount * scale > 9e18) {
    return Invalid("'", text, "' is not a size such as 1048576, 512M or 8GiB");
  }
  return static_cast<int64_t>(amount * scale);
}

Flags::Handler StoreNonNegative(double& field) {
  return [&field](const std::string& text) {
    if (absl::SimpleAtod(text, &field) && field >= 0) return absl::OkStatus();
    return Invalid("'", text, "' is not a number of 0 or more");
  };
}

}  // namespace onnxopt
