#include "tools/ort_provider/import.h"

#include <filesystem>

#include "absl/container/flat_hash_map.h"
#include "onnxopt/edit.h"
#include "onnxopt/op.h"
#include "onnxopt/weights.h"
#include "tools/ort_provider/values.h"

namespace onnxopt::ort {
namespace {

constexpr int64_t kLargeWeightBytes = 1 << 16;

bool IsOmitted(Ort::ConstValueInfo value) { return value == nullptr || value.GetName().empty(); }

class Importer {
 public:
  Importer(Ort::ConstGraph graph, const NestedPartitions& nested, bool is_outline)
      : nested_(nested),
        is_outline_(is_outline),
        folder_(std::filesystem::path(graph.GetModelPath()).parent_path()) {
    for (const Ort::OperatorSet& entry : graph.GetOperatorSets())
      opsets_[entry.domain] = entry.version;
    // A node that is newer than this is refused, and the others mean the same at both.
    opsets_[""] = std::min<int64_t>(opsets_[""], NewestOpset());
    model_->SetOpset("", opsets_[""]);
    model_->graph().name = graph.GetName();
    scopes_.emplace_back();
  }

  Graph& main() const { return model_->graph(); }
  std::unique_ptr<Model> Finish() { return std::move(model_); }

  Value& AddInput(Ort::ConstValueInfo info, Graph& graph) {
    return Define(graph.AddInput(info.GetName(), TypeOf(info)));
  }

  absl::Status AddOutputs(const std::vector<Ort::ConstValueInfo>& outputs, Graph& graph) {
    for (const Ort::ConstValueInfo& info : outputs) {
      ASSIGN_OR_RETURN(Value * output, Find(info));
      graph.AddOutput(*output);
    }
    return absl::OkStatus();
  }

  // The node is added last in `graph`, with its inputs and outputs, even if this fails.
  absl::Status AddNode(Ort::ConstNode source, Graph& graph) {
    Node& node = graph.AddNode(source.GetOperatorType(), {});
    node.domain = source.GetDomain();
    node.name = source.GetName();
    if (model_->opset(node.domain) == 0) model_->SetOpset(node.domain, opsets_[node.domain]);
    absl::Status status;
    for (const Ort::ConstValueInfo& info : source.GetInputs()) {
      const absl::StatusOr<Value*> input = IsOmitted(info) ? nullptr : Find(info);
      status.Update(input.status());
      node.AddInput(input.value_or(nullptr));
    }
    for (const Ort::AttrNameSubgraph& body : source.GetSubgraphs())
      status.Update(AddBody(body.sub_graph, node.AddSubgraph(body.attr_name)));
    for (const Ort::ConstValueInfo& info : source.GetOutputs()) {
      if (IsOmitted(info)) {
        node.AddOmittedOutput();
      } else {
        Define(node.AddOutput(info.GetName())).type = TypeOf(info);
      }
    }
    // The calls of a lowered file mean something only with its plan. ONNX Runtime inlines them.
    if (node.domain == kPlanDomain) return Unsupported("it calls a local function");
    if (node.domain.empty() && source.GetSinceVersion() > NewestOpset()) {
      return Unsupported("opset ", source.GetSinceVersion(), " has changed it");
    }
    status.Update(Caught([&] { return AddAttributes(source, node); }));
    return status;
  }

 private:
  Value& Define(Value& value) { return *(scopes_.back()[value.name] = &value); }

  Value* InScope(const std::string& name) const {
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      if (const auto found = scope->find(name); found != scope->end()) return found->second;
    }
    return nullptr;
  }

  Value* AddWeight(const std::string& name, Tensor weight) {
    return scopes_.front()[name] = &main().AddInitializer(name, std::move(weight));
  }

  // The main graph gets its weights, and what it reads from outside, as they are first read.
  absl::StatusOr<Value*> Find(Ort::ConstValueInfo info) {
    const std::string name = info.GetName();
    if (Value* known = InScope(name)) return known;
    if (info.IsConstantInitializer()) {
      ASSIGN_OR_RETURN(Tensor weight, ReadWeight(info));
      return AddWeight(name, std::move(weight));
    }
    if (!is_outline_) return Internal("ONNX Runtime does not hand over '", name, "'");
    return scopes_.front()[name] = &main().AddInput(name, TypeOf(info));
  }

  absl::Status AddBody(Ort::ConstGraph source, Graph& body) {
    body.name = source.GetName();
    scopes_.emplace_back();
    absl::Status status;
    for (const Ort::ConstValueInfo& info : source.GetInputs()) {
      if (!info.IsConstantInitializer()) AddInput(info, body);
    }
    for (const Ort::ConstValueInfo& info : source.GetInitializers()) {
      if (scopes_.back().contains(info.GetName())) continue;
      absl::StatusOr<Tensor> weight = ReadWeight(info);
      status.Update(weight.status());
      if (weight.ok()) Define(body.AddInitializer(info.GetName(), *std::move(weight)));
    }
    for (const Ort::ConstNode& node : source.GetNodes()) {
      const auto fused = nested_.find(node.GetOperatorType());
      status.Update(fused != nested_.end() ? Unfuse(node, *fused->second, body)
                                           : AddNode(node, body));
    }
    status.Update(AddOutputs(source.GetOutputs(), body));
    scopes_.pop_back();
    return status;
  }

