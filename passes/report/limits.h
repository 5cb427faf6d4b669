// Limits on a plan that a CI job can enforce.
#ifndef ONNXOPT_PASSES_REPORT_LIMITS_H_
#define ONNXOPT_PASSES_REPORT_LIMITS_H_

#include <cstdint>
#include <optional>

#include "onnxopt/pass.h"

namespace onnxopt {

struct PlanLimits {
  std::optional<int64_t> max_inner_copies;
  bool no_cpu_fallback = false;  // Shape arithmetic, pins and min-cost's choices are no fallback.
};

// Names the costliest cause of a breach, and its remedy.
absl::Status CheckLimits(const Model& model, PassContext& context, const PlanLimits& limits);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_REPORT_LIMITS_H_
