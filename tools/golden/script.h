// A golden test's file: see docs/golden-tests.md.
#ifndef ONNXOPT_TOOLS_GOLDEN_SCRIPT_H_
#define ONNXOPT_TOOLS_GOLDEN_SCRIPT_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace onnxopt {

struct Section {
  enum class Kind : uint8_t { kComment, kFile, kCommand };

  Kind kind;
  int line;
  std::string head;  // The file's name, or the command.
  std::string body;  // The lines that follow, or a comment's own.
};

absl::StatusOr<std::vector<Section>> ParseScript(std::string_view text);
std::string FormatScript(const std::vector<Section>& sections);

// The body of a command that printed `output` and ended with `status`.
std::string Transcript(std::string_view output, int status);

}  // namespace onnxopt

#endif  // ONNXOPT_TOOLS_GOLDEN_SCRIPT_H_
