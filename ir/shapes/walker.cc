#include "ir/shapes/walker.h"

#include <algorithm>
#include <memory>

#include "ir/onnx/schemas.h"
#include "ir/shapes/tracking.h"
#include "ir/support/text.h"
#include "onnxopt/op.h"

namespace onnxopt {
namespace {

constexpr size_t kMaxRank = 256;  // Gather can double a rank at every node.
constexpr int kMaxCallDepth = 128;
constexpr int64_t kMaxCalledNodes = 20'000'000;

absl::Status CheckAttributes(const OpDef& def, const Node& node) {
  // Built-in definitions list only some.
  for (const Attribute& given : node.attributes()) {
    if (std::ranges::count(def.attributes, given.name, &Attribute::name) > 0) continue;
    if (node.domain == kPlanDomain || IsBuiltinOp(node.domain, node.op)) break;
    return Invalid("the definition of ", def.name, " lists no attribute '", Printable(given.name),
                   "'");
  }
  for (const Attribute& listed : def.attributes) {
    const Attribute* given = node.FindAttribute(listed.name);
    if (std::holds_alternative<std::monostate>(listed.data)) {
      if (given == nullptr) return Invalid("attribute '", listed.name, "' is missing");
    } else if (given != nullptr && given->data.index() != listed.data.index()) {
      return Invalid("attribute '", listed.name, "' must have the type of its default",
                     std::holds_alternative<float>(listed.data) ? ", a float" : "");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckInputs(const OpDef& def, const Site& site) {
  const int required = def.inputs.required >= 0 ? def.inputs.required : std::max(site.size(), 1);
  for (int slot = 0; slot < required; ++slot) {
    if (!site.has(slot)) return Invalid("input ", slot, " is missing");
  }
  DType shared = DType::kUndefined;
  for (int slot = 0; slot < site.size(); ++slot) {
    const Fact& fact = site[slot];
    if ((def.traits & kContainers) == 0 && !fact.is_tensor() && fact.kind != TypeKind::kUnknown &&
        fact.kind != TypeKind::kSparseTensor) {
      return Invalid("input ", slot, " must be a tensor, but is ", fact.ToString());
    }
    if (fact.dtype == DType::kUndefined) continue;
    if (HasSlot(def.inputs.integers, slot) && fact.dtype != DType::kInt64 &&
        fact.dtype != DType::kInt32) {
      return Invalid("input ", slot, " must hold int32 or int64, but is ", fact.ToString());
    }
    if (!HasSlot(def.inputs.same_type, slot)) continue;
    if (shared != DType::kUndefined && shared != fact.dtype) {
      return Invalid("inputs mix ", DTypeName(shared), " and ", DTypeName(fact.dtype),
                     "; cast one of them");
    }
    shared = fact.dtype;
  }
  return absl::OkStatus();
}

// Refuses sizes that no tensor can have, and notes that the others are not negative.
absl::Status CheckSizes(Fact& fact) {
  if (!fact.shape) return absl::OkStatus();
  if (fact.shape->size() > kMaxRank) return Invalid("a tensor has more than ", kMaxRank, " axes");
  // Constant sizes count even beside a zero, so that no stride overflows.
  int64_t bits = std::max(BitWidth(fact.dtype), 8);
  for (Dim& size : *fact.shape) {
    const int64_t most = size.upper_bound();
    if (most < 0) return Invalid("a size is negative in ", fact.ToString());
    if (size.is_constant() ? most > 0 && __builtin_mul_overflow(bits, most, &bits)
                           : size.overflowed()) {
      return Invalid("the sizes of ", fact.ToString(), " overflow");
    }
    if (!size.is_constant()) size = size.AtLeast(0);
  }
  return absl::OkStatus();
}

// For the few operators that ONNX defines and that have no rule here.
void InferByOnnx(Site& site) {
  if (site.node().num_inputs() != site.size()) return;
  std::vector<Type> inputs;
  inputs.reserve(site.size());
  for (int slot = 0; slot < site.size(); ++slot) {
    inputs.push_back(site[slot].is_tensor() ? TypeOf(site[slot]) : Type());
  }
  const absl::StatusOr<std::vector<Type>> types = InferWithOnnx(site.node(), inputs);
  for (int slot = 0; types.ok() && slot < std::ssize(*types); ++slot) {
    if (Fact* fact = site.output(slot)) *fact = DeclaredFact((*types)[slot]);
  }
}

void LoadWeight(const Value& weight, Fact& fact) {
  fact = Fact();
  fact.kind = TypeKind::kTensor;
  fact.source = Source::kWeights;
  if (const SparseTensor* sparse = weight.sparse_initializer()) {
    fact.dtype = sparse->values.dtype();
    fact.shape = ToShape(sparse->dims);
  } else if (const Tensor* tensor = weight.initializer()) {
    fact.dtype = tensor->dtype();
    fact.shape = ToShape(tensor->dims());
    if (tensor->has_data()) fact.constant = *tensor;
    ElementsFromConstant(fact);
  }
}

bool HasReferences(const Node& node) {
  return std::ranges::any_of(node.attributes(), [](const Attribute& attribute) {
    return std::holds_alternative<Attribute::Reference>(attribute.data);
  });
}

// Such a graph stands in the caller's scope, so its results are unknown until the call is inlined.
bool TakesGraphFromCaller(const Node& node) {
  constexpr int kGraph = 5, kGraphs = 10;  // Of AttributeProto's types.
  return std::ranges::any_of(node.attributes(), [](const Attribute& attribute) {
    const auto* reference = std::get_if<Attribute::Reference>(&attribute.data);
    return reference != nullptr && (reference->type == kGraph || reference->type == kGraphs);
  });
}

// A node of `scratch` with the operator of `node` and the attributes that it has in this call.
const Node& ResolveReferences(const Node& node, const Frame& frame, Model& scratch) {
  scratch.SetOpset(node.domain, node.opset());
  scratch.ops = node.graph().model().ops;
  Node& resolved = scratch.graph().AddNode(node.op, {});
  resolved.domain = node.domain;
  resolved.overload = node.overload;
  for (const Attribute& attribute : node.attributes()) {
    const Attribute* value = &attribute;
    if (const auto* reference = std::get_if<Attribute::Reference>(&attribute.data)) {
      value = frame.call->FindAttribute(reference->name);
      for (const Attribute& fallback : frame.function->attributes) {
        if (value == nullptr && fallback.name == reference->name) value = &fallback;
      }
    }
    if (value != nullptr && !std::holds_alternative<std::monostate>(value->data) &&
        !std::holds_alternative<Graph*>(value->data) &&
        !std::holds_alternative<std::vector<Graph*>>(value->data)) {
      resolved.SetAttribute({attribute.name, value->data});
    }
  }
  return resolved;
}

void ApplyDeclaredType(const Value& value, Fact& fact) {
  if (fact.kind != TypeKind::kUnknown && fact.dtype != DType::kUndefined) return;
  const Fact declared = FactOf(value.type);
  if (fact.kind == TypeKind::kUnknown) fact.kind = declared.kind;
  if (fact.kind != declared.kind) return;
  if (fact.dtype == DType::kUndefined) fact.dtype = declared.dtype;
  if (fact.item_kind == TypeKind::kUnknown) fact.item_kind = declared.item_kind;
}

Source SourceOf(const Site& site) {
  const Node& node = site.node();
  Source source = Source::kWeights;
  for (int slot = 0; slot < site.size(); ++slot) {
    if (!site.has(slot) || site[slot].source <= source) continue;
    const bool by_size = IsShapeOnlySlot(node, slot) && !site[slot].size_depends_on_data();
    source = by_size ? Source::kSizes : site[slot].source;
  }
  return source != Source::kData && IsRandom(node) ? Source::kData : source;
}

void ForgetFloatElements(Fact& fact) {
  if (fact.elements && IsFloat(fact.dtype)) fact.elements.reset();
}

void ForgetFloatElements(Graph& graph, Shapes& shapes) {
  ForEachGraph(graph, [&](const Graph& inner) {
    ForEachValue(inner, [&](const Value& value) { ForgetFloatElements(shapes.Mutable(value)); });
  });
}

// Up to IR version 3 every weight is listed as an input, and none can be overridden.
bool IsFixed(const Value& value) {
  return value.is_weight() && (!value.is_input() || value.graph().model().ir_version < 4);
}

absl::StatusOr<Fact> FactOfInput(const Value& input, int position, const InputShapes& bound) {
  Fact fact = FactOf(input.type);
  if (const Tensor* fallback = input.initializer(); fallback && fact.kind == TypeKind::kUnknown) {
    fact.kind = TypeKind::kTensor;
    fact.dtype = fallback->dtype();
  }
  const auto found = bound.find(input.name);
  const Dims* sizes = found != bound.end() ? &found->second : nullptr;
  const std::optional<std::vector<Axis>>& axes = input.type.shape;
  if (fact.kind == TypeKind::kUnknown && sizes != nullptr) fact.kind = TypeKind::kTensor;
  if (!fact.is_tensor() || (!axes && sizes == nullptr)) return fact;
  const auto mismatch = [&] {
    return Invalid("it is declared as ", input.type.ToString(), ", but given the shape ",
                   FormatShape(ToShape(*sizes)));
  };
  if (axes && sizes != nullptr && axes->size() != sizes->size()) return mismatch();
  Shape& shape = fact.shape.emplace();
  for (int axis = 0; axis < (axes ? std::ssize(*axes) : std::ssize(*sizes)); ++axis) {
    const Axis* declared = axes ? &(*axes)[axis] : nullptr;
    const int64_t given = sizes != nullptr ? (*sizes)[axis] : -1;
    if (declared != nullptr && declared->is_static()) {
      if (given >= 0 && given != *declared->size) return mismatch();
      shape.emplace_back(*declared->size);
    } else if (given >= 0) {
      shape.emplace_back(given);
    } else {
      const bool named = declared != nullptr && declared->name && !declared->name->empty();
      shape.push_back(Dim::Symbol({position, axis},
                                  named ? *declared->name : absl::StrCat(input.name, ".", axis)));
    }
  }
  RETURN_IF_ERROR(CheckSizes(fact));
  return fact;
}

}  // namespace

void Walker::InferWeights(const Graph& graph, Frame& frame) {
  for (const Value* weight : graph.initializers()) {
    if (!weight->is_input()) LoadWeight(*weight, frame.shapes.Mutable(*weight));
  }
}

absl::StatusOr<Fact> Walker::InferInput(const Value& input, int position,
                                        const InputShapes& sizes) {
  absl::StatusOr<Fact> fact = Fact();
  if (IsFixed(input)) {
    LoadWeight(input, *fact);
  } else {
    fact = FactOfInput(input, position, sizes);
  }
  return fact.ok() ? fact : Within(absl::StrCat("input '", input.name, "'"), fact.status());
}

absl::Status Walker::InferGraph(const Graph& graph, Frame& frame, OnError on_error) {
  InferWeights(graph, frame);
  absl::Status first;
  for (const Node& node : graph.nodes()) {
    const absl::Status status = InferNode(node, frame, on_error);
    if (!limit_error_.ok()) return limit_error_;
    if (status.ok()) continue;
    if (first.ok()) first = Within(node.Describe(), status);
    if (on_error == OnError::kStop) break;
  }
  return first;
}

absl::Status Walker::InferNode(const Node& node, Frame& frame, OnError on_error) {
  absl::InlinedVector<const Fact*, 8> inputs;
  for (const Value* input : node.inputs()) {
    const bool omitted =
        input == nullptr || (frame.call != nullptr && frame.omitted.contains(input));
    inputs.push_back(omitted ? nullptr : &frame.shapes[*input]);
  }
  absl::InlinedVector<Fact*, 4> outputs;
  for (const Value* output : node.outputs()) {
    Fact* fact = outputs.emplace_back(output != nullptr ? &frame.shapes.Mutable(*output) : nullptr);
    if (fact != nullptr && node.graph().parent() != nullptr) *fact = Fact();  // Seen before.
  }
  std::unique_ptr<Model> scratch;
  if (frame.call != nullptr && HasReferences(node)) scratch = std::make_unique<Model>();
  Site site(scratch ? ResolveReferences(node, frame, *scratch) : node, inputs, outputs);
  absl::Status status;
  if (!scratch || !TakesGraphFromCaller(node)) {
    status = node.subgraphs().empty() ? InferPlain(site, node.graph().model(), /*evaluate=*/true)
                                      : InferNested(node, site, frame, on_error);
  }
  for (int slot = 0; slot < node.num_outputs(); ++slot) {
    Fact* fact = outputs[slot];
    if (fact == nullptr) continue;
    if (!status.ok()) *fact = Fact();
    ApplyDeclaredType(*node.output(slot), *fact);
  }
  RefineNode(node, site, frame);
  return status;
}

absl::Status Walker::InferPlain(Site& site, const Model& model, bool evaluate) {
  const Node& node = site.node();
  const OpDef* def = FindOp(node);
  const bool has_rule =
      def != nullptr && def->infer && ((def->traits & kForeign) == 0 || CheckVariant(node).ok());
  // A model may define an operator that ONNX gained only after its opset.
  if (!has_rule || (node.domain != kPlanDomain && !model.functions().empty())) {
    if (const Function* function = model.FindFunction(node)) {
      return InferFunctionCall(*function, site);
    }
  }
  if (!has_rule) {
    if (node.domain.starts_with("ai.onnx.") && IsKnownOp(node)) InferByOnnx(site);
    return absl::OkStatus();
  }
  RETURN_IF_ERROR(CheckInputs(*def, site));
  RETURN_IF_ERROR(CheckAttributes(*def, node));
  RETURN_IF_ERROR(def->infer(site));
  const Source source = evaluate ? SourceOf(site) : Source::kData;
  for (int slot = 0; slot < site.num_outputs(); ++slot) {
    if (Fact* fact = site.output(slot)) {
      RETURN_IF_ERROR(CheckSizes(*fact));
      fact->source = source;
    }
  }
  if (evaluate && def->follow && site.output(0) != nullptr && TracksElements(*site.output(0))) {
    def->follow(site);
    for (int slot = 0; slot < site.num_outputs(); ++slot) {
      if (Fact* fact = site.output(slot)) ConstantFromElements(*fact);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Shapes> Walker::InferBody(const Function& function, const Operands& call) {
  const Graph& body = function.body;
  called_nodes_ += body.num_nodes() + 1;
  if (call_depth_ >= kMaxCallDepth || called_nodes_ > kMaxCalledNodes) {
    return limit_error_ =
               Invalid("function '", function.name, "' is called more than ", kMaxCallDepth,
                       " deep, or calls expand to more than ", kMaxCalledNodes, " nodes");
  }
  Shapes shapes = Shapes::ForBody(body.return_node().graph());
  Frame frame{shapes, &call.node(), &function};
  for (int slot = 0; slot < std::ssize(body.inputs()); ++slot) {
    if (!call.has(slot)) frame.omitted.insert(body.inputs()[slot]);
    Fact& fact = shapes.Mutable(*body.inputs()[slot]) = call[slot];
    ElementsFromConstant(fact);
  }
  ++call_depth_;
  const absl::Status status = InferGraph(body, frame, OnError::kStop);
  --call_depth_;
  if (!status.ok()) return status;
  return shapes;
}

absl::Status Walker::InferFunctionCall(const Function& function, Site& site) {
  ASSIGN_OR_RETURN(const Shapes inner, InferBody(function, site));
  const absl::Span<Value* const> results = function.body.outputs();
  // The call reads all of its inputs, whichever of them a result follows from.
  Source source = Source::kWeights;
  for (int slot = 0; slot < site.size(); ++slot) {
    if (site.has(slot)) source = std::max(source, site[slot].source);
  }
  for (int slot = 0; slot < std::ssize(results); ++slot) {
    if (Fact* fact = site.output(slot); fact != nullptr && results[slot] != nullptr) {
      *fact = inner[*results[slot]];
      fact->source = std::max(fact->source, source);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Shapes> Walker::InferModel(const Model& model, const InputShapes& inputs,
                                          OnError on_error) {
  Shapes shapes(std::vector<Fact>(model.value_id_limit()));
  Graph& graph = model.graph();
  for (int position = 0; position < std::ssize(graph.inputs()); ++position) {
    const Value& input = *graph.inputs()[position];
    ASSIGN_OR_RETURN(shapes.Mutable(input), InferInput(input, position, inputs));
    if (!IsFixed(input)) RefineInput(input, shapes.Mutable(input));
  }
  Frame frame{shapes};
  const absl::Status status = InferGraph(graph, frame, on_error);
  RETURN_IF_ERROR(on_error == OnError::kStop ? status : limit_error_);
  ForgetFloatElements(graph, shapes);
  return shapes;
}

void Walker::InferSource(const Value& value, Shapes& shapes) {
  Fact& fact = shapes.Mutable(value);
  if (IsFixed(value)) {
    LoadWeight(value, fact);
  } else {
    const absl::Span<Value* const> inputs = value.graph().inputs();
    const auto position = static_cast<int>(std::ranges::find(inputs, &value) - inputs.begin());
    fact = FactOfInput(value, position, {}).value_or(Fact());
  }
  ForgetFloatElements(fact);
}

absl::Status Walker::InferAgain(const Node& node, Shapes& shapes) {
  called_nodes_ = repeated_nodes_ = 0;
  for (const Value* output : node.outputs()) {
    if (output != nullptr) shapes.Mutable(*output) = Fact();
  }
  Frame frame{shapes};
  absl::Status status = InferNode(node, frame, OnError::kGoOn);
  for (const Value* output : node.outputs()) {
    if (output != nullptr) ForgetFloatElements(shapes.Mutable(*output));
  }
  for (Graph* subgraph : node.subgraphs()) ForgetFloatElements(*subgraph, shapes);
  return status;
}

void AgreedWalker::RefineNode(const Node& /*node*/, Site& site, Frame& /*frame*/) {
  const std::optional<Dispute> dispute = FindDispute(site);
  for (int slot = 0; dispute && slot < site.num_outputs(); ++slot) {
    Fact* fact = site.output(slot);
    if (fact == nullptr) continue;
    fact->elements.reset();
    fact->constant.reset();
    if (dispute->over == Dispute::Over::kRank) fact->shape.reset();
    if (dispute->over != Dispute::Over::kSizes || !fact->shape) continue;
    for (Dim& size : *fact->shape) size = Dim::Unknown();
  }
}

absl::StatusOr<Shapes> InferAgreedShapes(const Model& model) {
  return AgreedWalker().InferModel(model, {}, OnError::kGoOn);
}

absl::StatusOr<Shapes> InferShapes(const Model& model, const InputShapes& inputs) {
  return Walker().InferModel(model, inputs, OnError::kStop);
}

absl::StatusOr<std::vector<Fact>> InferOutputs(const Node& node,
                                               absl::Span<const Datum* const> inputs) {
  absl::InlinedVector<Fact, 4> given;
  given.reserve(inputs.size());
  absl::InlinedVector<const Fact*, 8> slots;
  for (const Datum* input : inputs) {
    slots.push_back(input != nullptr ? &given.emplace_back(FactOf(*input)) : nullptr);
  }
  return InferOutputs(node, slots);
}

absl::StatusOr<std::vector<Fact>> InferOutputs(const Node& node,
                                               absl::Span<const Fact* const> inputs) {
  std::vector<Fact> facts(node.num_outputs());
  absl::InlinedVector<Fact*, 4> outputs;
  for (Fact& fact : facts) outputs.push_back(&fact);
  Site site(node, inputs, outputs);
  RETURN_IF_ERROR(Walker().InferPlain(site, node.graph().model(), /*evaluate=*/false));
  for (int slot = 0; slot < node.num_outputs(); ++slot) {
    if (node.output(slot) != nullptr) ApplyDeclaredType(*node.output(slot), facts[slot]);
    facts[slot].elements.reset();
  }
  return facts;
}

absl::Status InferNode(const Node& node, Shapes& facts) {
  absl::InlinedVector<const Fact*, 8> inputs;
  for (const Value* input : node.inputs()) inputs.push_back(input ? &facts[*input] : nullptr);
  ASSIGN_OR_RETURN(std::vector<Fact> results, InferOutputs(node, inputs));
  for (int slot = 0; slot < node.num_outputs(); ++slot) {
    if (node.output(slot) != nullptr) facts.Mutable(*node.output(slot)) = std::move(results[slot]);
  }
  return absl::OkStatus();
}

absl::StatusOr<Shapes> InferCall(const Node& call, const Shapes& shapes) {
  Function* function = call.graph().model().FindFunction(call);
  if (function == nullptr) return Invalid(call.Describe(), " calls no local function");
  ASSIGN_OR_RETURN(Shapes inner, Walker().InferBody(*function, {call, shapes}));
  ForgetFloatElements(function->body, inner);
  return inner;
}

}  // namespace onnxopt
