// What passes ask of a node's definition.
#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "ir/onnx/schemas.h"
#include "ir/support/text.h"
#include "onnxopt/elements.h"
#include "onnxopt/op.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

// A kernel may fold many inputs into its output in turn, so Sum and its like can overwrite only the
// first two.
bool MayOverwrite(const OpDef& def, int slot) {
  return (def.traits & kElementwise) != 0 && !HasSlot(def.inputs.shape_only, slot) &&
         slot < (def.inputs.required < 0 ? 2 : def.inputs.required);
}

// The input that `slot` of a fused node feeds. Fused bodies are flat, so no question recurses far.
const Value* FusedParameter(const Node& node, int slot) {
  if (node.domain != kPlanDomain || node.graph().function() != nullptr) return nullptr;
  const Function* function = node.graph().model().FindFunction(node);
  if (function == nullptr || slot >= std::ssize(function->body.inputs())) return nullptr;
  return function->body.inputs()[slot];
}

// Every path from the parameter is elementwise, so element i of it reaches only element i of the
// one output.
bool FlowsElementwise(const Value& parameter) {
  const Graph& body = parameter.graph();
  if (body.outputs().size() != 1) return false;
  absl::flat_hash_set<const Value*> reached = {&parameter};
  for (const Node& node : body.nodes()) {
    const OpDef* def = FindOp(node);
    // The kernel of a fused product or normalisation writes in an order of its own.
    if (def == nullptr || ((def->traits & kElementwise) == 0 && !node.Is("Transpose")))
      return false;
    for (int slot = 0; slot < node.num_inputs(); ++slot) {
      if (!reached.contains(node.input(slot))) continue;
      if (!MayOverwrite(*def, slot)) return false;
      reached.insert(node.output());
    }
  }
  return true;
}

bool IsTrainingDropout(const Node& node) {
  if (!node.Is("Dropout") || node.input(2) == nullptr) return false;
  const Value& mode = *node.input(2);
  const Tensor* flag = mode.constant();
  if (mode.producer() != nullptr && mode.producer()->Is("Constant")) {
    flag = mode.producer()->Get<Tensor>("value");
  }
  return flag == nullptr || flag->byte_size() != 1 || !flag->has_data() || *flag->data<char>() != 0;
}

// The trait kMisordersInt64 matters only for such operands.
bool HasIntegersThatDifferInBit31(const Operands& in) {
  absl::flat_hash_set<int64_t> tops = {0};  // All but the low 31 bits.
  if (in.node().op == "Clip") tops.insert({Dim::kNoUpper >> 31, -Dim::kNoUpper >> 31});
  for (int slot = 0; slot < in.size(); ++slot) {
    if (const std::optional<Tensor>& tensor = in[slot].constant; tensor && tensor->has_data()) {
      for (int64_t i = 0; IsInteger(tensor->dtype()) && i < tensor->size(); ++i) {
        tops.insert(LoadInt64(tensor->dtype(), tensor->data(), i) >> 31);
      }
    } else if (in[slot].elements) {
      for (const Dim& element : *in[slot].elements) {
        tops.insert(element.constant().value_or(0) >> 31);
      }
    }
  }
  return std::ranges::any_of(tops, [&](int64_t top) { return tops.contains(top ^ 1); });
}

}  // namespace

bool HasTrait(const Node& node, uint32_t any_of) {
  const OpDef* def = FindOp(node);
  return def != nullptr && (def->traits & any_of) != 0;
}

bool IsKnownOp(const Node& node) {
  if (node.graph().model().FindFunction(node) != nullptr) return true;
  if (node.domain.starts_with("ai.onnx.")) {
    return SinceVersion(node.domain, node.op, node.opset()).has_value();
  }
  const OpDef* def = FindOp(node);
  return def != nullptr && (node.domain == kPlanDomain || node.opset() >= def->since) &&
         CheckVariant(node).ok();
}

