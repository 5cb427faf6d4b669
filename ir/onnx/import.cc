// From an encoded ModelProto to the IR.
//
// A graph is read in two sweeps: the first makes every node and value, the second connects them and
// reads the nested graphs. So nodes may come in any order, and are sorted afterwards if need be.
#include "absl/container/flat_hash_map.h"
#include "ir/core/plan_metadata.h"
#include "ir/core/sort.h"
#include "ir/onnx/codec.h"
#include "ir/onnx/fields.h"
#include "ir/support/text.h"
#include "onnxopt/io.h"
#include "onnxopt/status.h"
#include "onnxopt/weights.h"

namespace onnxopt {
namespace {

using Messages = std::vector<std::string_view>;

// The encoded parts of a graph or of a function's body. A function's inputs and outputs are names.
struct GraphParts {
  Messages nodes, inputs, outputs, value_infos, initializers, sparse_initializers;
  bool is_function = false;
};

// The names of one graph.
struct Scope {
  struct Entry {
    Value* value;
    int position;  // Of the writer; -1 for an input or a weight.
    bool declared = false;
  };

  Scope* outer = nullptr;
  int depth = 0;
  absl::flat_hash_map<std::string_view, Entry> names = {};
  int position = 0;  // Of the node that is being connected.
  bool sorted = true;
};

std::string Quoted(std::string_view name) { return absl::StrCat("'", Printable(name), "'"); }

void ReadMetadata(const WireField& field, Annotations& annotations) {
  annotations.metadata.emplace_back(FindField(field.bytes, BytesTag(1)).bytes,
                                    FindField(field.bytes, BytesTag(2)).bytes);
}

void ReadOpset(const WireField& field, std::vector<OpsetImport>& opsets, Annotations& annotations) {
  const WireField domain = FindField(field.bytes, BytesTag(opset_field::kDomain));
  if (domain.tag == 0) {
    WireWriter out;
    out.Int(kept_field::kBareOpset, std::ssize(opsets));
    annotations.other_fields += std::move(out).Finish();
  }
  opsets.push_back(
      {std::string(domain.bytes), FindField(field.bytes, VarintTag(opset_field::kVersion)).value});
}

// Of several imports of one domain the last counts, as in ONNX Runtime. Other readers choose
// otherwise, so all of them get its version.
void SettleOpsets(std::vector<OpsetImport>& opsets) {
  absl::flat_hash_map<std::string_view, int64_t> last;
  for (auto opset = opsets.rbegin(); opset != opsets.rend(); ++opset) {
    const std::string_view domain = opset->domain;
    opset->version =
        last.try_emplace(domain == "ai.onnx" ? "" : domain, opset->version).first->second;
  }
}

// In a file with a plan, a sparse Constant node that has no part in the plan is a weight.
absl::Status LiftSparseWeights(Model& model) {
  const auto has_plan = [](const Annotations& annotations) {
    return std::ranges::any_of(annotations.metadata, [](const auto& entry) {
      return IsPlanKey(entry.first, /*format=*/1);
    });
  };
  if (!has_plan(model.annotations)) return absl::OkStatus();
  std::vector<Node*> weights;
  ForEachNode(model.graph(), [&](Node& node) {
    if (node.Is("Constant") && node.num_outputs() == 1 && !has_plan(node.annotations) &&
        node.Get<SparseTensor>("sparse_value") != nullptr) {
      weights.push_back(&node);
    }
  });
  for (Node* node : weights) RETURN_IF_ERROR(LiftConstant(*node));
  return absl::OkStatus();
}

// Remembers that the file has `original` where export would write `ours`.
void KeepOriginal(uint32_t list, std::string_view name, int position, std::string_view original,
                  std::string_view ours, Annotations& annotations) {
  if (original == ours && list != kept_field::kValueInfo) return;
  WireWriter out;
  out.Begin(list);
  out.Bytes(kept_field::kName, name);
  if (original != ours) {
    out.Int(kept_field::kPosition, position);
    out.Bytes(kept_field::kOriginal, original);
    out.Bytes(kept_field::kOurs, ours);
  }
  out.End();
  annotations.other_fields += std::move(out).Finish();
}

absl::Status ReadDeclaration(std::string_view message, Scope::Entry& entry) {
  if (entry.declared) return absl::OkStatus();
  Value& value = *entry.value;
  value.annotations = {};
  WireReader reader(message);
  for (WireField field; reader.Next(field);) {
    if (field.tag == BytesTag(value_field::kType)) {
      absl::StatusOr<Type> type = DecodeType(field.bytes);
      if (!type.ok()) return Within(absl::StrCat("value ", Quoted(value.name)), type.status());
      value.type = *std::move(type);
      entry.declared = value.type.kind != TypeKind::kUnknown;
    } else if (field.tag == BytesTag(value_field::kDoc)) {
      value.annotations.doc = field.bytes;
    } else if (field.tag == BytesTag(value_field::kMetadata)) {
      ReadMetadata(field, value.annotations);
    }
  }
  return reader.status();
}

std::string_view DeclaredName(std::string_view message) {
  return FindField(message, BytesTag(value_field::kName)).bytes;
}

class Importer {
 public:
  explicit Importer(const std::shared_ptr<TensorSource>& source) : source_(source) {}

