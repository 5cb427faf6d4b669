// The parts of TargetSet that only the built-in passes see.
#ifndef ONNXOPT_PASSES_TARGETS_TARGET_SET_H_
#define ONNXOPT_PASSES_TARGETS_TARGET_SET_H_

#include <string_view>

#include "absl/status/statusor.h"
#include "onnxopt/pass.h"
#include "onnxopt/target.h"
#include "passes/targets/kernel_match.h"

namespace onnxopt {

// An error that names both, unless the two vendors are one.
absl::Status MixedVendors(std::string_view first, std::string_view first_vendor,
                          std::string_view second, std::string_view second_vendor);

// K of "gpu:K". Empty for a device that does not start so.
absl::StatusOr<std::optional<int>> ParseGpuNumber(std::string_view device);

// The GPU target that would take a node.
struct Candidate {
  const Target* target = nullptr;  // Null when none has a kernel.
  KernelMatch match;               // Then its message holds each target's cause.
};

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_TARGETS_TARGET_SET_H_
