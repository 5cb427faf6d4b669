// Convolutions are fastest when channels vary fastest. A backward sweep finds which layouts the
// readers of each value would like, seeing through the nodes that pass a layout on. A forward sweep
// then gives each result a layout, and adds at most one Relayout a value for the readers that need
// the other one.
#include <algorithm>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "onnxopt/analyses.h"
#include "onnxopt/edit.h"
#include "onnxopt/pass.h"
#include "onnxopt/status.h"
#include "onnxopt/target.h"
#include "passes/fusion/fused.h"
#include "passes/planning/plan_nodes.h"

namespace onnxopt {
namespace {

// With fewer channels, as in an image, a convolution gathers its input in either layout.
constexpr int64_t kChannelsPerLoad = 8;

bool IsConv(const Node& node) { return node.Is("Conv") || FusedKindOf(node) == FusedKind::kConv; }

// Whether the convolution in `use.node` reads this slot as its input number `conv_slot`.
bool FeedsConv(const Use& use, int conv_slot) {
  if (use.node->Is("Conv")) return use.slot == conv_slot;
  if (!IsConv(*use.node)) return false;
  const absl::Span<const Use> inner = FusedCall(*use.node).body().inputs()[use.slot]->uses();
  return std::any_of(inner.begin(), inner.end(), [&](const Use& reader) {
    return reader.node->Is("Conv") && reader.slot == conv_slot;
  });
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
      for (const Value* output : node->outputs()) {
        if (output != nullptr && HasTwoLayouts(*output) && IsWanted(*output)) {
          wanted_.insert(output);
        }
      }
    }
    for (Node& node : graph_.nodes()) {
      for (Value* output : node.outputs()) {
        if (output != nullptr && output->plan.side == Side::kGpu) Choose(node, *output);
      }
    }
  }

 private:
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
    const LayoutRule rule = LayoutRuleOf(node);
    return rule == LayoutRule::kSame && Escapes(*node.output()) ? LayoutRule::kRowMajorOnly : rule;
  }

  bool NeedsRowMajor(const Use& use) const {
    return use.access() != Access::kShape &&
           (RuleOf(*use.node) == LayoutRule::kRowMajorOnly || FeedsConv(use, 1));
  }

  bool AnyNeedsRowMajor(const Value& value) const {
    return std::any_of(value.uses().begin(), value.uses().end(),
                       [&](const Use& use) { return NeedsRowMajor(use); });
  }

  // Whether a convolution or a global pool reads `value`, at once or further on.
  bool IsWanted(const Value& value) const {
    return std::any_of(value.uses().begin(), value.uses().end(), [&](const Use& use) {
      return use.access() == Access::kGpu && !NeedsRowMajor(use) &&
             (IsConv(*use.node) || RuleOf(*use.node) == LayoutRule::kReadsAny ||
              wanted_.contains(use.node->output()));
    });
  }

  bool WritesChannelsLast(const Node& node, const Value& output) const {
    const auto is_channels_last = [](const Value* input) {
      return input != nullptr && input->plan.layout == Layout::kChannelsLast;
    };
    const LayoutRule rule = RuleOf(node);
    if (rule == LayoutRule::kSame) return is_channels_last(node.input(0));
    if (rule != LayoutRule::kAny || !wanted_.contains(&output) || Escapes(output)) return false;
    return IsConv(node) ||
           std::any_of(node.inputs().begin(), node.inputs().end(), is_channels_last) ||
           (HasWideChannels(output) && !AnyNeedsRowMajor(output));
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
                        : !NeedsRowMajor(use) && FeedsConv(use, 0) && HasWideChannels(output)) {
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
  absl::flat_hash_set<const Value*> wanted_;
};

struct ChooseLayout : Pass {
  Info info() const override {
    return {"choose-layout", "Keeps the values around GPU convolutions channels-last",
            Stage::kCopied, Stage::kCopied};
  }

  absl::Status Run(Model& model, PassContext& context) const override {
    ASSIGN_OR_RETURN(const TargetSet targets, TargetSet::Resolve(context));
    bool applies = false;
    ForEachNode(model.graph(), [&](const Node& node) {
      applies |= targets.RunsOnOwnKernels(node) && IsConv(node);
    });
    if (!applies) return absl::OkStatus();

    ASSIGN_OR_RETURN(const auto shapes, context.analyses().Symbolic(model));
    Namer namer(model.graph());
    ForEachGraph(model.graph(), [&](Graph& graph) {
      LayoutChooser(graph, *shapes, targets, namer, context).Run();
    });
    return absl::OkStatus();
  }
};

}  // namespace

std::unique_ptr<Pass> MakeChooseLayout() { return std::make_unique<ChooseLayout>(); }

}  // namespace onnxopt
