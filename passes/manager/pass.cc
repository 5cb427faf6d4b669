// The context and the registry.
#include "onnxopt/pass.h"

#include <algorithm>

#include "ir/support/text.h"
#include "onnxopt/extensions.h"
#include "onnxopt/status.h"
#include "passes/manager/builtin.h"

namespace onnxopt {
namespace {

void AddOnce(std::vector<std::string>& messages, std::string message) {
  if (std::ranges::find(messages, message) == messages.end()) {
    messages.push_back(std::move(message));
  }
}

}  // namespace

PassContext::PassContext(Options options) : PassContext(std::move(options), {}) {}

PassContext::PassContext(Options options, Extensions extensions)
    : options_(std::move(options)),
      extensions_(std::make_unique<Extensions>(std::move(extensions))),
      analyses_(options_) {}

PassContext::~PassContext() = default;

void PassContext::AddTarget(std::shared_ptr<const Target> target) {
  extensions_->targets.push_back(std::move(target));
}

const std::vector<std::shared_ptr<const Target>>& PassContext::added_targets() const {
  return extensions_->targets;
}

void PassContext::Count(std::string_view statistic, int64_t amount) {
  statistics_[absl::StrCat(running_pass_, ".", statistic)] += amount;
}

void PassContext::Note(std::string message) { AddOnce(notes_, std::move(message)); }
void PassContext::Warn(std::string message) { AddOnce(warnings_, std::move(message)); }

PassRegistry::PassRegistry() {
  for (const BuiltinPass& pass : BuiltinPasses()) Add(pass.make);
}

void PassRegistry::Add(Factory factory) {
  std::string name(factory()->info().name);
  std::erase_if(factories_, [&](const auto& entry) { return entry.first == name; });
  factories_.emplace_back(std::move(name), std::move(factory));
}

absl::StatusOr<std::unique_ptr<Pass>> PassRegistry::Create(std::string_view name) const {
  for (const auto& [known, factory] : factories_) {
    if (known == name) return factory();
  }
  const std::string hint = Suggest(name, names());
  return Invalid("unknown pass '", Printable(name), "'",
                 hint.empty() ? "; --list-passes shows them all" : hint);
}

std::vector<std::string> PassRegistry::names() const {
  std::vector<std::string> result;
  result.reserve(factories_.size());
  for (const auto& entry : factories_) result.push_back(entry.first);
  return result;
}

}  // namespace onnxopt
