// verify-plan: proves that a plan has no race, whoever made it.
#include <memory>

#include "onnxopt/pass.h"
#include "onnxopt/status.h"
#include "passes/verify/plan_verifier.h"

namespace onnxopt {
namespace {

struct VerifyPlan : Pass {
  Info info() const override {
    return {"verify-plan", "Prove that the plan has no race", Stage::kScheduled};
  }

  absl::Status Run(Model& model, PassContext& context) const override {
    ASSIGN_OR_RETURN(const auto symbolic, context.analyses().Symbolic(model));
    ASSIGN_OR_RETURN(const auto verifier, PlanVerifier::Create(model, *symbolic));
    ASSIGN_OR_RETURN(auto recorded, context.analyses().At(model, model.plan.input_shapes));
    return verifier->CheckRecorded(std::move(recorded));
  }
};

}  // namespace

std::unique_ptr<Pass> MakeVerifyPlan() { return std::make_unique<VerifyPlan>(); }

}  // namespace onnxopt
