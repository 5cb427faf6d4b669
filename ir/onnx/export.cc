// From the IR to an encoded ModelProto.
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "ir/core/plan_metadata.h"
#include "ir/onnx/codec.h"
#include "ir/onnx/fields.h"
#include "ir/support/text.h"
#include "onnxopt/status.h"
#include "onnxopt/weights.h"

namespace onnxopt {
namespace {

// A record that import left among an object's other fields: see kept_field.
struct Kept {
  std::string_view name;
  int64_t position = 0;
  std::optional<std::string_view> original;
  std::string_view ours;

  // The file's words if they still stand for `current`.
  std::string_view Choose(std::string_view current) const {
    return original && ours == current ? *original : current;
  }
};

std::vector<Kept> KeptRecords(const Annotations& annotations, uint32_t list) {
  std::vector<Kept> records;
  WireReader reader(annotations.other_fields);
  for (WireField record; reader.Next(record);) {
    if (record.tag != BytesTag(list)) continue;
    Kept& kept = records.emplace_back();
    WireReader fields(record.bytes);
    for (WireField field; fields.Next(field);) {
      if (field.number() == kept_field::kName) kept.name = field.bytes;
      if (field.number() == kept_field::kPosition) kept.position = field.value;
      if (field.number() == kept_field::kOriginal) kept.original = field.bytes;
      if (field.number() == kept_field::kOurs) kept.ours = field.bytes;
    }
  }
  return records;
}

class Exporter {
 public:
  Exporter(bool has_plan, const TensorPlacer& placer, WireWriter& out)
      : has_plan_(has_plan), placer_(placer), out_(out) {}

  absl::Status WriteModel(const Model& model) {
    if (has_plan_) format_ = FormatOf(model);
    // The graph comes last, so that a file that is cut off never reads as a smaller model.
    if (model.ir_version != 0) out_.Int(model_field::kIrVersion, model.ir_version);
    out_.BytesUnlessEmpty(model_field::kDoc, model.annotations.doc);
    out_.OtherFields(model.annotations.other_fields);
    WriteOpsets(model_field::kOpset, model.opsets, model.annotations);
    WriteMetadata(model_field::kMetadata, model.annotations);
    if (has_plan_) EncodePlan(model.plan, format_, Sink(model_field::kMetadata));
    for (const std::unique_ptr<Function>& function : model.functions()) {
      out_.Begin(model_field::kFunction);
      RETURN_IF_ERROR(Exporter(false, placer_, out_).WriteFunction(*function));
      out_.End();
    }
    out_.Begin(model_field::kGraph);
    RETURN_IF_ERROR(WriteGraph(model.graph()));
    out_.End();
    return absl::OkStatus();
  }

  absl::Status WriteAttribute(uint32_t number, const Attribute& attribute) {
    out_.Begin(number);
    const auto write_graph = [this](const Graph& graph) { return WriteGraph(graph); };
    RETURN_IF_ERROR(EncodeAttribute(attribute, placer_, write_graph, out_));
    out_.End();
    return absl::OkStatus();
  }

 private:
  struct EntryWriter {
    void operator()(std::string_view key, std::string_view value) const {
      out.Entry(number, key, value);
    }
    WireWriter& out;
    uint32_t number;
  };
  EntryWriter Sink(uint32_t number) { return {out_, number}; }

  void WriteMetadata(uint32_t number, const Annotations& annotations) {
    for (const auto& [key, value] : annotations.metadata) {
      if (!has_plan_ || !IsPlanKey(key, format_)) out_.Entry(number, key, value);
    }
  }

  absl::Status WriteName(uint32_t number, const Value* value) {
    if (value != nullptr && value->name.empty()) {
      const Node* writer = value->producer();
      return Invalid(writer != nullptr ? absl::StrCat("an output of ", writer->Describe())
                                       : "an input or weight",
                     " has no name, which a file needs");
    }
    out_.Bytes(number, value != nullptr ? std::string_view(value->name) : "");
    return absl::OkStatus();
  }

