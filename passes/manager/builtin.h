// The list of built-in passes.
#ifndef ONNXOPT_PASSES_MANAGER_BUILTIN_H_
#define ONNXOPT_PASSES_MANAGER_BUILTIN_H_

#include <memory>
#include <vector>

#include "onnxopt/pass.h"

namespace onnxopt {

// When the default pipeline runs a pass.
enum class InPipeline : uint8_t {
  kAlways,
  kOptimizing,
  kFreezing,
  kStandardizing,
  kStateful,
  kLimited,
  kNever
};

struct BuiltinPass {
  std::unique_ptr<Pass> (*make)();
  InPipeline when;
};

// In the default pipeline's order.
std::vector<BuiltinPass> BuiltinPasses();

// It is there only where extensions have rules.
inline constexpr char kApplyRules[] = "apply-rules";

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_MANAGER_BUILTIN_H_
