#include "ir/onnx/schemas.h"

#include "absl/container/flat_hash_set.h"
#include "ir/onnx/codec.h"
#include "ir/support/text.h"
#include "onnx/defs/schema.h"
#include "onnx/shape_inference/implementation.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

using NodeProtos = google::protobuf::RepeatedPtrField<onnx::NodeProto>;

const onnx::OpSchema* FindSchema(std::string_view domain, std::string_view op, int opset) {
  return onnx::OpSchemaRegistry::Schema(std::string(op), opset,
                                        domain == "ai.onnx" ? "" : std::string(domain));
}

// Runs a call into ONNX's library, which reports by exception.
absl::Status Catch(absl::FunctionRef<void()> call) {
  try {
    call();
  } catch (const std::exception& error) {
    return Invalid(Printable(std::string_view(error.what()).substr(0, 500)));
  }
  return absl::OkStatus();
}

absl::Status ToProto(WireWriter&& encoded, google::protobuf::MessageLite& proto) {
  if (proto.ParseFromString(std::move(encoded).Finish())) return absl::OkStatus();
  return Unsupported("it is too large or too deeply nested for ONNX's library");
}

absl::StatusOr<std::unique_ptr<Model>> FromProto(const onnx::ModelProto& proto) {
  auto source = std::make_shared<TensorSource>();
  source->file = MappedFile::FromBytes(proto.SerializeAsString());
  return DecodeModel(source);
}

// A node and its input types as ONNX's library takes them, checked against the schema.
struct Call {
  const onnx::OpSchema* schema = nullptr;
  onnx::NodeProto node;
  std::vector<onnx::TypeProto> input_types;
};

absl::StatusOr<Call> MakeCall(const Node& node, absl::Span<const Type> input_types) {
  Call call;
  call.schema = FindSchema(node.domain, node.op, node.opset());
  if (call.schema == nullptr || call.schema->Deprecated()) {
    return Unsupported("ONNX does not define ", Printable(node.op), " at opset ", node.opset());
  }
  for (const Attribute& attribute : node.attributes()) {
    if (!std::holds_alternative<Attribute::Reference>(attribute.data)) continue;
    return Unsupported("attribute '", Printable(attribute.name), "' is its caller's to give");
  }
  WireWriter encoded;
  RETURN_IF_ERROR(EncodeAttributes(node, encoded));
  RETURN_IF_ERROR(ToProto(std::move(encoded), call.node));
  call.node.set_op_type(node.op);
  call.node.set_domain(node.domain);
  // Slots get names of their own, since the node's may repeat or be empty.
  for (int slot = 0; slot < node.num_inputs(); ++slot) {
    call.node.add_input(node.input(slot) != nullptr ? absl::StrCat("in", slot) : "");
  }
  for (int slot = 0; slot < node.num_outputs(); ++slot) {
    call.node.add_output(node.output(slot) != nullptr ? absl::StrCat("out", slot) : "");
  }
  call.input_types.resize(node.num_inputs());
  for (size_t slot = 0; slot < call.input_types.size() && slot < input_types.size(); ++slot) {
    WireWriter type;
    EncodeType(input_types[slot], type);
    RETURN_IF_ERROR(ToProto(std::move(type), call.input_types[slot]));
  }
  RETURN_IF_ERROR(Catch([&] { call.schema->Verify(call.node); }));
  return call;
}

// The newest of `versions` up to `opset`, else the oldest.
int ChooseVersion(const std::vector<int>& versions, int opset) {
  const auto later = std::ranges::upper_bound(versions, opset);
  return later == versions.begin() ? *later : *(later - 1);
}

absl::StatusOr<onnx::FunctionProto> BodyOf(const Call& call, int opset) {
  const onnx::OpSchema& schema = *call.schema;
  onnx::FunctionProto body;
  bool found = false;
  RETURN_IF_ERROR(Catch([&] {
    if (schema.HasContextDependentFunction()) {
      const onnx::FunctionBodyBuildContextImpl context(call.node, call.input_types);
      found = schema.BuildContextDependentFunction(
          context, body, ChooseVersion(schema.context_dependent_function_opset_versions(), opset));
    } else if (schema.HasFunction()) {
      const onnx::FunctionProto* fixed =
          schema.GetFunction(ChooseVersion(schema.function_opset_versions(), opset));
      found = fixed != nullptr;
      if (found) body = *fixed;
    }
  }));
  if (found) return body;
  return Unsupported(
      "ONNX has no function body for ", schema.Name(),
      schema.HasContextDependentFunction() ? " with these types and attributes" : "");
}

