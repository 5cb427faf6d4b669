// check-vendors: refuses GPUs of two vendors in one plan.
#include <set>

#include "onnxopt/pass.h"
#include "onnxopt/status.h"
#include "passes/targets/target_set.h"

namespace onnxopt {
namespace {

struct CheckVendors : Pass {
  Info info() const override {
    return {"check-vendors", "Refuses targets, pins and placed nodes of more than one GPU vendor."};
  }

  absl::Status Run(Model& model, PassContext& context) const override {
    ASSIGN_OR_RETURN(const TargetSet targets, TargetSet::Resolve(context));
    std::vector<std::pair<std::string, std::string>> claims;  // Who, and for which vendor.
    std::set<std::string> seen;
    const auto claim = [&](const std::string& target, const auto& describe) {
      if (!seen.insert(target).second) return;
      if (const auto known = targets.Recall(target)) {
        claims.emplace_back(describe(), known->vendor());
      }
    };
    ForEachNode(model.graph(), [&](const Node& node) {
      claim(node.plan.target,
            [&] { return absl::StrCat(node.plan.target, ", which has ", node.Describe(), ","); });
    });
    for (const std::string& target : model.plan.targets) {
      claim(target, [&] { return absl::StrCat("the model's target ", target); });
    }
    claims.emplace_back("the model's plan", model.plan.vendor);
    if (const Target* primary = targets.primary()) {
      claims.emplace_back(absl::StrCat("the target ", primary->name()), primary->vendor());
    }
    std::erase_if(claims, [](const auto& entry) { return entry.second.empty(); });
    for (const auto& [who, vendor] : claims) {
      const absl::Status mixed = MixedVendors(claims[0].first, claims[0].second, who, vendor);
      if (!mixed.ok()) return Invalid(mixed.message(), ", or run strip-lowering first");
    }
    return absl::OkStatus();
  }
};

}  // namespace

std::unique_ptr<Pass> MakeCheckVendors() { return std::make_unique<CheckVendors>(); }

}  // namespace onnxopt
