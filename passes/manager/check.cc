#include "passes/manager/check.h"

#include <algorithm>
#include <cstdlib>

#include "ir/support/text.h"
#include "onnxopt/extensions.h"
#include "onnxopt/status.h"
#include "onnxopt/target.h"
#include "passes/manager/builtin.h"

namespace onnxopt {
namespace {

std::string Signature(const Node& node, const Shapes& shapes) {
  std::string key = absl::StrCat(OpName(node), " ", node.opset(), " ", node.num_inputs());
  for (const auto slots : {node.inputs(), node.outputs()}) {
    for (const Value* value : slots) {
      key += value != nullptr ? static_cast<char>(shapes[*value].kind) : '-';
      key += value != nullptr ? static_cast<char>(shapes[*value].dtype) : '-';
    }
  }
  for (const Attribute& attribute : node.attributes()) {
    absl::StrAppend(&key, " ", attribute.name, ":", attribute.data.index());
  }
  return key;
}

Fact Declared(const Type& type) {
  Fact fact = FactOf(type);
  if (!fact.is_tensor() || !type.shape) return fact;
  fact.shape.emplace();
  for (const Axis& axis : *type.shape) {
    fact.shape->push_back(axis.is_static() ? *axis.size : Dim::Unknown());
  }
  return fact;
}

}  // namespace

bool IsChecked(const Pass& pass) {
  const char* all = std::getenv("ONNXOPT_CHECK_PASSES");
  if (all != nullptr && std::string_view(all) == "1") return true;
  return std::ranges::none_of(BuiltinPasses(), [&](const BuiltinPass& builtin) {
    const std::unique_ptr<Pass> made = builtin.make();
    const Pass& other = *made;
    return typeid(other) == typeid(pass);
  });
}

absl::Status CheckEditedNode(const Node& node, const Shapes& shapes, const PassContext& context) {
  absl::Status status = CheckNode(node, shapes);
  if (!absl::IsUnimplemented(status)) return status;
  const absl::StatusOr<TargetSet> targets = TargetSet::Resolve(context);
  // Of an operator that ONNX has at another opset, a target's entry says nothing.
  const bool listed = FindOp(node) == nullptr && targets.ok() && targets->Lists(node);
  const bool known = listed || HasTrait(node, kPredatesOnnx) ||
                     context.extensions().FindKernel(node, Side::kHost) != nullptr ||
                     context.extensions().FindKernel(node, Side::kGpu) != nullptr;
  return known ? absl::OkStatus() : status;
}

void PassCheck::FindFaults(const Model& model, Report report) {
  const auto shapes = context_.analyses().Symbolic(model);
  if (!shapes.ok()) return report("inference", std::string(shapes.status().message()), nullptr);
  ForEachNode(model.graph(), [&](const Node& node) {
    if (node.domain == kPlanDomain) return;
    const auto [verdict, is_new] = verdicts_.try_emplace(Signature(node, **shapes));
    // A definition's shape rule sees more than the signature has.
    if (is_new || !node.domain.empty()) verdict->second = CheckEditedNode(node, **shapes, context_);
    if (!verdict->second.ok() && !unchecked_ops_.contains(node.op)) {
      const std::string_view why = verdict->second.message();
      report(absl::StrCat(node.op, ": ", why), absl::StrCat(node.Describe(), ": ", why), nullptr);
    }
    for (Value* output : node.outputs()) {
      if (output == nullptr || !Conflict(Declared(output->type), (**shapes)[*output])) continue;
      report(
          absl::StrCat("declared ", output->name),
          absl::StrCat(node.Describe(), ": it writes ", Printable((**shapes)[*output].ToString()),
                       ", but '", Printable(output->name), "' is declared as ",
                       Printable(output->type.ToString())),
          output);
    }
  });
}

void PassCheck::Before(const Model& model) {
  known_.clear();
  unchecked_ops_.clear();
  FindFaults(model, [&](const std::string& kind, std::string, Value*) { known_.insert(kind); });
  for (const std::unique_ptr<Function>& function : model.functions()) {
    if (function->domain == kPlanDomain && model.plan.stage == Stage::kPlain) continue;
    ForEachNode(function->body, [&](const Node& node) {
      const absl::Status status = CheckNode(node, Shapes());
      if (!status.ok() || function->domain != kPlanDomain) unchecked_ops_.insert(node.op);
    });
  }
}

absl::Status PassCheck::After(Model& model) {
  context_.analyses().Clear();  // No revision counts an assignment to a node's operator.
  if (known_.contains("inference")) return absl::OkStatus();
  absl::Status first;
  FindFaults(model, [&](const std::string& kind, std::string message, Value* declared) {
    if (known_.contains(kind)) return;
    // What a file declares of an inner value is only a hint, but a wrong one makes it invalid.
    if (declared != nullptr && !declared->is_output()) {
      declared->type = {};
    } else {
      first.Update(Invalid(message));
    }
  });
  return first;
}

}  // namespace onnxopt