// Gives a body the call's attributes, and omits the inputs that the call omits.
void Specialize(const Call& call, const absl::flat_hash_set<std::string>& omitted,
                NodeProtos& nodes) {
  for (onnx::NodeProto& node : nodes) {
    for (std::string& input : *node.mutable_input()) {
      if (omitted.contains(input)) input.clear();
    }
    for (int i = node.attribute_size() - 1; i >= 0; --i) {
      onnx::AttributeProto& attribute = *node.mutable_attribute(i);
      if (attribute.has_g()) Specialize(call, omitted, *attribute.mutable_g()->mutable_node());
      if (attribute.ref_attr_name().empty()) continue;
      const auto declared = call.schema->attributes().find(attribute.ref_attr_name());
      const onnx::AttributeProto* given =
          declared != call.schema->attributes().end() ? &declared->second.default_value : nullptr;
      for (const onnx::AttributeProto& own : call.node.attribute()) {
        if (own.name() == attribute.ref_attr_name()) given = &own;
      }
      if (given == nullptr || given->type() == onnx::AttributeProto::UNDEFINED) {
        node.mutable_attribute()->DeleteSubrange(i, 1);
        continue;
      }
      const std::string name = attribute.name();
      attribute = *given;
      attribute.set_name(name);
    }
  }
}

bool FitsOpset(const NodeProtos& nodes, int opset) {
  return std::ranges::all_of(nodes, [&](const onnx::NodeProto& node) {
    if (!node.domain().empty()) return true;
    const onnx::OpSchema* schema = FindSchema("", node.op_type(), opset);
    return schema != nullptr && Catch([&] { schema->Verify(node); }).ok();
  });
}

}  // namespace

int NewestOpset() {
  return onnx::OpSchemaRegistry::DomainToVersionRange::Instance().Map().at("").second;
}

std::optional<int> SinceVersion(std::string_view domain, std::string_view op, int opset) {
  const onnx::OpSchema* schema = FindSchema(domain, op, opset);
  if (schema == nullptr || schema->Deprecated()) return std::nullopt;
  return schema->since_version();
}

std::vector<SchemaSummary> ListSchemas() {
  std::vector<SchemaSummary> summaries;
  for (const onnx::OpSchema& schema : onnx::OpSchemaRegistry::get_all_schemas()) {
    summaries.push_back({schema.domain(), schema.Name(),
                         schema.HasFunction() || schema.HasContextDependentFunction()});
  }
  return summaries;
}

absl::StatusOr<std::unique_ptr<Model>> ExpandFunctionOp(const Node& node,
                                                        absl::Span<const Type> input_types) {
  const onnx::OpSchema* schema = FindSchema(node.domain, node.op, node.opset());
  if (schema == nullptr || (!schema->HasFunction() && !schema->HasContextDependentFunction())) {
    return Unsupported("ONNX has no function body for ", Printable(node.op));
  }
  ASSIGN_OR_RETURN(const Call call, MakeCall(node, input_types));
  ASSIGN_OR_RETURN(onnx::FunctionProto body, BodyOf(call, node.opset()));

  onnx::ModelProto model;
  onnx::GraphProto& graph = *model.mutable_graph();
  model.set_ir_version(10);
  graph.set_name(node.op);
  absl::flat_hash_set<std::string> omitted;
  for (int slot = 0; slot < body.input_size(); ++slot) {
    if (node.input(slot) == nullptr) {
      omitted.insert(body.input(slot));
      continue;
    }
    onnx::ValueInfoProto& input = *graph.add_input();
    input.set_name(body.input(slot));
    *input.mutable_type() = call.input_types[slot];
  }
  for (const Value* capture : node.Captures()) graph.add_input()->set_name(capture->name);
  for (int slot = 0; slot < body.output_size(); ++slot) {
    if (node.output(slot) != nullptr) graph.add_output()->set_name(body.output(slot));
  }
  Specialize(call, omitted, *body.mutable_node());
  graph.mutable_node()->Swap(body.mutable_node());
  *model.mutable_opset_import() = body.opset_import();
  // The bodies of preview operators use ONNX's own domain without importing it.
  const auto is_default = [](const auto& opset) { return opset.domain().empty(); };
  if (std::ranges::none_of(model.opset_import(), is_default)) {
    const int opset = node.graph().model().opset();
    model.add_opset_import()->set_version(opset > 0 ? opset : NewestOpset());
  }
  for (onnx::OperatorSetIdProto& opset : *model.mutable_opset_import()) {
    if (opset.domain().empty() && node.domain.empty() && opset.version() < node.opset() &&
        FitsOpset(graph.node(), node.opset())) {
      opset.set_version(node.opset());
    }
  }
  return FromProto(model);
}