  absl::StatusOr<std::unique_ptr<Model>> Run() {
    auto model = std::make_unique<Model>();
    model->ir_version = 0;
    model->opsets.clear();
    Messages graphs;
    Messages functions;
    Annotations& annotations = model->annotations;
    WireReader reader(source_->file->bytes());
    for (WireField field; reader.Next(field);) {
      switch (field.tag) {
        case VarintTag(model_field::kIrVersion):
          model->ir_version = field.value;
          break;
        case BytesTag(model_field::kDoc):
          field.ReadString(annotations.doc, annotations.other_fields);
          break;
        case BytesTag(model_field::kGraph):
          graphs.push_back(field.bytes);
          break;
        case BytesTag(model_field::kOpset):
          ReadOpset(field, model->opsets, annotations);
          break;
        case BytesTag(model_field::kMetadata):
          ReadMetadata(field, annotations);
          break;
        case BytesTag(model_field::kFunction):
          functions.push_back(field.bytes);
          break;
        default:
          field.KeepIn(annotations.other_fields);
      }
    }
    RETURN_IF_ERROR(reader.status());
    SettleOpsets(model->opsets);
    if (graphs.empty()) return Invalid("it has no graph: it is cut off, or is not an ONNX model");
    if (graphs.size() > 1) return Invalid("it holds several models, one after the other");
    RETURN_IF_ERROR(ReadGraph(graphs[0], model->graph(), nullptr));
    for (const std::string_view function : functions) {
      RETURN_IF_ERROR(ReadFunction(function, *model));
    }
    RETURN_IF_ERROR(CheckOpsets(*model));
    RETURN_IF_ERROR(CheckFunctionLimits(*model));
    RETURN_IF_ERROR(LiftSparseWeights(*model));
    RETURN_IF_ERROR(DecodePlan(*model));
    if (model->plan.stage >= Stage::kScheduled && !disorder_.empty()) {
      return Invalid("a plan lists nodes in the order of issue, but ", disorder_);
    }
    if (model->plan.stage != Stage::kPlain) RETURN_IF_ERROR(VerifyModel(*model));
    return model;
  }

 private:
  static absl::Status CheckOpsets(const Model& model) {
    if (model.opsets.empty()) {
      return Invalid("it imports no opset: it is cut off, or older than ONNX 1.0 (in text, start ",
                     "with <ir_version: 10, opset_import: [\"\" : 21]>)");
    }
    for (const OpsetImport& opset : model.opsets) {
      if (opset.version >= 0 && opset.version <= INT32_MAX) continue;
      return Invalid("it imports domain ", Quoted(opset.domain), " at version ", opset.version);
    }
    if (model.opset() != 0) return absl::OkStatus();
    for (const Node& node : model.graph().nodes()) {
      if (!node.domain.empty()) continue;
      return Invalid(node.Describe(),
                     " is of ONNX's domain, but the model imports no opset for it");
    }
    return absl::OkStatus();
  }

