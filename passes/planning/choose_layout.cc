// Convolutions are fastest when channels vary fastest. A backward sweep finds which axis the
// readers of each value would like to be fastest, seeing through transposes and whatever else
// passes a layout on. A forward sweep then gives each result a layout, and adds at most one
// Relayout a value for the readers that need the other one.
#include <algorithm>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "onnxopt/analyses.h"
#include "onnxopt/edit.h"
#include "onnxopt/pass.h"
#include "onnxopt/status.h"
#include "onnxopt/target.h"
#include "passes/fusion/fused.h"
#include "passes/fusion/views.h"
#include "passes/planning/fastest_axes.h"
#include "passes/planning/plan_nodes.h"

namespace onnxopt {
namespace {

// With fewer channels, as in an image, a convolution gathers its input in either layout.
constexpr int64_t kChannelsPerLoad = 8;

bool IsConv(const Node& node) {
  return node.Is("Conv") || node.Is("ConvTranspose") || FusedKindOf(node) == FusedKind::kConv;
}

struct ConvRead {
  int slot = -1;          // Of the convolution; -1 if that does not read the operand.
  bool reorders = false;  // It reads a view, which was proved of a row-major operand.
};

ConvRead ReadByConv(const Use& use) {
  if (!FusedKindOf(*use.node)) return {IsConv(*use.node) ? use.slot : -1};
  if (!IsConv(*use.node)) return {};
  ConvRead read;
  for (const Node& conv : FusedCall(*use.node).body().nodes()) {
    for (int slot = 0; conv.Is("Conv") && slot < 2; ++slot) {
      bool reorders = false;
      const Value* at = conv.input(slot);
      for (; at->producer() != nullptr; at = at->producer()->input(0))
        reorders |= !KeepsLayout(*at->producer());
      if (at == conv.graph().inputs()[use.slot]) read = {slot, read.reorders || reorders};
    }
  }
  return read;
}

class LayoutChooser {
 public:
  LayoutChooser(Graph& graph, const Shapes& shapes, const TargetSet& targets, Namer& namer,
                PassContext& context)
      : graph_(graph), shapes_(shapes), targets_(targets), namer_(namer), context_(context) {}

  void Run() {
    for (Node* node = graph_.return_node().previous(); !node->is_return();
         node = node->previous()) {
      if (node->Is(kPlanDomain, kRelayoutOp)) return;  // Chosen already.
      NoteWishes(*node);
    }
    for (Node& node : graph_.nodes()) {
      for (Value* output : node.outputs()) {
        if (output != nullptr && output->plan.side == Side::kGpu) Choose(node, *output);
      }
    }
  }

 private:
  enum class Wish : uint8_t { kNone, kIfFree, kStrong };  // For channels-last.

  bool HasTwoLayouts(const Value& value) const {
    const std::optional<Shape>& shape = shapes_[value].shape;
    const auto is_one = [](const Dim& dim) { return dim == Dim(1); };
    return shape && shape->size() >= 3 && shape->size() <= 5 && !is_one((*shape)[1]) &&
           !std::all_of(shape->begin() + 2, shape->end(), is_one) && shapes_[value].is_tensor() &&
           BitWidth(shapes_[value].dtype) >= 8;
  }

  // What a nested graph or the caller sees keeps its name, and so must stay row-major.
  bool Escapes(const Value& value) const {
    return std::any_of(value.uses().begin(), value.uses().end(), [&](const Use& use) {
      return use.node->is_return() || &use.node->graph() != &graph_;
    });
  }

  LayoutRule RuleOf(const Node& node) const {
    if (node.is_return() || &node.graph() != &graph_ || !targets_.RunsOnOwnKernels(node) ||
        node.output() == nullptr) {
      return LayoutRule::kRowMajorOnly;
    }
    const LayoutRule rule = KeepsChannels(node) ? LayoutRule::kSame : LayoutRuleOf(node);
    return rule == LayoutRule::kSame && Escapes(*node.output()) ? LayoutRule::kRowMajorOnly : rule;
  }

  // A view that only regroups the axes after the channels is one in either layout.
  bool KeepsChannels(const Node& node) const {
    if (!IsView(node) || !node.domain.empty() || !HasTwoLayouts(*node.input(0)) ||
        !HasTwoLayouts(*node.output())) {
      return false;
    }
    return absl::MakeSpan(*shapes_[*node.input(0)].shape).first(2) ==
           absl::MakeSpan(*shapes_[*node.output()].shape).first(2);
  }

  bool NeedsRowMajor(const Use& use) const {
    if (use.access() == Access::kShape) return false;
    const LayoutRule rule = RuleOf(*use.node);
    const ConvRead read = ReadByConv(use);
    return rule == LayoutRule::kRowMajorOnly || (rule != LayoutRule::kAny && use.slot > 0) ||
           read.slot == 1 || read.reorders;
  }

  bool AnyNeedsRowMajor(const Value& value) const {
    return std::any_of(value.uses().begin(), value.uses().end(),
                       [&](const Use& use) { return NeedsRowMajor(use); });
  }

  Wish WishFor(const Value* value) const {
    const auto found = wishes_.find(value);
    return found != wishes_.end() ? found->second : Wish::kNone;
  }

