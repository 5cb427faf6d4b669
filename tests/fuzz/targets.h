// One function for each parser that we wrote. It takes any bytes, and must not crash or hang.
#ifndef ONNXOPT_TESTS_FUZZ_TARGETS_H_
#define ONNXOPT_TESTS_FUZZ_TARGETS_H_

#include <string_view>

#include "absl/status/status.h"
#include "absl/types/span.h"

namespace onnxopt {

struct FuzzTarget {
  std::string_view name;  // And its folder in corpus/, which holds seeds and past findings.
  absl::Status (*run)(std::string_view bytes);
};

absl::Span<const FuzzTarget> FuzzTargets();

}  // namespace onnxopt

#endif  // ONNXOPT_TESTS_FUZZ_TARGETS_H_
