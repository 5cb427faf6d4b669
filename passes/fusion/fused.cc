#include "passes/fusion/fused.h"

#include <algorithm>
#include <array>

namespace onnxopt {
namespace {

constexpr std::array<std::string_view, 5> kKindNames = {
    "FusedElementwise", "FusedNorm", "FusedMatMul", "FusedConv", "FusedAttention"};

int IndexOf(absl::Span<Value* const> values, const Value* value) {
  const auto* found = std::find(values.begin(), values.end(), value);
  return value == nullptr || found == values.end() ? -1 : static_cast<int>(found - values.begin());
}

}  // namespace

std::string_view FusedKindName(FusedKind kind) { return kKindNames[static_cast<int>(kind)]; }

std::optional<FusedKind> FusedKindOf(const Node& node) {
  if (node.domain != kPlanDomain) return std::nullopt;
  const auto* found = std::find(kKindNames.begin(), kKindNames.end(), PlanOpOf(node));
  if (found == kKindNames.end() || node.graph().model().FindFunction(node) == nullptr) {
    return std::nullopt;
  }
  return static_cast<FusedKind>(found - kKindNames.begin());
}

FusedCall::FusedCall(const Node& call)
    : call_(&call), body_(&call.graph().model().FindFunction(call)->body) {}

int FusedCall::InputSlot(const Value* inner) const { return IndexOf(body_->inputs(), inner); }

int FusedCall::OutputSlot(const Value* inner) const { return IndexOf(body_->outputs(), inner); }

const Value* FusedCall::Operand(const Value& inner) const {
  const int slot = InputSlot(&inner);
  return slot < 0 ? nullptr : call_->input(slot);
}

Shapes FusedCall::OperandFacts(const Shapes& outer) const {
  Shapes facts = Shapes::ForBody(*body_);
  for (const Value* input : body_->inputs()) {
    if (const Value* operand = Operand(*input)) facts.Mutable(*input) = outer[*operand];
  }
  return facts;
}

Shapes FusedCall::Facts(const Shapes& outer) const {
  Shapes facts = OperandFacts(outer);
  for (const Node& node : body_->nodes()) InferNode(node, facts).IgnoreError();
  return facts;
}

LayoutRule LayoutRuleOf(const Node& node) {
  const std::optional<FusedKind> kind = FusedKindOf(node);
  if (kind == FusedKind::kElementwise || kind == FusedKind::kConv || kind == FusedKind::kNorm ||
      IsFusableElementwise(node)) {
    return LayoutRule::kAny;
  }
  const OpDef* def = FindOp(node);
  // Further outputs of what computes are statistics or indices.
  const bool has_more = node.output(1) != nullptr || node.output(2) != nullptr;
  return def != nullptr && (!has_more || HasTrait(node, kOnlyMoves)) ? def->layout
                                                                     : LayoutRule::kRowMajorOnly;
}

}  // namespace onnxopt
