// Command-line flags. This keeps CLI11, which is slow to compile, in one file.
#ifndef ONNXOPT_TOOLS_DRIVER_FLAGS_H_
#define ONNXOPT_TOOLS_DRIVER_FLAGS_H_

#include <cstdint>
#include <functional>
#include <iosfwd>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace onnxopt {

inline constexpr int kExitFailed = 1;
inline constexpr int kExitUsage = 2;

class Flags {
 public:
  using Handler = std::function<absl::Status(const std::string&)>;

  Flags(const std::string& program, const std::string& description, const std::string& examples);
  ~Flags();

  // The heading in the help of the flags that are added from now on.
  void Group(std::string heading) { heading_ = std::move(heading); }

  // `names` is like "-o,--output", or a bare word for an argument that has no flag. A flag may be
  // repeated, and `handle` sees each value in order. Its error is wrong usage.
  void Add(const std::string& names, const std::string& value_name, const std::string& help,
           Handler handle);
  void AddSwitch(const std::string& names, const std::string& help, std::function<void()> handle);

  // Returns the exit status when the program should stop: after wrong usage, --help or --version.
  std::optional<int> Parse(int argc, const char* const* argv, std::ostream& out, std::ostream& err);

  // The same for arguments that a program made, which leaves the reporting to it.
  absl::Status Parse(std::vector<std::string> arguments);

  // One flag, by its name without dashes: see SetOption.
  absl::Status Set(std::string_view name, std::string_view value);

  // These print a message in the program's name. The last two return the exit status.
  void Tell(std::ostream& err, std::string_view kind, std::string_view message) const;
  int Fail(std::ostream& err, const absl::Status& status) const;
  int WrongUsage(std::ostream& err, std::string_view message) const;

 private:
  struct Parser;

  std::string program_;
  std::string heading_ = "Options";
  std::unique_ptr<Parser> parser_;
};

absl::StatusOr<int64_t> ParseInteger(std::string_view text, int64_t least, int64_t most);
// "4096", "512M", "1.5GiB" or "2GB". Only KB, MB, GB and TB are powers of ten.
absl::StatusOr<int64_t> ParseBytes(std::string_view text);

// Handlers that keep the last value, but for AppendText.
template <typename Text>
Flags::Handler StoreText(Text& field) {
  return [&field](const std::string& text) {
    field = text;
    return absl::OkStatus();
  };
}

inline Flags::Handler AppendText(std::vector<std::string>& list) {
  return [&list](const std::string& text) {
    list.push_back(text);
    return absl::OkStatus();
  };
}

template <typename Number>
Flags::Handler StoreInteger(Number& field, int64_t least, int64_t most = INT64_MAX) {
  return [&field, least, most](const std::string& text) {
    const absl::StatusOr<int64_t> number = ParseInteger(text, least, most);
    if (number.ok()) field = *number;
    return number.status();
  };
}

Flags::Handler StoreNonNegative(double& field);

// As --version prints it.
std::string_view ProjectVersion();

}  // namespace onnxopt

#endif  // ONNXOPT_TOOLS_DRIVER_FLAGS_H_