  absl::Status ReadGraph(std::string_view message, Graph& graph, Scope* outer) {
    GraphParts parts;
    Annotations& annotations = graph.annotations;
    graph.name.clear();
    WireReader reader(message);
    for (WireField field; reader.Next(field);) {
      switch (field.tag) {
        case BytesTag(graph_field::kNode):
          parts.nodes.push_back(field.bytes);
          break;
        case BytesTag(graph_field::kInput):
          parts.inputs.push_back(field.bytes);
          break;
        case BytesTag(graph_field::kOutput):
          parts.outputs.push_back(field.bytes);
          break;
        case BytesTag(graph_field::kValueInfo):
          parts.value_infos.push_back(field.bytes);
          break;
        case BytesTag(graph_field::kInitializer):
          parts.initializers.push_back(field.bytes);
          BoundResidentPages(field.bytes);
          break;
        case BytesTag(graph_field::kSparseInitializer):
          parts.sparse_initializers.push_back(field.bytes);
          break;
        case BytesTag(graph_field::kName):
          field.ReadString(graph.name, annotations.other_fields);
          break;
        case BytesTag(graph_field::kDoc):
          field.ReadString(annotations.doc, annotations.other_fields);
          break;
        case BytesTag(graph_field::kMetadata):
          ReadMetadata(field, annotations);
          break;
        default:
          field.KeepIn(annotations.other_fields);
      }
    }
    RETURN_IF_ERROR(reader.status());
    return Build(parts, graph, outer);
  }

  // Reading a weight's header maps the pages around it too, up to megabytes of them.
  void BoundResidentPages(std::string_view weight) {
    if (weight.size() > 1 << 20) source_->file->Release(weight);
  }

  absl::Status ReadFunction(std::string_view message, Model& model) {
    const std::string name(FindField(message, BytesTag(function_field::kName)).bytes);
    const std::string domain(FindField(message, BytesTag(function_field::kDomain)).bytes);
    const std::string overload(FindField(message, BytesTag(function_field::kOverload)).bytes);
    const std::string where = absl::StrCat("function ", Quoted(name));
    if (model.FindFunction(domain, name, overload) != nullptr) {
      return Invalid(where, " of domain ", Quoted(domain), " is defined twice");
    }
    return Within(where, ReadFunction(message, model.AddFunction(domain, name, overload)));
  }

  absl::Status ReadFunction(std::string_view message, Function& function) {
    GraphParts parts;
    parts.is_function = true;
    Annotations& annotations = function.body.annotations;
    WireReader reader(message);
    for (WireField field; reader.Next(field);) {
      switch (field.tag) {
        case BytesTag(function_field::kNode):
          parts.nodes.push_back(field.bytes);
          break;
        case BytesTag(function_field::kInput):
          parts.inputs.push_back(field.bytes);
          break;
        case BytesTag(function_field::kOutput):
          parts.outputs.push_back(field.bytes);
          break;
        case BytesTag(function_field::kValueInfo):
          parts.value_infos.push_back(field.bytes);
          break;
        case BytesTag(function_field::kAttributeName):
          function.attributes.push_back({std::string(field.bytes), {}});
          break;
        case BytesTag(function_field::kAttribute): {
          Messages graphs;
          ASSIGN_OR_RETURN(Attribute attribute, DecodeAttribute(field.bytes, source_, graphs));
          if (!graphs.empty()) {
            return Unsupported("attribute ", Quoted(attribute.name),
                               " has a graph as its default; ",
                               "give the graph at each call instead");
          }
          function.attributes.push_back(std::move(attribute));
          break;
        }
        case BytesTag(function_field::kOpset):
          ReadOpset(field, function.opsets, annotations);
          break;
        case BytesTag(function_field::kDoc):
          field.ReadString(annotations.doc, annotations.other_fields);
          break;
        case BytesTag(function_field::kMetadata):
          ReadMetadata(field, annotations);
          break;
        case BytesTag(function_field::kName):
        case BytesTag(function_field::kDomain):
        case BytesTag(function_field::kOverload):
          if (field.bytes.empty()) field.KeepIn(annotations.other_fields);
          break;
        default:
          field.KeepIn(annotations.other_fields);
      }
    }
    RETURN_IF_ERROR(reader.status());
    SettleOpsets(function.opsets);
    return Build(parts, function.body, nullptr);
  }

