// Limits on a plan that a CI job can enforce.
#ifndef ONNXOPT_PASSES_REPORT_LIMITS_H_
#define ONNXOPT_PASSES_REPORT_LIMITS_H_

#include <cstdint>
#include <optional>

#include "onnxopt/pass.h"

namespace onnxopt {

struct PlanLimits {
  std::optional<int64_t> max_inner_copies;
  // A move to fit a memory limit is a fallback. Shape arithmetic, pins and min-cost's choices are
  // not.
  bool no_cpu_fallback = false;
};

// Names the costliest cause of a breach, and its remedy.
absl::Status CheckLimits(const Model& model, PassContext& context, const PlanLimits& limits);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_REPORT_LIMITS_H_