  absl::Status Unfuse(Ort::ConstNode fused, const Model& part, Graph& body) {
    for (const OpsetImport& entry : part.opsets) model_->SetOpset(entry.domain, entry.version);
    ValueMapping mapping;
    auto input = part.graph().inputs().begin();
    for (const Ort::ConstValueInfo& info : fused.GetInputs()) {
      ASSIGN_OR_RETURN(mapping[*input++], Find(info));
    }
    for (const Value* weight : part.graph().initializers()) {
      Value* known = InScope(weight->name);
      mapping[weight] = known != nullptr ? known : AddWeight(weight->name, *weight->initializer());
    }
    for (const Node& node : part.graph().nodes()) CloneNode(node, body, nullptr, mapping);
    for (const Value* output : part.graph().outputs()) Define(*mapping[output]);
    return absl::OkStatus();
  }

  static absl::Status AddAttributes(Ort::ConstNode source, Node& node) {
    for (const Ort::ConstOpAttr& attribute : source.GetAttributes()) {
      const std::string name = attribute.GetName();
      if (node.GetGraph(name) != nullptr) continue;
      absl::StatusOr<Attribute::Data> data = ReadAttribute(attribute);
      RETURN_IF_ERROR(Within(absl::StrCat("attribute '", name, "'"), data.status()));
      node.SetAttribute({name, *std::move(data)});
    }
    return absl::OkStatus();
  }

  // ONNX Runtime frees its weights once we have them. A large one then stays in a file, so that it
  // takes no memory of the host's beside its copy on the GPU.
  absl::StatusOr<Tensor> ReadWeight(Ort::ConstValueInfo info) {
    Ort::ConstValue value{nullptr};
    Ort::ThrowOnError(info.GetInitializer(value));
    const Tensor view = ViewOf(value);
    if (view.byte_size() < kLargeWeightBytes) return CopyOf(value);
    if (is_outline_) return Tensor(view.dtype(), view.dims(), nullptr);
    Ort::ExternalInitializerInfo external{nullptr};
    Ort::ThrowOnError(info.GetExternalInitializerInfo(external));
    if (external == nullptr) {
      const Tensor moved = MoveToDisk(view);
      return moved.owner() != nullptr ? moved : view.Clone();
    }
    const std::string path = folder_ / external.GetFilePath();
    if (!files_.contains(path)) {
      ASSIGN_OR_RETURN(files_[path], MapWeightFile(path));
    }
    return WeightIn(files_[path], external.GetFileOffset(), view.dtype(), view.dims());
  }

  const NestedPartitions& nested_;
  const bool is_outline_;
  const std::filesystem::path folder_;
  std::unique_ptr<Model> model_ = std::make_unique<Model>();
  std::map<std::string, int64_t> opsets_;
  std::vector<absl::flat_hash_map<std::string, Value*>> scopes_;  // The innermost last.
  std::map<std::string, Tensor> files_;
};

}  // namespace

absl::StatusOr<Outline> ImportOutline(Ort::ConstGraph graph, const NestedPartitions& nested) {
  Importer importer(graph, nested, /*is_outline=*/true);
  Outline outline{.nodes = graph.GetNodes()};
  for (const Ort::ConstValueInfo& info : graph.GetInputs()) {
    if (!info.IsConstantInitializer()) importer.AddInput(info, importer.main());
  }
  for (const Ort::ConstNode& node : outline.nodes) {
    absl::Status status = importer.AddNode(node, importer.main());
    if (!status.ok()) outline.unread[importer.main().return_node().previous()] = std::move(status);
  }
  RETURN_IF_ERROR(importer.AddOutputs(graph.GetOutputs(), importer.main()));
  outline.model = importer.Finish();
  return outline;
}

absl::StatusOr<std::unique_ptr<Model>> ImportPartition(Ort::ConstGraph graph, Ort::ConstNode fused,
                                                       const NestedPartitions& nested) {
  Importer importer(graph, nested, /*is_outline=*/false);
  for (const Ort::ConstValueInfo& info : fused.GetInputs())
    importer.AddInput(info, importer.main());
  for (const Ort::ConstNode& node : graph.GetNodes())
    RETURN_IF_ERROR(importer.AddNode(node, importer.main()));
  RETURN_IF_ERROR(importer.AddOutputs(fused.GetOutputs(), importer.main()));
  return importer.Finish();
}

}  // namespace onnxopt::ort
