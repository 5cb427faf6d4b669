// A user's rules as passes, and loading extensions from a library.
#include <dlfcn.h>

#include <algorithm>
#include <filesystem>

#include "ir/support/guarded.h"
#include "onnxopt/plugin.h"
#include "onnxopt/status.h"
#include "passes/manager/builtin.h"

namespace onnxopt {
namespace {

struct RulePass : Pass {
  Info info() const override { return {name, summary, Stage::kPlain, Stage::kPlain}; }

  absl::Status Run(Model& model, PassContext& context) const override {
    RETURN_IF_ERROR(Normalize(model, context));
    return Rewriter(model, context).Apply(rules);
  }

  std::string name;
  std::string summary;
  std::vector<Rule> rules;
};

}  // namespace

void RuleSet::Add(Rule rule) {
  std::erase_if(rules_, [&](const auto& other) { return other->name == rule.name; });
  rules_.push_back(std::make_shared<const Rule>(std::move(rule)));
}

PassRegistry Extensions::AllPasses() const {
  PassRegistry all = passes;
  const auto add = [&](std::string name, std::string summary, std::vector<Rule> members) {
    if (passes.Create(name).ok()) return;
    RulePass pass;
    pass.name = std::move(name);
    pass.summary = std::move(summary);
    pass.rules = std::move(members);
    all.Add([pass] { return std::make_unique<RulePass>(pass); });
  };
  std::vector<Rule> together;
  for (const auto& rule : rules.all()) together.push_back(*rule);
  if (!together.empty()) add(kApplyRules, "Runs the rules below until none applies.", together);
  for (const Rule& rule : together) add(rule.name, rule.summary, {rule});
  return all;
}

bool Extensions::RunsOnHost(std::string_view domain, std::string_view op) const {
  const OpDef* def = ops.Find(domain, op);
  return (def != nullptr && def->expand) ||
         std::ranges::any_of(kernels, [&](const CustomKernel& kernel) {
           return kernel.side == Side::kHost && kernel.domain == domain && kernel.op == op;
         });
}

const CustomKernel* FindCustomKernel(absl::Span<const CustomKernel> kernels, const Node& node,
                                     Side side) {
  for (const CustomKernel& kernel : kernels) {
    if (kernel.side == side && node.Is(kernel.domain, kernel.op)) return &kernel;
  }
  return nullptr;
}

absl::Status LoadExtension(const std::string& path, Extensions& extensions) {
  // Given a bare name, the loader would search its own folders and not this one.
  void* library = dlopen((std::filesystem::path(".") / path).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return Invalid("cannot load the extension ", dlerror());
  const auto* entry = static_cast<const ExtensionEntry*>(dlsym(library, "onnxopt_extension"));
  if (entry == nullptr) return Invalid(path, ": the library has no ONNXOPT_EXTENSION");
  if (entry->fingerprint != InterfaceFingerprint()) {
    return Invalid(path, ": it was built for another release of onnx-opt; build it again");
  }
  return Within(path, Guarded([&] { return entry->extend(extensions); }));
}

}  // namespace onnxopt
