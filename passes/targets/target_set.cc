#include "passes/targets/target_set.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "ir/support/text.h"
#include "onnxopt/extensions.h"
#include "onnxopt/status.h"
#include "passes/targets/reasons.h"

namespace onnxopt {
namespace {

// Claims the user's GPU kernels, and gives way to host kernels that replace built-in ones.
TargetTable WithKernels(TargetTable table, absl::Span<const CustomKernel> kernels) {
  for (const Side side : {Side::kHost, Side::kGpu}) {
    for (const auto& [domain, op, own_side, create] : kernels) {
      if (own_side != side || (side == Side::kHost && !IsBuiltinOp(domain, op))) continue;
      table.ops[domain.empty() ? op : absl::StrCat(domain, ":", op)] =
          std::vector<KernelRule>(side == Side::kGpu ? 1 : 0);
    }
  }
  return table;
}

}  // namespace

absl::Status MixedVendors(std::string_view first, std::string_view first_vendor,
                          std::string_view second, std::string_view second_vendor) {
  if (absl::EqualsIgnoreCase(first_vendor, second_vendor)) return absl::OkStatus();
  return Invalid(Printable(absl::StrCat(first, " is for ", first_vendor, " and ", second,
                                        " is for ", second_vendor)),
                 "; GPUs of two vendors share no memory, so use the targets of one");
}

absl::StatusOr<std::optional<int>> ParseGpuNumber(std::string_view device) {
  constexpr std::string_view kPrefix = "gpu:";
  if (!device.starts_with(kPrefix)) return std::nullopt;
  int gpu = 0;
  if (absl::SimpleAtoi(device.substr(kPrefix.size()), &gpu) && gpu >= 0 && gpu < kMaxGpus)
    return gpu;
  return Invalid("'", Printable(device), "' is no GPU; they are gpu:0 to gpu:", kMaxGpus - 1);
}

bool ResolvedPin::Matches(const Node& node) const {
  if (pin.by == Pin::By::kName) return GlobMatches(pin.pattern, node.name);
  return pin.pattern == node.op || (!node.domain.empty() && pin.pattern == OpName(node));
}

absl::StatusOr<const Target*> TargetSet::Open(const std::string& name) {
  for (size_t index = 0; index < owned_.size(); ++index) {
    if (spellings_[index] == name || owned_[index]->name() == name) return owned_[index].get();
  }
  std::shared_ptr<const Target> target;
  for (const auto& added : context_->added_targets()) {
    if (added->name() == name) target = added;
  }
  if (target == nullptr) {
    if (const std::string own = OwnTargetName(name); own != name) return Open(own);
    ASSIGN_OR_RETURN(target, Target::Load(name));
  }
  for (const auto& other : owned_) {
    if (other->name() != target->name()) continue;
    return Invalid("two targets are called '", other->name(), "'; give ", Printable(name),
                   " another 'name'");
  }
  const std::vector<CustomKernel>& kernels = context_->extensions().kernels;
  if (!kernels.empty() && target->table().runtime == TargetRuntime::kOnnxOpt) {
    target.reset(new Target(WithKernels(target->table(), kernels)));
  }
  spellings_.push_back(name);
  return owned_.emplace_back(std::move(target)).get();
}

absl::StatusOr<TargetSet> TargetSet::Resolve(const PassContext& context) {
  const Options& options = context.options();
  TargetSet set(context);
  const auto admit = [&](const Target& target, std::string_view whence) {
    if (set.primary_ == nullptr) set.primary_ = &target;
    return MixedVendors(set.primary_->name(), set.primary_->vendor(),
                        absl::StrCat(target.name(), whence), target.vendor());
  };
  for (const std::string& name : options.targets) {
    if (OwnTargetName(name) == kCpuTarget) continue;
    ASSIGN_OR_RETURN(const Target* target, set.Open(name));
    RETURN_IF_ERROR(admit(*target, ""));
    if (std::ranges::find(set.gpus_, target) == set.gpus_.end()) set.gpus_.push_back(target);
  }
  for (const Pin& pin : options.pins) {
    const std::string flag = absl::StrCat("--pin ", Printable(pin.ToString()));
    ResolvedPin& resolved = set.pins_.emplace_back();
    resolved.pin = pin;
    if (OwnTargetName(pin.device) == kCpuTarget) continue;
    resolved.side = Side::kGpu;
    ASSIGN_OR_RETURN(resolved.gpu, ParseGpuNumber(pin.device));
    if (pin.device == "gpu" || resolved.gpu) {
      if (set.gpus_.empty()) return Invalid(flag, " needs a GPU, and --target names none");
      continue;
    }
    const absl::StatusOr<const Target*> target = set.Open(pin.device);
    RETURN_IF_ERROR(Within(flag, target.status()));
    resolved.target = *target;
    RETURN_IF_ERROR(admit(**target, absl::StrCat(" (from ", flag, ")")));
  }
  if (set.runtime() == TargetRuntime::kOnnxOpt && !set.gpus_.empty()) set.PinGpuOnlyOperators();
  RETURN_IF_ERROR(set.CountGpus());
  set.placement_ = options.placement;
  if (options.placement == Placement::kDefault) {
    // Work for the host, however little, would cut each step of a decoder into several graphs.
    // And whoever asks for several GPUs means to use them.
    set.placement_ =
        set.runtime() == TargetRuntime::kOnnxRuntime || !options.state.empty() || set.gpu_count_ > 1
            ? Placement::kGpuFirst
            : Placement::kMinCost;
  }
  return set;
}

absl::Status TargetSet::CountGpus() {
  const Options& options = context_->options();
  const int most = options.gpus.value_or(kMaxGpus);
  if (most < 1 || most > kMaxGpus)
    return Invalid("--gpus is ", most, ", and must be from 1 to ", kMaxGpus);
  int count = options.gpus.value_or(1);
  const auto name = [&](int gpu, std::string_view flag, const std::string& rule) {
    count = std::max(count, std::min(gpu, kMaxGpus) + 1);
    if (gpu >= 0 && gpu < most) return absl::OkStatus();
    return Invalid(flag, Printable(rule),
                   " names a GPU that the plan lacks: its last is gpu:", most - 1,
                   "; raise --gpus");
  };
  for (const ResolvedPin& pin : pins_)
    RETURN_IF_ERROR(name(pin.gpu.value_or(0), "--pin ", pin.pin.ToString()));
  for (const IoRule& rule : options.io)
    RETURN_IF_ERROR(name(rule.gpu.value_or(0), "--io ", rule.ToString()));
  if (primary_ != nullptr) gpu_count_ = count;
  return absl::OkStatus();
}

// The cost model would else put a small one on the CPU, where nothing can run it.
void TargetSet::PinGpuOnlyOperators() {
  const Extensions& extensions = context_->extensions();
  const auto consider = [&](std::string_view domain, std::string_view op) {
    if (IsBuiltinOp(domain, op) || extensions.RunsOnHost(domain, op)) return;
    implied_pins_.push_back({{Pin::By::kOp, absl::StrCat(domain, ":", op), "gpu"}, Side::kGpu});
  };
  for (const CustomKernel& kernel : extensions.kernels) consider(kernel.domain, kernel.op);
  if (!extensions.ops.has_additions()) return;
  for (const OpDef* def : extensions.ops.all()) {
    if (def->expression) std::apply(consider, SplitOpName(def->name));
  }
}

std::shared_ptr<const Target> TargetSet::Recall(const std::string& name) const {
  for (const auto* list : {&owned_, &context_->added_targets()}) {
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
  for (const auto* pins : {&pins_, &implied_pins_}) {
    for (auto pin = pins->rbegin(); pin != pins->rend(); ++pin) {
      if (pin->Matches(node)) return &*pin;
    }
  }
  return nullptr;
}

bool TargetSet::RunsOnGpu(const Node& node, const Shapes& shapes, std::optional<int> opset) const {
  const ResolvedPin* pin = PinOf(node);
  return (pin == nullptr || pin->side == Side::kGpu) &&
         FindCandidate(node, shapes, opset).target != nullptr;
}

bool TargetSet::Lists(const Node& node) const {
  return std::ranges::any_of(gpus_, [&](const Target* gpu) { return gpu->table().Find(node); });
}

bool TargetSet::RunsOnOwnKernels(const Node& node) const {
  return node.plan.side == Side::kGpu && runtime() == TargetRuntime::kOnnxOpt &&
         node.plan.target == primary_->name() &&
         FindCustomKernel(context_->extensions().kernels, node, Side::kGpu) == nullptr;
}

Candidate TargetSet::FindCandidate(const Node& node, const Shapes& shapes,
                                   std::optional<int> opset) const {
  const ResolvedPin* pin = PinOf(node);
  const bool names_target = pin != nullptr && pin->target != nullptr;
  KernelMatch failure;
  for (const Target* target : names_target ? absl::MakeConstSpan(&pin->target, 1) : gpus()) {
    KernelMatch match = MatchKernel(target->table(), node, shapes, opset);
    if (match.ok()) return {target, std::move(match)};
    if (match.message == failure.message) continue;
    absl::StrAppend(&failure.message, failure.ok() ? "" : "; ", match.message);
    failure.obstacle = std::max(failure.obstacle, match.obstacle);
  }
  if (failure.ok()) failure = {.obstacle = Obstacle::kNoKernel, .message = reason::kNoGpuTarget};
  return {nullptr, std::move(failure)};
}

}  // namespace onnxopt