absl::Status CheckVariant(const Node& node) {
  const OpDef* def = FindOp(node);
  if (def == nullptr || (def->traits & kForeign) == 0) return absl::OkStatus();
  for (const Attribute& attribute : node.attributes()) {
    if (std::ranges::count(def->attributes, attribute.name, &Attribute::name) > 0) continue;
    return Unsupported("the attribute '", Printable(attribute.name), "' is not supported");
  }
  for (int slot = def->inputs.most; slot < node.num_inputs(); ++slot) {
    if (node.input(slot) != nullptr) return Unsupported("input ", slot, " is not supported");
  }
  return absl::OkStatus();
}

bool IsControlFlow(const Node& node) { return node.Is("If") || node.Is("Loop") || node.Is("Scan"); }

bool IsRandom(const Node& node) {
  std::vector<const Graph*> pending;
  absl::flat_hash_set<const Function*> seen;
  const auto check = [&](const Node& inner) {
    pending.insert(pending.end(), inner.subgraphs().begin(), inner.subgraphs().end());
    if (HasTrait(inner, kRandom) || IsTrainingDropout(inner)) return true;
    const Function* function = inner.graph().model().FindFunction(inner);
    if (function != nullptr && seen.insert(function).second) pending.push_back(&function->body);
    return false;
  };
  if (check(node)) return true;
  while (!pending.empty()) {
    const Graph* graph = pending.back();
    pending.pop_back();
    for (const Node& inner : graph->nodes()) {
      if (check(inner)) return true;
    }
  }
  return false;
}

bool IsFusableElementwise(const Node& node) {
  const OpDef* def = FindOp(node);
  // Before opset 7, operands broadcast by attributes.
  return def != nullptr && (def->traits & kElementwise) != 0 && def->expression &&
         (!node.domain.empty() || node.opset() >= 7) && node.num_outputs() == 1 &&
         node.output() != nullptr;
}

bool IsHostSlot(const Node& node, int slot) {
  if (const OpDef* def = FindOp(node)) return HasSlot(def->inputs.host, slot);
  const Value* parameter = FusedParameter(node, slot);
  return parameter != nullptr && std::ranges::any_of(parameter->uses(), [](const Use& use) {
           return IsHostSlot(*use.node, use.slot);
         });
}

bool IsShapeOnlySlot(const Node& node, int slot) {
  const OpDef* def = FindOp(node);
  return def != nullptr && HasSlot(def->inputs.shape_only, slot);
}

bool MayWorkInPlace(const Node& node, int slot) {
  // The same value in another slot must be read elementwise too.
  const auto elementwise = [&](int candidate) {
    if (const OpDef* def = FindOp(node)) return MayOverwrite(*def, candidate);
    const Value* parameter = FusedParameter(node, candidate);
    return parameter != nullptr && FlowsElementwise(*parameter);
  };
  if (!elementwise(slot)) return false;
  for (int other = 0; other < node.num_inputs(); ++other) {
    if (other != slot && node.input(other) == node.input(slot) && !elementwise(other)) return false;
  }
  return true;
}

Attribute::Data AttributeOrDefault(const Node& node, std::string_view name) {
  if (const Attribute* given = node.FindAttribute(name)) return given->data;
  if (const OpDef* def = FindOp(node)) {
    const auto listed = std::ranges::find(def->attributes, name, &Attribute::name);
    if (listed != def->attributes.end()) return listed->data;
  }
  return OnnxDefault(node, name);
}

std::optional<Dispute> FindDispute(const Operands& in) {
  const OpDef* def = FindOp(in.node());
  if (def == nullptr) return std::nullopt;
  if (std::optional<Dispute> found = def->dispute ? def->dispute(in) : std::nullopt) return found;
  if ((def->traits & kMisordersInt64) == 0 || in[0].dtype != DType::kInt64 ||
      !HasIntegersThatDifferInBit31(in)) {
    return std::nullopt;
  }
  return Dispute{Dispute::Over::kElements, "the order of integers that differ in their 32nd bit"};
}

}  // namespace onnxopt