  absl::Status Build(const GraphParts& parts, Graph& graph, Scope* outer) {
    Scope scope{outer, outer == nullptr ? 0 : outer->depth + 1};
    if (scope.depth > kMaxGraphDepth) {
      return Invalid("graphs are nested more than ", kMaxGraphDepth, " deep, which is the limit");
    }
    scope.names.reserve(parts.nodes.size() + parts.inputs.size() + parts.initializers.size());
    const auto name_of = [&](std::string_view part) {
      return parts.is_function ? part : DeclaredName(part);
    };
    for (const std::string_view input : parts.inputs) {
      const std::string_view name = name_of(input);
      RETURN_IF_ERROR(Define(scope, name, graph.AddInput(std::string(name)), -1));
    }
    for (const std::string_view message : parts.initializers) {
      ASSIGN_OR_RETURN(Tensor tensor, DecodeTensor(message, source_));
      RETURN_IF_ERROR(AddWeight(scope, graph, NameOfTensor(message), std::move(tensor)));
      BoundResidentPages(message);
    }
    for (const std::string_view message : parts.sparse_initializers) {
      ASSIGN_OR_RETURN(SparseTensor tensor, DecodeSparseTensor(message, source_));
      const std::string_view name = NameOfTensor(FindField(message, BytesTag(1)).bytes);
      RETURN_IF_ERROR(AddWeight(scope, graph, name, std::move(tensor)));
    }
    for (const std::string_view message : parts.nodes) {
      RETURN_IF_ERROR(MakeNode(message, graph, scope));
      ++scope.position;
    }
    scope.position = 0;
    for (Node& node : graph.nodes()) {
      RETURN_IF_ERROR(ConnectNode(parts.nodes[scope.position], node, scope));
      ++scope.position;
    }
    for (const std::string_view output : parts.outputs) {
      Value* value = Resolve(scope, name_of(output));
      if (value == nullptr) {
        return Invalid("output ", Quoted(name_of(output)), " is undefined: no node writes it");
      }
      graph.AddOutput(*value);
    }
    RETURN_IF_ERROR(Declare(parts, graph, scope));
    return scope.sorted ? absl::OkStatus() : SortNodes(graph);
  }

  // A value takes the first type that is stated for it: as an input, an output or a value_info.
  static absl::Status Declare(const GraphParts& parts, Graph& graph, Scope& scope) {
    const Messages none;
    const std::pair<uint32_t, const Messages&> lists[] = {
        {kept_field::kInput, parts.is_function ? none : parts.inputs},
        {kept_field::kOutput, parts.is_function ? none : parts.outputs},
        {kept_field::kValueInfo, parts.value_infos}};
    std::vector<std::pair<std::string_view, const Value*>> declared;
    for (const auto& [list, messages] : lists) {
      for (const std::string_view message : messages) {
        const std::string_view name = DeclaredName(message);
        const auto it = scope.names.find(name);
        declared.emplace_back(name, it == scope.names.end() ? nullptr : it->second.value);
        if (it != scope.names.end()) RETURN_IF_ERROR(ReadDeclaration(message, it->second));
      }
    }
    auto next = declared.begin();
    for (const auto& [list, messages] : lists) {
      for (int i = 0; i < std::ssize(messages); ++i) {
        const auto [name, value] = *next++;
        KeepOriginal(list, name, i, messages[i], value != nullptr ? EncodeDeclaration(*value) : "",
                     graph.annotations);
      }
    }
    return absl::OkStatus();
  }

  static absl::Status Define(Scope& scope, std::string_view name, Value& value, int position) {
    if (name.empty()) return Invalid("an input or initializer has no name");
    const auto [it, is_new] = scope.names.try_emplace(name, Scope::Entry{&value, position});
    if (is_new) return absl::OkStatus();
    const auto writer = [](const Value& written) -> std::string {
      if (written.producer() != nullptr) return absl::StrCat("by ", written.producer()->Describe());
      return written.is_input() ? "as an input" : "as an initializer";
    };
    return Invalid("value ", Quoted(name), " is written twice, ", writer(*it->second.value),
                   " and ", writer(value), "; give each its own name");
  }

  template <typename Weight>
  static absl::Status AddWeight(Scope& scope, Graph& graph, std::string_view name, Weight weight) {
    const auto it = scope.names.find(name);
    if (it == scope.names.end() || it->second.value->is_weight()) {
      return Define(scope, name, graph.AddInitializer(std::string(name), std::move(weight)), -1);
    }
    it->second.value->set_initializer(std::move(weight));
    graph.AddDefault(*it->second.value);
    return absl::OkStatus();
  }

  Value* Resolve(Scope& innermost, std::string_view name) {
    for (Scope* scope = &innermost; scope != nullptr; scope = scope->outer) {
      const auto it = scope->names.find(name);
      if (it == scope->names.end()) continue;
      if (it->second.position >= scope->position) {
        scope->sorted = false;
        if (disorder_.empty() && it->second.value->graph().function() == nullptr) {
          disorder_ = absl::StrCat("value ", Quoted(name), " is read before it is written");
        }
      }
      return it->second.value;
    }
    return nullptr;
  }