absl::Status CheckWithOnnx(const Node& node, absl::Span<const Type> input_types,
                           absl::Span<const DType> output_types) {
  ASSIGN_OR_RETURN(Call call, MakeCall(node, input_types));
  std::unordered_map<std::string, onnx::TypeProto*> types;
  for (int slot = 0; slot < node.num_inputs(); ++slot) {
    onnx::TypeProto& type = call.input_types[slot];
    if (type.has_tensor_type() && type.tensor_type().elem_type() == 0) continue;
    if (node.input(slot) != nullptr) types[call.node.input(slot)] = &type;
  }
  const onnx::ShapeInferenceOptions options;
  onnx::shape_inference::InferenceContextImpl context(call.node, types, {}, {}, options);
  for (size_t slot = 0; slot < output_types.size(); ++slot) {
    if (output_types[slot] == DType::kUndefined) continue;
    context.getOutputType(slot)->mutable_tensor_type()->set_elem_type(
        static_cast<int>(output_types[slot]));
  }
  return Catch([&] { call.schema->CheckInputOutputType(context); });
}

absl::Status CheckAttributeNames(const Node& node) {
  const onnx::OpSchema* schema = FindSchema(node.domain, node.op, node.opset());
  for (const Attribute& attribute : node.attributes()) {
    if (schema == nullptr || schema->attributes().contains(attribute.name)) continue;
    return Invalid(node.op, " has no attribute '", Printable(attribute.name), "'");
  }
  return absl::OkStatus();
}

std::string TypeNameOfInput(std::string_view domain, std::string_view op, int opset, int slot) {
  const onnx::OpSchema* schema = FindSchema(domain, op, opset);
  if (schema == nullptr || schema->inputs().empty()) return "";
  const auto& formal = schema->inputs()[std::min<size_t>(slot, schema->inputs().size() - 1)];
  const bool repeats = formal.GetOption() == onnx::OpSchema::Variadic;
  if (repeats ? !formal.GetIsHomogeneous() : slot >= std::ssize(schema->inputs())) return "";
  return formal.GetTypeStr();
}

bool IsFloatAttribute(const Node& node, std::string_view attribute) {
  const onnx::OpSchema* schema = FindSchema(node.domain, node.op, node.opset());
  if (schema == nullptr) return false;
  const auto found = schema->attributes().find(std::string(attribute));
  return found != schema->attributes().end() &&
         (found->second.type == onnx::AttributeProto::FLOAT ||
          found->second.type == onnx::AttributeProto::FLOATS);
}

Attribute::Data OnnxDefault(const Node& node, std::string_view attribute) {
  const onnx::OpSchema* schema = FindSchema(node.domain, node.op, node.opset());
  if (schema == nullptr) return {};
  const auto declared = schema->attributes().find(std::string(attribute));
  if (declared == schema->attributes().end()) return {};
  auto source = std::make_shared<TensorSource>();
  std::vector<std::string_view> graphs;
  const absl::StatusOr<Attribute> decoded =
      DecodeAttribute(declared->second.default_value.SerializeAsString(), source, graphs);
  return decoded.ok() ? decoded->data : Attribute::Data();
}

absl::StatusOr<std::vector<Type>> InferWithOnnx(const Node& node,
                                                absl::Span<const Type> input_types) {
  ASSIGN_OR_RETURN(Call call, MakeCall(node, input_types));
  std::vector<onnx::TensorProto> constants(node.num_inputs());
  std::unordered_map<std::string, onnx::TypeProto*> types;
  std::unordered_map<std::string, const onnx::TensorProto*> data;
  for (int slot = 0; slot < node.num_inputs(); ++slot) {
    if (node.input(slot) == nullptr) continue;
    // Many of ONNX's rules take a known type for granted.
    if (call.input_types[slot].value_case() == onnx::TypeProto::VALUE_NOT_SET) {
      return std::vector<Type>(node.num_outputs());
    }
    types[call.node.input(slot)] = &call.input_types[slot];
    const Tensor* constant = node.input(slot)->constant();
    if (constant == nullptr || constant->byte_size() >= kSmallTensorBytes) continue;
    WireWriter encoded;
    RETURN_IF_ERROR(EncodeTensor(*constant, std::nullopt, nullptr, encoded));
    RETURN_IF_ERROR(ToProto(std::move(encoded), constants[slot]));
    data[call.node.input(slot)] = &constants[slot];
  }
  if (!node.subgraphs().empty()) return Unsupported("its graphs are not inferred by ONNX's rules");

  const onnx::ShapeInferenceOptions options;
  onnx::shape_inference::InferenceContextImpl context(call.node, types, data, {}, options);
  RETURN_IF_ERROR(Catch([&] { call.schema->GetTypeAndShapeInferenceFunction()(context); }));
  std::vector<Type> outputs(node.num_outputs());
  for (size_t slot = 0; slot < outputs.size(); ++slot) {
    ASSIGN_OR_RETURN(outputs[slot], DecodeType(context.getOutputType(slot)->SerializeAsString()));
  }
  return outputs;
}

}  // namespace onnxopt
