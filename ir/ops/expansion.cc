// Saying one node with others.
#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "onnxopt/elements.h"
#include "onnxopt/op.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

bool Covers(Expands expands, DType dtype) {
  if (expands == Expands::kAll || dtype == DType::kFloat32 || dtype == DType::kFloat64) return true;
  if (expands == Expands::kAllButHalf) return !IsHalf(dtype);
  return expands == Expands::kNumbers ? IsNumeric(dtype)
                                      : expands == Expands::kFloats && IsHalf(dtype);
}

}  // namespace

Expansion::Expansion(const Node& node, const Shapes& shapes, int opset)
    : Builder(nullptr), shapes_(shapes), in_(node, shapes), results_(node.num_outputs()) {
  body_.model = std::make_unique<Model>();
  body_.model->ops = node.graph().model().ops;
  graph_ = &body_.model->graph();
  if (!node.domain.empty()) model().SetOpset(node.domain, node.opset());
  UseOpset(opset);
  for (int slot = 0; slot < in_.size(); ++slot) {
    Value* operand = nullptr;
    if (in_.has(slot))
      operand = &graph_->AddInput(ValueName(""), TypeOf(*node.input(slot), shapes));
    const std::optional<Tensor>& constant = in_[slot].constant;
    body_.operands.push_back(constant && constant->has_data() ? Constant(*constant) : operand);
  }
}

std::string Expansion::ValueName(std::string_view /*wanted*/) {
  return absl::StrCat("v", model().value_id_limit());
}

int64_t Expansion::SizeOf(int64_t axis) const {
  return axis >= 0 && axis < rank() ? (*in_[0].shape)[axis].constant().value_or(-1) : -1;
}

Value* Expansion::Parameter(std::string_view attribute) {
  const Attribute::Data data = AttributeOrDefault(node(), attribute);
  if (const auto* integer = std::get_if<int64_t>(&data))
    return Number(static_cast<double>(*integer));
  if (const auto* real = std::get_if<float>(&data)) return Number(*real);
  Fail(Invalid("it has no numeric attribute '", attribute, "'"));
  return Number(0);
}

void Expansion::SetResult(int slot, Value* value) {
  if (slot < std::ssize(results_)) results_[slot] = value;
}

absl::StatusOr<Body> Expansion::Finish() && {
  // Such a read must go first, or the value would list it after the body is gone.
  ForEachNode(*graph_, [&](Node& member) {
    for (int slot = 0; slot < member.num_inputs(); ++slot) {
      if (member.input(slot) == nullptr || &member.input(slot)->graph().model() == &model())
        continue;
      member.SetInput(slot, nullptr);
      Fail(Invalid("it reads a value of the model; build on Expansion::input"));
    }
  });
  RETURN_IF_ERROR(Within("its expansion", error_));
  for (int slot = 0; slot < std::ssize(results_); ++slot) {
    if (node().output(slot) == nullptr) continue;
    Value* value = results_[slot];
    if (value == nullptr) return Unsupported("its expansion does not apply here");
    if (&value->graph() != graph_) return Invalid("its expansion returns a value of the model");
    // Each result needs a writer of its own, to take over a name.
    const bool own = value->producer() != nullptr && !value->is_output();
    graph_->AddOutput(own ? *value : *Add("Identity", {value}));
  }
  for (Node* next = graph_->return_node().previous(); !next->is_return();) {
    Node& member = *std::exchange(next, next->previous());
    if (IsUnread(member)) graph_->EraseNode(member);
  }
  return std::move(body_);
}

absl::StatusOr<Body> Expand(const Node& node, const Shapes& shapes, int opset) {
  const OpDef* def = FindOp(node);
  if (def == nullptr || !def->expand) return Unsupported("it has no expansion");
  RETURN_IF_ERROR(CheckVariant(node));
  const Operands in(node, shapes);
  for (int slot = 0; slot < std::max(def->inputs.required, in.size()); ++slot) {
    if (in.has(slot) ? in[slot].dtype != DType::kUndefined : slot >= def->inputs.required) continue;
    return Unsupported("its expansion needs the type of input ", slot);
  }
  if (!Covers(def->expands, in[0].dtype)) {
    return Unsupported("its expansion does not hold for ", DTypeName(in[0].dtype));
  }
  if (const std::optional<Dispute> dispute = FindDispute(in)) {
    return Unsupported("runtimes disagree on ", dispute->subject);
  }
  Expansion expansion(node, shapes, opset);
  expansion.SetResult(0, def->expand(expansion));
  return std::move(expansion).Finish();
}

