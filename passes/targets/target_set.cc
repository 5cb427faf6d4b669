#include "passes/targets/target_set.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "ir/support/text.h"
#include "onnxopt/status.h"
#include "passes/targets/reasons.h"

namespace onnxopt {

absl::Status MixedVendors(std::string_view first, std::string_view first_vendor,
                          std::string_view second, std::string_view second_vendor) {
  if (absl::EqualsIgnoreCase(first_vendor, second_vendor)) return absl::OkStatus();
  return Invalid(Printable(absl::StrCat(first, " is for ", first_vendor, " and ", second,
                                        " is for ", second_vendor)),
                 "; GPUs of two vendors share no memory, so use the targets of one");
}

bool ResolvedPin::Matches(const Node& node) const {
  return pin.by == Pin::By::kOp ? pin.pattern == node.op : GlobMatches(pin.pattern, node.name);
}

absl::StatusOr<const Target*> TargetSet::Open(const std::string& name, const PassContext& context) {
  for (size_t index = 0; index < owned_.size(); ++index) {
    if (spellings_[index] == name || owned_[index]->name() == name) return owned_[index].get();
  }
  std::shared_ptr<const Target> target;
  for (const auto& added : context.added_targets()) {
    if (added->name() == name) target = added;
  }
  if (target == nullptr) {
    if (const std::string own = OwnTargetName(name); own != name) return Open(own, context);
    ASSIGN_OR_RETURN(target, Target::Load(name));
  }
  for (const auto& other : owned_) {
    if (other->name() != target->name()) continue;
    return Invalid("two targets are called '", other->name(), "'; give ", Printable(name),
                   " another 'name'");
  }
  spellings_.push_back(name);
  return owned_.emplace_back(std::move(target)).get();
}

absl::StatusOr<TargetSet> TargetSet::Resolve(const PassContext& context) {
  const Options& options = context.options();
  TargetSet set;
  const auto admit = [&](const Target& target, std::string_view whence) {
    if (set.primary_ == nullptr) set.primary_ = &target;
    return MixedVendors(set.primary_->name(), set.primary_->vendor(),
                        absl::StrCat(target.name(), whence), target.vendor());
  };
  for (const std::string& name : options.targets) {
    if (OwnTargetName(name) == kCpuTarget) continue;
    ASSIGN_OR_RETURN(const Target* target, set.Open(name, context));
    RETURN_IF_ERROR(admit(*target, ""));
    if (std::ranges::find(set.gpus_, target) == set.gpus_.end()) set.gpus_.push_back(target);
  }
  for (const Pin& pin : options.pins) {
    const std::string flag = absl::StrCat("--pin ", Printable(pin.ToString()));
    ResolvedPin& resolved = set.pins_.emplace_back();
    resolved.pin = pin;
    if (OwnTargetName(pin.device) == kCpuTarget) continue;
    resolved.side = Side::kGpu;
    if (pin.device == "gpu") {
      if (set.gpus_.empty()) return Invalid(flag, " needs a GPU, and --target names none");
      continue;
    }
    const absl::StatusOr<const Target*> target = set.Open(pin.device, context);
    RETURN_IF_ERROR(Within(flag, target.status()));
    resolved.target = *target;
    RETURN_IF_ERROR(admit(**target, absl::StrCat(" (from ", flag, ")")));
  }
  set.placement_ = options.placement;
  if (options.placement == Placement::kDefault) {
    set.placement_ =
        set.runtime() == TargetRuntime::kOnnxRuntime ? Placement::kGpuFirst : Placement::kMinCost;
  }
  return set;
}

std::shared_ptr<const Target> TargetSet::Recall(const std::string& name,
                                                const PassContext& context) const {
  for (const auto* list : {&owned_, &context.added_targets()}) {
    for (const auto& target : *list) {
      if (target->name() == name) return target;
    }
  }
  // A name from a model must never open a file.
  if (std::ranges::count(Target::BuiltinNames(), name) == 0) return nullptr;
  return Target::Load(name).value_or(nullptr);
}

const Costs& TargetSet::costs() const {
  return primary_ != nullptr ? primary_->table().costs : kDefaultCosts;
}

TargetRuntime TargetSet::runtime() const {
  return primary_ != nullptr ? primary_->table().runtime : TargetRuntime::kOther;
}

const ResolvedPin* TargetSet::PinOf(const Node& node) const {
  for (auto pin = pins_.rbegin(); pin != pins_.rend(); ++pin) {
    if (pin->Matches(node)) return &*pin;
  }
  return nullptr;
}

Candidate TargetSet::FindCandidate(const Node& node, const Shapes& shapes) const {
  const ResolvedPin* pin = PinOf(node);
  const bool names_target = pin != nullptr && pin->target != nullptr;
  KernelMatch failure;
  for (const Target* target : names_target ? absl::MakeConstSpan(&pin->target, 1) : gpus()) {
    KernelMatch match = MatchKernel(target->table(), node, shapes);
    if (match.ok()) return {target, std::move(match)};
    if (match.message == failure.message) continue;
    absl::StrAppend(&failure.message, failure.ok() ? "" : "; ", match.message);
    failure.obstacle = std::max(failure.obstacle, match.obstacle);
  }
  if (failure.ok()) failure = {.obstacle = Obstacle::kNoKernel, .message = reason::kNoGpuTarget};
  return {nullptr, std::move(failure)};
}

}  // namespace onnxopt
