#ifndef ONNXOPT_IR_SUPPORT_OP_LIST_H_
#define ONNXOPT_IR_SUPPORT_OP_LIST_H_

#include <algorithm>
#include <string_view>

#include "absl/strings/str_split.h"

namespace onnxopt {

// Whether `op` is one of `ops`, which are names with spaces between.
inline bool IsAmong(std::string_view op, std::string_view ops) {
  const auto names = absl::StrSplit(ops, ' ');
  return std::find(names.begin(), names.end(), op) != names.end();
}

}  // namespace onnxopt

#endif  // ONNXOPT_IR_SUPPORT_OP_LIST_H_