absl::Status ByExpansion(Site& site) {
  constexpr int kMaxDepth = 16;
  thread_local int depth = 0;
  if (depth == kMaxDepth) return Invalid("its expansion never comes to other operators");
  ++depth;
  const absl::Cleanup leave = [] { --depth; };

  // The site's node gives no more than the operator and the attributes.
  Model scratch;
  const Node& original = site.node();
  scratch.ops = original.graph().model().ops;
  scratch.SetOpset(original.domain, site.opset());
  Node& node = scratch.graph().AddNode(original.op, {});
  node.domain = original.domain;
  if (!original.subgraphs().empty()) return absl::OkStatus();
  for (const Attribute& attribute : original.attributes()) node.SetAttribute(attribute);
  std::vector<Fact> facts;
  for (int slot = 0; slot < site.size(); ++slot) {
    node.AddInput(site.has(slot) ? &scratch.graph().AddInput("") : nullptr);
    if (!site.has(slot)) continue;
    if (site[slot].dtype == DType::kUndefined) return absl::OkStatus();
    facts.push_back(site[slot]);
  }
  for (int slot = 0; slot < site.num_outputs(); ++slot) {
    site.output(slot) != nullptr ? void(node.AddOutput("")) : node.AddOmittedOutput();
  }
  const OpDef* def = FindOp(node);
  if (def == nullptr || !def->expand) return Invalid("its shape rule needs an expansion");
  const Shapes outer(facts);
  Expansion expansion(node, outer, OpsetForExpansions(original.graph().model()));
  expansion.SetResult(0, def->expand(expansion));
  const absl::StatusOr<Body> body = std::move(expansion).Finish();
  if (!body.ok()) return absl::IsUnimplemented(body.status()) ? absl::OkStatus() : body.status();

  const Graph& graph = body->model->graph();
  Shapes inner(std::vector<Fact>(body->model->value_id_limit()));
  for (size_t at = 0; at < facts.size(); ++at) inner.Mutable(*graph.inputs()[at]) = facts[at];
  for (const Value* weight : graph.initializers()) {
    inner.Mutable(*weight) = FactOf(*weight->initializer());
  }
  for (const Node& member : graph.nodes()) {
    if (!member.subgraphs().empty()) continue;
    RETURN_IF_ERROR(Within("the " + member.op + " of its expansion", InferNode(member, inner)));
  }
  const auto* result = graph.outputs().begin();
  for (int slot = 0; slot < site.num_outputs(); ++slot) {
    if (site.output(slot) == nullptr) continue;
    const Fact& made = inner[**result++];
    if (made.is_tensor()) RETURN_IF_ERROR(site.Set(slot, made.dtype, made.shape));
  }
  return absl::OkStatus();
}

int OpsetForExpansions(const Model& model) {
  constexpr int kUsualOpset = 18;
  return model.opset() >= 7 ? model.opset() : kUsualOpset;
}

absl::StatusOr<Shapes> CheckBody(const Body& body, const Node& node, const Shapes& shapes) {
  ASSIGN_OR_RETURN(Shapes inner, InferShapes(*body.model));
  const Graph& graph = body.model->graph();
  for (const Node& member : graph.nodes()) RETURN_IF_ERROR(CheckNode(member, inner));
  const auto* result = graph.outputs().begin();
  for (const Value* output : node.outputs()) {
    if (output == nullptr) continue;
    // The two models have symbols of their own, so only constant sizes can be compared.
    Fact made = inner[**result++];
    for (int axis = 0; axis < made.rank(); ++axis) {
      if (!(*made.shape)[axis].is_constant()) (*made.shape)[axis] = Dim::Unknown();
    }
    if (!Conflict(made, shapes[*output])) continue;
    return Unsupported("a result would be ", made.ToString(), ", not ", shapes[*output].ToString());
  }
  return inner;
}

std::vector<Node*> ReplaceWithBody(Node& node, const Body& body, Namer& namer) {
  std::vector<Value*> results;
  std::ranges::copy_if(node.outputs(), std::back_inserter(results), [](Value* v) { return v; });
  const std::string stem = node.name.empty() && !results.empty() ? results[0]->name : node.name;
  const Graph& graph = body.model->graph();

  ValueMapping mapping;
  for (int slot = 0; slot < node.num_inputs(); ++slot)
    mapping[body.operands[slot]] = node.input(slot);
  for (const Value* weight : graph.initializers()) {
    if (weight->uses().empty() || mapping.contains(weight)) continue;
    mapping[weight] =
        &node.graph().AddInitializer(namer.ValueName(stem + "/constant"), *weight->initializer());
  }
  std::vector<Node*> added;
  bool name_is_free = true;
  for (const Node& member : graph.nodes()) {
    Node& copy = *added.emplace_back(&CloneNode(member, node.graph(), &node, mapping));
    if (copy.opset() == 0) copy.graph().model().SetOpset(copy.domain, member.opset());
    const std::string name = absl::StrCat(stem, "/", copy.op);
    const bool heir = (copy.op == node.op || graph.num_nodes() == 1) && name_is_free;
    name_is_free &= !heir;
    copy.name = heir ? node.name : namer.NodeName(name);
    copy.annotations = node.annotations;
    for (Value* output : copy.outputs()) {
      if (output != nullptr) output->name = namer.ValueName(name + "_output");
    }
  }
  for (size_t i = 0; i < results.size(); ++i) TakeOver(*results[i], *mapping[graph.outputs()[i]]);
  node.graph().EraseNode(node);
  return added;
}

}  // namespace onnxopt