  absl::Status WriteNode(const Node& node) {
    for (const Value* input : node.inputs()) RETURN_IF_ERROR(WriteName(node_field::kInput, input));
    for (const Value* output : node.outputs()) {
      RETURN_IF_ERROR(WriteName(node_field::kOutput, output));
    }
    out_.BytesUnlessEmpty(node_field::kName, node.name);
    out_.Bytes(node_field::kOp, node.op);
    const std::vector<Kept> kept = KeptRecords(node.annotations, kept_field::kAttribute);
    for (const Attribute& attribute : node.attributes()) {
      const auto record = std::ranges::find(kept, attribute.name, &Kept::name);
      if (record != kept.end() && record->ours == EncodePlainAttribute(attribute)) {
        out_.Bytes(node_field::kAttribute, record->Choose(record->ours));
      } else {
        RETURN_IF_ERROR(WriteAttribute(node_field::kAttribute, attribute));
      }
    }
    out_.BytesUnlessEmpty(node_field::kDoc, node.annotations.doc);
    out_.BytesUnlessEmpty(node_field::kDomain, node.domain);
    out_.BytesUnlessEmpty(node_field::kOverload, node.overload);
    out_.OtherFields(node.annotations.other_fields);
    WriteMetadata(node_field::kMetadata, node.annotations);
    return absl::OkStatus();
  }

  void WriteOpsets(uint32_t number, const std::vector<OpsetImport>& opsets,
                   const Annotations& annotations) {
    std::vector<bool> bare(opsets.size());
    WireReader reader(annotations.other_fields);
    for (WireField field; reader.Next(field);) {
      if (field.tag == VarintTag(kept_field::kBareOpset) && field.value < std::ssize(bare)) {
        bare[field.value] = true;
      }
    }
    for (size_t i = 0; i < opsets.size(); ++i) {
      out_.Begin(number);
      if (!bare[i] || !opsets[i].domain.empty()) out_.Bytes(opset_field::kDomain, opsets[i].domain);
      out_.Int(opset_field::kVersion, opsets[i].version);
      out_.End();
    }
  }

  absl::Status WriteNodes(uint32_t number, const Graph& graph) {
    GraphPlanEncoder plan(graph);
    for (const Node& node : graph.nodes()) {
      out_.Begin(number);
      RETURN_IF_ERROR(WriteNode(node));
      if (has_plan_) RETURN_IF_ERROR(plan.Encode(node, Sink(node_field::kMetadata)));
      out_.End();
    }
    return absl::OkStatus();
  }

  static bool IsWrittenAsNode(const Value& weight) {
    constexpr int kSparseValueOpset = 11;
    return IsSparseConstant(weight) && weight.graph().model().opset() >= kSparseValueOpset;
  }

  absl::Status WriteGraph(const Graph& graph) {
    for (const Value* weight : graph.initializers()) {
      if (!IsWrittenAsNode(*weight)) continue;
      out_.Begin(graph_field::kNode);
      RETURN_IF_ERROR(WriteName(node_field::kOutput, weight));
      out_.Bytes(node_field::kOp, "Constant");
      RETURN_IF_ERROR(
          WriteAttribute(node_field::kAttribute, {"sparse_value", *weight->sparse_initializer()}));
      out_.End();
    }
    RETURN_IF_ERROR(WriteNodes(graph_field::kNode, graph));
    // ONNX's checker wants a name, which a graph that was built in memory may lack.
    out_.BytesUnlessEmpty(graph_field::kName,
                          graph.name.empty() && has_plan_ ? "graph" : graph.name);
    for (const Value* weight : graph.initializers()) {
      if (weight->initializer() == nullptr) continue;
      out_.Begin(graph_field::kInitializer);
      RETURN_IF_ERROR(EncodeTensor(*weight->initializer(), weight->name, placer_, out_));
      out_.End();
    }
    out_.BytesUnlessEmpty(graph_field::kDoc, graph.annotations.doc);
    WriteDeclarations(graph_field::kInput, kept_field::kInput, graph, graph.inputs());
    WriteDeclarations(graph_field::kOutput, kept_field::kOutput, graph, graph.outputs());
    WriteValueInfos(graph_field::kValueInfo, graph, false);
    for (const Value* weight : graph.initializers()) {
      if (weight->sparse_initializer() == nullptr || IsWrittenAsNode(*weight)) continue;
      out_.Begin(graph_field::kSparseInitializer);
      RETURN_IF_ERROR(
          EncodeSparseTensor(*weight->sparse_initializer(), weight->name, placer_, out_));
      out_.End();
    }
    out_.OtherFields(graph.annotations.other_fields);
    WriteMetadata(graph_field::kMetadata, graph.annotations);
    if (!has_plan_) return absl::OkStatus();
    return GraphPlanEncoder(graph).EncodeGraph(Sink(graph_field::kMetadata));
  }