  static absl::Status MakeNode(std::string_view message, Graph& graph, Scope& scope) {
    Node& node = graph.AddNode("", {});
    Annotations& annotations = node.annotations;
    absl::InlinedVector<std::string_view, 4> outputs;
    WireReader reader(message);
    for (WireField field; reader.Next(field);) {
      switch (field.tag) {
        case BytesTag(node_field::kInput):
        case BytesTag(node_field::kAttribute):
          break;
        case BytesTag(node_field::kOutput):
          outputs.push_back(field.bytes);
          break;
        case BytesTag(node_field::kOp):
          node.op = field.bytes;
          break;
        case BytesTag(node_field::kName):
          field.ReadString(node.name, annotations.other_fields);
          break;
        case BytesTag(node_field::kDomain):
          if (field.bytes == "ai.onnx") {
            field.KeepIn(annotations.other_fields);
          } else {
            field.ReadString(node.domain, annotations.other_fields);
          }
          break;
        case BytesTag(node_field::kOverload):
          field.ReadString(node.overload, annotations.other_fields);
          break;
        case BytesTag(node_field::kDoc):
          field.ReadString(annotations.doc, annotations.other_fields);
          break;
        case BytesTag(node_field::kMetadata):
          ReadMetadata(field, annotations);
          break;
        default:
          field.KeepIn(annotations.other_fields);
      }
    }
    RETURN_IF_ERROR(reader.status());
    for (const std::string_view name : outputs) {
      if (name.empty()) {
        node.AddOmittedOutput();
      } else {
        RETURN_IF_ERROR(Define(scope, name, node.AddOutput(std::string(name)), scope.position));
      }
    }
    if (node.op.empty()) return Invalid(node.Describe(), " has no operator");
    return absl::OkStatus();
  }

  absl::Status ConnectNode(std::string_view message, Node& node, Scope& scope) {
    WireReader reader(message);
    for (WireField field; reader.Next(field);) {
      if (field.tag == BytesTag(node_field::kInput)) {
        Value* value = field.bytes.empty() ? nullptr : Resolve(scope, field.bytes);
        if (value == nullptr && !field.bytes.empty()) {
          return Invalid(node.Describe(), " reads ", Quoted(field.bytes),
                         ", which is undefined: no input, initializer or node provides it");
        }
        node.AddInput(value);
      } else if (field.tag == BytesTag(node_field::kAttribute)) {
        const absl::Status status = AddAttribute(field.bytes, node, scope);
        // Deep nesting would bury the cause under its path.
        if (!status.ok()) return scope.depth < 3 ? Within(node.Describe(), status) : status;
      }
    }
    return absl::OkStatus();
  }

  absl::Status AddAttribute(std::string_view message, Node& node, Scope& scope) {
    constexpr size_t kMaxAttributes = 4096;  // They are found by a linear search.
    Messages graphs;
    ASSIGN_OR_RETURN(Attribute attribute, DecodeAttribute(message, source_, graphs));
    if (node.attributes().size() == kMaxAttributes) {
      return Invalid("it has more than ", kMaxAttributes, " attributes, which is the limit");
    }
    if (node.FindAttribute(attribute.name) != nullptr) {
      return Invalid("it has attribute ", Quoted(attribute.name), " twice");
    }
    if (graphs.empty()) {
      if (const std::string ours = EncodePlainAttribute(attribute); !ours.empty()) {
        KeepOriginal(kept_field::kAttribute, attribute.name, 0, message, ours, node.annotations);
      }
      node.SetAttribute(std::move(attribute));
      return absl::OkStatus();
    }
    const bool in_list = std::holds_alternative<std::vector<Graph*>>(attribute.data);
    for (const std::string_view graph : graphs) {
      RETURN_IF_ERROR(ReadGraph(graph, node.AddSubgraph(attribute.name, in_list), &scope));
    }
    attribute.data = node.FindAttribute(attribute.name)->data;
    node.SetAttribute(std::move(attribute));
    return absl::OkStatus();
  }

  const std::shared_ptr<TensorSource>& source_;
  std::string disorder_;  // The first sign that the main graph was not sorted.
};

}  // namespace

absl::StatusOr<std::unique_ptr<Model>> DecodeModel(const std::shared_ptr<TensorSource>& source) {
  return Importer(source).Run();
}

}  // namespace onnxopt
