// Text files that cmake/embed.cmake builds into a library.
#ifndef ONNXOPT_IR_SUPPORT_EMBEDDED_H_
#define ONNXOPT_IR_SUPPORT_EMBEDDED_H_

#include <string_view>
#include <vector>

#include "absl/types/span.h"

namespace onnxopt {

struct EmbeddedFile {
  std::string_view name;
  std::string_view text;
};

}  // namespace onnxopt

#endif  // ONNXOPT_IR_SUPPORT_EMBEDDED_H_
