// verify-plan: proves that a plan has no race, whoever made it.
#include <memory>

#include "ir/support/text.h"
#include "onnxopt/op.h"
#include "onnxopt/pass.h"
#include "onnxopt/status.h"
#include "passes/manager/given_sizes.h"
#include "passes/verify/plan_verifier.h"

namespace onnxopt {
namespace {

struct VerifyPlan : Pass {
  Info info() const override {
    return {"verify-plan", "Prove that the plan has no race", Stage::kScheduled};
  }

  absl::Status Run(Model& model, PassContext& context) const override {
    const absl::Status status = Verify(model, context);
    if (status.ok()) return status;
    const Node* unknown = nullptr;
    const auto look = [&](const Node& node) {
      if (unknown == nullptr && !IsKnownOp(node)) unknown = &node;
    };
    ForEachNode(model.graph(), look);
    for (const auto& function : model.functions()) ForEachNode(function->body, look);
    if (unknown == nullptr) return status;
    return {
        status.code(),
        absl::StrCat(status.message(), "\nnothing defines ", Printable(OpName(*unknown)),
                     "; if an extension did when the model was lowered, load it with --extension")};
  }

  static absl::Status Verify(const Model& model, PassContext& context) {
    ASSIGN_OR_RETURN(const auto symbolic, context.analyses().Symbolic(model));
    ASSIGN_OR_RETURN(const auto verifier, PlanVerifier::Create(model, *symbolic));
    ASSIGN_OR_RETURN(auto recorded, ShapesOfPlan(model, model.plan, context.analyses()));
    return verifier->CheckRecorded(std::move(recorded));
  }
};

}  // namespace

std::unique_ptr<Pass> MakeVerifyPlan() { return std::make_unique<VerifyPlan>(); }

}  // namespace onnxopt