  absl::Status WriteFunction(const Function& function) {
    const Graph& body = function.body;
    if (!body.initializers().empty()) {
      return Invalid("function '", Printable(function.name),
                     "' has an initializer, which ONNX cannot store; use a Constant node");
    }
    out_.BytesUnlessEmpty(function_field::kName, function.name);
    for (const Value* input : body.inputs()) {
      RETURN_IF_ERROR(WriteName(function_field::kInput, input));
    }
    for (const Value* output : body.outputs()) {
      RETURN_IF_ERROR(WriteName(function_field::kOutput, output));
    }
    for (const Attribute& attribute : function.attributes) {
      if (attribute.data.index() == 0) out_.Bytes(function_field::kAttributeName, attribute.name);
    }
    RETURN_IF_ERROR(WriteNodes(function_field::kNode, body));
    out_.BytesUnlessEmpty(function_field::kDoc, body.annotations.doc);
    WriteOpsets(function_field::kOpset, function.opsets, body.annotations);
    out_.BytesUnlessEmpty(function_field::kDomain, function.domain);
    for (const Attribute& attribute : function.attributes) {
      if (attribute.data.index() == 0) continue;
      RETURN_IF_ERROR(WriteAttribute(function_field::kAttribute, attribute));
    }
    WriteValueInfos(function_field::kValueInfo, body, true);
    out_.BytesUnlessEmpty(function_field::kOverload, function.overload);
    out_.OtherFields(body.annotations.other_fields);
    WriteMetadata(function_field::kMetadata, body.annotations);
    return absl::OkStatus();
  }

  void WriteDeclarations(uint32_t number, uint32_t list, const Graph& graph,
                         absl::Span<Value* const> values) {
    const std::vector<Kept> kept = KeptRecords(graph.annotations, list);
    auto record = kept.begin();
    for (int i = 0; i < std::ssize(values); ++i) {
      const Value& value = *values[i];
      const std::string ours = EncodeDeclaration(value);
      while (record != kept.end() && record->position < i) ++record;
      if (record == kept.end() || record->position != i || record->name != value.name) {
        out_.Bytes(number, ours);
      } else {
        // An outer graph's value has no declaration of ours here.
        out_.Bytes(number, record->Choose(&value.graph() != &graph && record->ours.empty()
                                              ? std::string_view()
                                              : ours));
      }
    }
  }

  // Those that the file had, in its order, then those of values that have a type since.
  void WriteValueInfos(uint32_t number, const Graph& graph, bool is_function) {
    const std::vector<Kept> kept = KeptRecords(graph.annotations, kept_field::kValueInfo);
    absl::flat_hash_map<std::string_view, const Value*> listed;
    listed.reserve(kept.size());
    for (const Kept& record : kept) listed.emplace(record.name, nullptr);
    std::vector<const Value*> unlisted;
    const absl::flat_hash_set<const Value*> outputs(graph.outputs().begin(), graph.outputs().end());
    ForEachValue(graph, [&](const Value& value) {
      if (const auto it = listed.find(value.name); it != listed.end()) {
        it->second = &value;
      } else if (value.type.kind != TypeKind::kUnknown && !value.is_weight() &&
                 (is_function || (!value.is_input() && !outputs.contains(&value)))) {
        unlisted.push_back(&value);
      }
    });
    for (const Kept& record : kept) {
      const Value* value = listed[record.name];
      // One that describes no value of this graph could come to describe a wrong one.
      if (value == nullptr && has_plan_) continue;
      out_.BytesUnlessEmpty(number,
                            record.Choose(value != nullptr ? EncodeDeclaration(*value) : ""));
    }
    for (const Value* value : unlisted) out_.Bytes(number, EncodeDeclaration(*value));
  }

  bool has_plan_;
  int format_ = 1;
  const TensorPlacer& placer_;
  WireWriter& out_;
};

}  // namespace

std::string EncodeDeclaration(const Value& value) {
  WireWriter out;
  out.Bytes(value_field::kName, value.name);
  if (value.type.kind != TypeKind::kUnknown) {
    out.Begin(value_field::kType);
    EncodeType(value.type, out);
    out.End();
  }
  out.BytesUnlessEmpty(value_field::kDoc, value.annotations.doc);
  for (const auto& [key, text] : value.annotations.metadata) {
    out.Entry(value_field::kMetadata, key, text);
  }
  return std::move(out).Finish();
}

absl::Status EncodeModel(const Model& model, const TensorPlacer& placer, WireWriter& out) {
  return Exporter(HasPlan(model), placer, out).WriteModel(model);
}

absl::Status EncodeAttributes(const Node& node, WireWriter& out) {
  const TensorPlacer inside;
  Exporter exporter(false, inside, out);
  for (const Attribute& attribute : node.attributes()) {
    RETURN_IF_ERROR(exporter.WriteAttribute(node_field::kAttribute, attribute));
  }
  return absl::OkStatus();
}

}  // namespace onnxopt
