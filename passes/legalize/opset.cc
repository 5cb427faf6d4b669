// Most new versions of an operator only admit more types or add an attribute, and ONNX's schemas
// tell whether a node fits one. Its definition knows the other changes: attributes that became
// inputs, and the few places where the same text came to mean something else.
//
// ONNX's own converter is not used: it lacks many steps down, drops local functions, and relabels
// nodes whose meaning changed.
#include "passes/legalize/opset.h"

#include <algorithm>

#include "onnxopt/elements.h"
#include "onnxopt/status.h"
#include "passes/legalize/widen.h"

namespace onnxopt {
namespace {

// Below this opset, axes and indices are not always free to be negative, nor inputs to be absent.
constexpr int kLowestSafeOpset = 13;
constexpr int kFirstWithBroadcasting = 7;

// Whether an attribute asks for nothing that the operator did not do before it had it.
bool IsNeutral(const Node& node, const std::string& name, DType result) {
  constexpr std::string_view kOffAtZero[] = {
      "allowzero",    "antialias", "block_size", "layout",       "noop_with_empty_axes",
      "output_dtype", "precision", "start",      "training_mode"};
  if (name == "saturate" || name == "round_mode") return !IsFloat(result) || BitWidth(result) > 8;
  if (std::ranges::count(kOffAtZero, name) > 0) return node.GetInt(name, -1) == 0;
  if (name == "dilations") {
    return std::ranges::all_of(node.GetInts(name), [](int64_t step) { return step == 1; });
  }
  if (name == "spatial") return node.GetInt(name, -1) == 1;
  if (name == "keep_aspect_ratio_policy") return node.GetString(name, "") == "stretch";
  return name == "reduction" && HasTrait(node, kSelects) && node.GetString(name, "") == "none";
}

absl::Status MakeInput(Expansion& b, Node& copy, const MovedAttribute& moved) {
  Value* input = nullptr;
  if (const auto* integers = copy.Get<std::vector<int64_t>>(moved.name)) {
    input = b.Ints(*integers);
  } else if (const auto* integer = copy.Get<int64_t>(moved.name)) {
    input = b.Ints({*integer});
  } else if (const auto* reals = copy.Get<std::vector<float>>(moved.name)) {
    input = b.Constant(Tensor::Of(DType::kFloat32, {std::ssize(*reals)}, *reals));
  } else if (const auto* real = copy.Get<float>(moved.name)) {
    if (!IsNumeric(b.dtype())) return Unsupported("its element type is unknown");
    input = b.Number(*real);
  }
  if (input != nullptr) copy.SetInput(moved.slot, input);
  copy.RemoveAttribute(moved.name);
  return absl::OkStatus();
}

// Only lists of integers became inputs after kLowestSafeOpset.
absl::Status MakeAttribute(Node& copy, const MovedAttribute& moved) {
  const Value* input = copy.input(moved.slot);
  if (input == nullptr) return absl::OkStatus();
  if (input->constant() == nullptr) return Unsupported("its ", moved.name, " are no constants");
  ASSIGN_OR_RETURN(std::vector<int64_t> values, ReadInt64s(*input->constant()));
  copy.RemoveInput(moved.slot);
  if (values.empty()) return absl::OkStatus();
  copy.RemoveAttribute("noop_with_empty_axes");
  copy.SetAttribute({moved.name, std::move(values)});
  return absl::OkStatus();
}

// The node as one node of another opset.
absl::StatusOr<Body> Translate(const Node& node, const Shapes& shapes, int to) {
  const int from = node.opset();
  const OpDef none;
  const OpDef& def = FindOp(node) != nullptr ? *FindOp(node) : none;
  // One that was retired may be adapted into its successor.
  if (!SinceVersion("", node.op, to) && !(to > from && def.adapt)) {
    return Unsupported("the operator does not exist there");
  }
  Expansion b(node, shapes, to);
  if (const std::optional<Dispute> dispute = FindDispute(b.in())) {
    return Unsupported("runtimes disagree on ", dispute->subject);
  }
  const bool defined = SinceVersion("", node.op, from) ||
                       (HasTrait(node, kPredatesOnnx) && !node.graph().model().FindFunction(node));
  if (!defined || std::min(from, to) < kFirstWithBroadcasting ||
      (to < std::min(from, kLowestSafeOpset) && !HasTrait(node, kTimeless))) {
    return Unsupported("its meaning is not known to be the same there");
  }
  Node& copy = b.AddLike(node, b.inputs());
  for (const MovedAttribute& moved : def.moved) {
    if (!b.Crosses(moved.opset)) continue;
    RETURN_IF_ERROR(to > from ? MakeInput(b, copy, moved) : MakeAttribute(copy, moved));
  }
  if (def.adapt) RETURN_IF_ERROR(def.adapt(b, copy, b.dtype()));
  const DType result = node.output() != nullptr ? b.result(0).dtype : DType::kUndefined;
  for (const Attribute& attribute : node.attributes()) {
    if (IsNeutral(node, attribute.name, result)) copy.RemoveAttribute(attribute.name);
  }
  while (copy.num_inputs() > 0 && copy.inputs().back() == nullptr) {
    copy.RemoveInput(copy.num_inputs() - 1);
  }
  for (int slot = 0; slot < copy.num_outputs(); ++slot) b.SetResult(slot, copy.output(slot));
  ASSIGN_OR_RETURN(Body body, std::move(b).Finish());
  ASSIGN_OR_RETURN(const Shapes inner, CheckBody(body, node, shapes));
  for (const Node& moved : body.model->graph().nodes()) {
    const std::optional<Dispute> dispute = FindDispute({moved, inner});
    if (dispute) return Unsupported("runtimes disagree there on ", dispute->subject);
  }
  return body;
}

bool Changes(const Node& node, int opset) {
  if (!node.domain.empty() || opset == node.opset()) return false;
  if (node.Is("Constant")) return opset < kLowestSafeOpset && !node.FindAttribute("value");
  const std::optional<int> since = SinceVersion("", node.op, node.opset());
  if (since != SinceVersion("", node.op, opset)) return true;
  // Of an operator that ONNX does not define, nobody knows at which opsets it exists, unless the
  // model defines it. ONNX Runtime has this one at all of them.
  return !since && node.graph().model().FindFunction(node) == nullptr &&
         node.op != "SimplifiedLayerNormalization";
}

absl::StatusOr<Body> Moved(Body body, int opset) {
  if (body.model->opset() == opset) return body;
  ASSIGN_OR_RETURN(const Shapes shapes, InferShapes(*body.model));
  RETURN_IF_ERROR(MoveToOpset(*body.model, shapes, opset, Missing::kExpand));
  return body;
}

absl::StatusOr<Body> BodyAt(const Node& node, const Shapes& shapes, int opset, Missing missing) {
  absl::StatusOr<Body> same = Translate(node, shapes, opset);
  const bool is_defined = SinceVersion("", node.op, node.opset()) || HasTrait(node, kForeign);
  if (same.ok() || missing == Missing::kRefuse || !is_defined ||
      std::min(opset, node.opset()) < kFirstWithBroadcasting) {
    return same;
  }
  absl::StatusOr<Body> body = ExpandAt(node, shapes, opset);
  if (body.ok() && CheckBody(*body, node, shapes).ok()) return body;
  // Half precision is expanded in float.
  std::vector<Body> widened = Widen(node, shapes);
  if (widened.empty() || !IsHalf(shapes[*node.input(0)].dtype)) return same;
  body = Moved(std::move(widened[0]), opset);
  return body.ok() ? std::move(body) : std::move(same);
}

}  // namespace

absl::StatusOr<Body> ExpandAt(const Node& node, const Shapes& shapes, int opset) {
  ASSIGN_OR_RETURN(Body body, Expand(node, shapes, opset));
  return Moved(std::move(body), opset);
}

absl::Status MoveToOpset(Model& model, const Shapes& shapes, int opset, Missing missing) {
  for (const auto& function : model.functions()) {
    if (AnyNode(function->body, [&](const Node& node) { return Changes(node, opset); }))
      return Unsupported("function ", function->name, " would change; inline it first");
  }
  std::vector<Node*> changed;
  ForEachNode(model.graph(), [&](Node& node) {
    if (Changes(node, opset)) changed.push_back(&node);
  });
  std::vector<std::pair<Node*, Body>> bodies;
  for (Node* node : changed) {
    if (!node->subgraphs().empty()) {
      // Control flow only came to admit more types, but for Scan's batch axis at opset 8.
      const int least = opset < model.opset() ? kLowestSafeOpset : (node->Is("Scan") ? 9 : 1);
      if (std::min(opset, model.opset()) >= least && SinceVersion("", node->op, opset)) continue;
      return Unsupported(node->Describe(), ": the operator's meaning changed in between");
    }
    absl::StatusOr<Body> body = BodyAt(*node, shapes, opset, missing);
    if (!body.ok()) return Within(node->Describe(), body.status());
    bodies.emplace_back(node, *std::move(body));
  }

  Namer namer(model.graph());
  for (const auto& [node, body] : bodies) ReplaceWithBody(*node, body, namer);
  model.SetOpset("", opset);
  for (const auto& function : model.functions()) {
    for (OpsetImport& entry : function->opsets) {
      if (entry.domain.empty() || entry.domain == "ai.onnx") entry.version = opset;
    }
  }
  model.Touch();
  return absl::OkStatus();
}

}  // namespace onnxopt
