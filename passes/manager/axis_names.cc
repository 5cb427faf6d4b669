#include "passes/manager/axis_names.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"

namespace onnxopt {
namespace {

constexpr double kNoValue = std::numeric_limits<double>::quiet_NaN();

// Recursive descent over the Python that SymPy prints. Values are real, since "/" does not round.
class Formula {
 public:
  using Lookup = absl::FunctionRef<double(std::string_view)>;

  // Empty when `text` is no formula.
  static std::optional<double> Evaluate(std::string_view text, Lookup lookup) {
    constexpr size_t kLongest = 1024;  // Bounds the recursion.
    if (text.size() > kLongest) return std::nullopt;
    Formula formula(text, lookup);
    const double value = formula.Sum();
    const bool whole = formula.valid_ && absl::StripAsciiWhitespace(formula.rest_).empty();
    return whole ? std::optional(value) : std::nullopt;
  }

 private:
  Formula(std::string_view text, Lookup lookup) : rest_(text), lookup_(lookup) {}

  static double Modulo(double a, double b) { return a - std::floor(a / b) * b; }

  bool Take(std::string_view token) {
    rest_ = absl::StripLeadingAsciiWhitespace(rest_);
    return absl::ConsumePrefix(&rest_, token);
  }

  double Sum() {
    for (double value = Term();;) {
      if (Take("+")) {
        value += Term();
      } else if (Take("-")) {
        value -= Term();
      } else {
        return value;
      }
    }
  }

  double Term() {
    for (double value = Factor();;) {
      if (Take("*")) {
        value *= Factor();
      } else if (Take("//")) {
        value = std::floor(value / Factor());
      } else if (Take("/")) {
        value /= Factor();
      } else if (Take("%")) {
        value = Modulo(value, Factor());
      } else {
        return value;
      }
    }
  }

  double Factor() {
    if (Take("-")) return -Factor();
    const double base = Operand();
    return Take("**") ? std::pow(base, Factor()) : base;
  }

  double Operand() {
    if (Take("(")) {
      const double value = Sum();
      valid_ = Take(")") && valid_;
      return value;
    }
    const auto ends_word = [](unsigned char c) {
      return c < 0x80 && !absl::ascii_isalnum(c) && c != '_' && c != '.';
    };
    const std::string_view word(rest_.begin(), std::ranges::find_if(rest_, ends_word));
    rest_.remove_prefix(word.size());
    if (word.empty()) return Fail();
    if (absl::ascii_isdigit(word.front())) {
      double number = 0;
      return absl::SimpleAtod(word, &number) ? number : Fail();
    }
    return Take("(") ? Call(absl::AsciiStrToLower(word)) : lookup_(word);
  }

  double Call(std::string_view function) {
    std::vector<double> values = {Sum()};
    while (Take(",")) values.push_back(Sum());
    if (!Take(")")) return Fail();
    if (std::ranges::any_of(values, [](double value) { return std::isnan(value); }))
      return kNoValue;
    if (function == "min") return std::ranges::min(values);
    if (function == "max") return std::ranges::max(values);
    if (values.size() == 1 && function == "floor") return std::floor(values[0]);
    if (values.size() == 1 && function.starts_with("ceil")) return std::ceil(values[0]);
    return values.size() == 2 && function == "mod" ? Modulo(values[0], values[1]) : Fail();
  }

  double Fail() {
    valid_ = false;
    return kNoValue;
  }

  std::string_view rest_;
  Lookup lookup_;
  bool valid_ = true;
};

}  // namespace

std::vector<std::string> AxisParts(const std::string& name) {
  std::vector<std::string> parts;
  const auto note = [&](std::string_view part) {
    parts.emplace_back(part);
    return 1.0;
  };
  if (!Formula::Evaluate(name, note) || parts.empty()) return {name};
  return parts;
}

std::optional<int64_t> SizeOfAxis(const std::string& name,
                                  const std::map<std::string, int64_t>& sizes) {
  if (const auto given = sizes.find(name); given != sizes.end()) return given->second;
  int parts = 0;
  bool complete = true;
  const auto size_of = [&](std::string_view part) {
    const auto given = sizes.find(std::string(part));
    ++parts;
    complete = complete && given != sizes.end();
    return complete ? static_cast<double>(given->second) : kNoValue;
  };
  const double value = Formula::Evaluate(name, size_of).value_or(kNoValue);
  // A bare number such as "-1" is an exporter's name for a dynamic axis.
  const bool exact =
      complete && parts > 0 && std::abs(value) <= 0x1p53 && value == std::floor(value);
  return exact ? std::optional(static_cast<int64_t>(value)) : std::nullopt;
}

}  // namespace onnxopt
