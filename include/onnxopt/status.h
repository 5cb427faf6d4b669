// Shorthands for making and passing on errors.
#ifndef ONNXOPT_STATUS_H_
#define ONNXOPT_STATUS_H_

#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

#define RETURN_IF_ERROR(expression)                                            \
  do {                                                                         \
    if (absl::Status returned = (expression); !returned.ok()) return returned; \
  } while (false)

#define ONNXOPT_JOIN_INNER(a, b) a##b
#define ONNXOPT_JOIN(a, b) ONNXOPT_JOIN_INNER(a, b)
#define ONNXOPT_ASSIGN_OR_RETURN(result, target, expression) \
  auto result = (expression);                                \
  if (!result.ok()) return std::move(result).status();       \
  target = *std::move(result)
#define ASSIGN_OR_RETURN(target, expression) \
  ONNXOPT_ASSIGN_OR_RETURN(ONNXOPT_JOIN(result_, __LINE__), target, expression)

namespace onnxopt {

// The user's input is wrong.
template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// The input is right, but asks for something that is not built.
template <typename... Parts>
absl::Status Unsupported(const Parts&... parts) {
  return absl::UnimplementedError(absl::StrCat(parts...));
}

// The fault is this project's, or a library's.
template <typename... Parts>
absl::Status Internal(const Parts&... parts) {
  return absl::InternalError(absl::StrCat(parts...));
}

// Puts "`where`: " before an error's message, unless `where` is empty.
inline absl::Status Within(std::string_view where, const absl::Status& status) {
  return status.ok() || where.empty()
             ? status
             : absl::Status(status.code(), absl::StrCat(where, ": ", status.message()));
}

}  // namespace onnxopt

#endif  // ONNXOPT_STATUS_H_