  void NoteWishes(const Node& node) {
    const LayoutRule rule = RuleOf(node);
    if (rule == LayoutRule::kRowMajorOnly) return;
    if (rule == LayoutRule::kReadsAny) return Raise(node, 0, Wish::kIfFree);
    Wish wish = Wish::kNone;
    for (const Value* output : node.outputs()) wish = std::max(wish, WishFor(output));
    const std::optional<int> working = WorkingAxis(node, shapes_);
    const int last = shapes_[*node.output()].rank() - 1;
    const std::vector<int> axes =
        FastestAxes(node, shapes_, working.value_or(wish != Wish::kNone ? 1 : last));
    for (int slot = 0; slot < node.num_inputs(); ++slot) {
      if (axes[slot] == 1) Raise(node, slot, working || wish == Wish::kNone ? Wish::kStrong : wish);
    }
  }

  void Raise(const Node& node, int slot, Wish wish) {
    const Value& input = *node.input(slot);
    const Use use = {const_cast<Node*>(&node), slot};
    if (use.access() == Access::kGpu && HasTwoLayouts(input) && !NeedsRowMajor(use))
      wishes_[&input] = std::max(WishFor(&input), wish);
  }

  bool WritesChannelsLast(const Node& node, const Value& output) const {
    const auto is_channels_last = [](const Value* input) {
      return input != nullptr && input->plan.layout == Layout::kChannelsLast;
    };
    const LayoutRule rule = RuleOf(node);
    const bool is_spare_part = node.Is("Split") && output.uses().empty() && HasTwoLayouts(output);
    if (rule == LayoutRule::kSame || (rule == LayoutRule::kAny && is_spare_part))
      return is_channels_last(node.input(0));
    if (rule != LayoutRule::kAny || WishFor(&output) == Wish::kNone || Escapes(output) ||
        WorkingAxis(node, shapes_).value_or(1) != 1) {
      return false;
    }
    return IsConv(node) || std::ranges::any_of(node.inputs(), is_channels_last) ||
           (WishFor(&output) == Wish::kStrong && HasWideChannels(output) &&
            !AnyNeedsRowMajor(output));
  }

  bool HasWideChannels(const Value& value) const {
    const std::optional<Shape>& shape = shapes_[value].shape;
    return HasTwoLayouts(value) && shape &&
           (*shape)[1].constant().value_or(1) % kChannelsPerLoad == 0;
  }

  void Choose(Node& node, Value& output) {
    const bool channels_last = WritesChannelsLast(node, output);
    if (channels_last) {
      output.plan.layout = Layout::kChannelsLast;
      context_.Count("channels_last");
    }
    std::vector<Use> moved;
    for (const Use& use : output.uses()) {
      if (channels_last ? NeedsRowMajor(use)
                        : !NeedsRowMajor(use) && use.access() == Access::kGpu &&
                              ReadByConv(use).slot == 0 && HasWideChannels(output)) {
        moved.push_back(use);
      }
    }
    if (moved.empty()) return;

    EnsureIdentityFunction(graph_.model(), kRelayoutOp);
    const std::string name = absl::StrCat(output.name, channels_last ? "_rows" : "_channels");
    Node& relayout = graph_.AddNode(kRelayoutOp, {&output}, {namer_.ValueName(name)}, node.next());
    relayout.domain = kPlanDomain;
    relayout.name = namer_.NodeName(absl::StrCat("relayout_", output.name));
    relayout.plan.target = (channels_last ? node : *moved[0].node).plan.target;
    relayout.plan.side = Side::kGpu;
    relayout.plan.gpu = relayout.output()->plan.gpu = output.plan.gpu;
    relayout.plan.reads = {Access::kGpu};
    relayout.output()->plan.side = Side::kGpu;
    relayout.output()->plan.layout = channels_last ? Layout::kRowMajor : Layout::kChannelsLast;
    for (const Use& use : moved) use.Set(relayout.output());
    context_.Count("relayouts");
  }

  Graph& graph_;
  const Shapes& shapes_;
  const TargetSet& targets_;
  Namer& namer_;
  PassContext& context_;
  absl::flat_hash_map<const Value*, Wish> wishes_;
};

struct ChooseLayout : Pass {
  Info info() const override {
    return {"choose-layout", "Keeps the values around GPU convolutions channels-last",
            Stage::kCopied, Stage::kCopied};
  }

  absl::Status Run(Model& model, PassContext& context) const override {
    ASSIGN_OR_RETURN(const TargetSet targets, TargetSet::Resolve(context));
    const bool applies = AnyNode(model.graph(), [&](const Node& node) {
      return targets.RunsOnOwnKernels(node) && IsConv(node);
    });
    if (!applies) return absl::OkStatus();

    ASSIGN_OR_RETURN(const auto shapes, context.analyses().Symbolic(model));
    // They see through more Reshapes, and an empty tensor is the same in either layout.
    const absl::StatusOr<Shapes> non_empty = InferNonEmptyShapes(model);
    Namer namer(model.graph());
    ForEachGraph(model.graph(), [&](Graph& graph) {
      LayoutChooser(graph, non_empty.ok() ? *non_empty : *shapes, targets, namer, context).Run();
    });
    return absl::OkStatus();
  }
};

}  // namespace

std::unique_ptr<Pass> MakeChooseLayout() { return std::make_unique<ChooseLayout>(); }

}  // namespace onnxopt
