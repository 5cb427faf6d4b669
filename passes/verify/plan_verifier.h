// Proves a plan free of races. Shares no logic with the passes that make plans.
#ifndef ONNXOPT_PASSES_VERIFY_PLAN_VERIFIER_H_
#define ONNXOPT_PASSES_VERIFY_PLAN_VERIFIER_H_

#include <memory>

#include "absl/status/statusor.h"
#include "onnxopt/graph.h"
#include "passes/planning/binding.h"

namespace onnxopt {

class PlanVerifier {
 public:
  // Checks what must hold at all sizes: residency, streams, waits and aliases. `model` must outlive
  // the verifier unchanged.
  static absl::StatusOr<std::unique_ptr<PlanVerifier>> Create(const Model& model);
  // The same for a caller who has the facts that hold for every input.
  static absl::StatusOr<std::unique_ptr<PlanVerifier>> Create(const Model& model,
                                                              const Shapes& symbolic);
  virtual ~PlanVerifier() = default;

  // Checks that no two values share bytes while both are needed. May be called from many threads.
  virtual absl::Status Check(const Binding& binding) const = 0;
  // The same for the offsets that stand in the model. `shapes` is from ShapesOfPlan.
  virtual absl::Status CheckRecorded(std::shared_ptr<const Shapes> shapes) const = 0;
};

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_VERIFY_PLAN_VERIFIER_H_
