#include "passes/fusion/fused.h"

#include <algorithm>
#include <array>

#include "absl/container/flat_hash_set.h"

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
  const std::string_view name = std::string_view(node.op).substr(0, node.op.find('_'));
  const auto* found = std::find(kKindNames.begin(), kKindNames.end(), name);
  if (found == kKindNames.end() || node.graph().model().FindFunction(node) == nullptr) {
    return std::nullopt;
  }
  return static_cast<FusedKind>(found - kKindNames.begin());
}

bool IsFusableElementwise(const Node& node) {
  static const auto* const kOps = new absl::flat_hash_set<std::string_view>{
      "Abs",         "Add",        "And",         "Cast",
      "Ceil",        "Clip",       "Cos",         "Div",
      "Elu",         "Equal",      "Erf",         "Exp",
      "Floor",       "Gelu",       "Greater",     "GreaterOrEqual",
      "HardSigmoid", "HardSwish",  "IsInf",       "IsNaN",
      "LeakyRelu",   "Less",       "LessOrEqual", "Log",
      "Max",         "Min",        "Mish",        "Mul",
      "Neg",         "Not",        "Or",          "Pow",
      "PRelu",       "Reciprocal", "Relu",        "Round",
      "Selu",        "Sigmoid",    "Sign",        "Sin",
      "Softplus",    "Softsign",   "Sqrt",        "Sub",
      "Sum",         "Tanh",       "Where",       "Xor"};
  // Before opset 7, operands broadcast by attributes.
  return node.domain.empty() && kOps->contains(node.op) && node.opset() >= 7 &&
         node.num_outputs() == 1 && node.output() != nullptr;
}

FusedCall::FusedCall(const Node& call)
    : call_(&call), body_(&call.graph().model().FindFunction(call)->body) {}

int FusedCall::InputSlot(const Value* inner) const { return IndexOf(body_->inputs(), inner); }

int FusedCall::OutputSlot(const Value* inner) const { return IndexOf(body_->outputs(), inner); }

const Value* FusedCall::Operand(const Value& inner) const {
  const int slot = InputSlot(&inner);
  return slot < 0 ? nullptr : call_->input(slot);
}

LayoutRule LayoutRuleOf(const Node& node) {
  const std::optional<FusedKind> kind = FusedKindOf(node);
  if (kind == FusedKind::kElementwise || kind == FusedKind::kConv || node.Is("Conv") ||
      node.Is(kPlanDomain, kRelayoutOp) || IsFusableElementwise(node)) {
    return LayoutRule::kAny;
  }
  if (node.Is("AveragePool") || (node.Is("MaxPool") && node.output(1) == nullptr)) {
    return LayoutRule::kSame;
  }
  if (node.Is("GlobalAveragePool") || node.Is("GlobalMaxPool")) return LayoutRule::kReadsAny;
  return LayoutRule::kRowMajorOnly;
}

}  // namespace onnxopt
