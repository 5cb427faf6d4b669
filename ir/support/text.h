// Small helpers for names and messages.
#ifndef ONNXOPT_IR_SUPPORT_TEXT_H_
#define ONNXOPT_IR_SUPPORT_TEXT_H_

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/types/span.h"

namespace onnxopt {

// `*` matches any run of characters and `?` any one. Nothing else is special.
bool GlobMatches(std::string_view pattern, std::string_view text);

// "; did you mean 'x'?" for the nearest of `known`, else "; known: a, b" when they are few.
std::string Suggest(std::string_view wrong, absl::Span<const std::string> known);

// Escapes control characters and invalid UTF-8, so that a model's names cannot drive a terminal.
std::string Printable(std::string_view text);

// "512 B", "1.5 MiB"
std::string FormatBytes(int64_t bytes);

}  // namespace onnxopt

#endif  // ONNXOPT_IR_SUPPORT_TEXT_H_
