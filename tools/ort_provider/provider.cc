#include "tools/ort_provider/provider.h"

#include "absl/strings/str_join.h"
#include "onnxopt/weights.h"
#include "tools/ort_provider/allocator.h"
#include "tools/ort_provider/claim.h"
#include "tools/ort_provider/control_flow.h"
#include "tools/ort_provider/run.h"

namespace onnxopt::ort {
namespace {

Provider& Self(OrtEp* self) { return *static_cast<Provider*>(self); }

void AddPartition(OrtEpGraphSupportInfo* claims, absl::Span<const OrtNode* const> nodes) {
  const OrtNodeFusionOptions options = {.ort_version_supported = ORT_API_VERSION,
                                        .drop_constant_initializers = true};
  Ort::ThrowOnError(Ort::GetEpApi().EpGraphSupportInfo_AddNodesToFuse(claims, nodes.data(),
                                                                      nodes.size(), &options));
}

// ONNX Runtime copies the graph of a SequenceMap when it expands that, and refuses a fused node
// there.
bool RunsPartitions(Ort::ConstNode parent) {
  const std::string op = parent.GetOperatorType();
  return parent.GetDomain().empty() && (op == "If" || op == "Loop" || op == "Scan");
}

// Any node will do to make ONNX Runtime call Compile.
void ClaimOneNode(Ort::ConstGraph graph, OrtEpGraphSupportInfo* claims) {
  for (const Ort::ConstNode& node : graph.GetNodes()) {
    if (node.GetEpName().empty()) return AddPartition(claims, {node});
  }
}

}  // namespace

Provider::Provider(const OrtSessionOptions* options, int gpu, const OrtLogger* logger)
    : OrtEp{}, gpu_(gpu), logger_(logger), kernels_(ControlFlowKernels(memory_)) {
  ort_version_supported = ORT_API_VERSION;
  GetName = [](const OrtEp* /*self*/) noexcept -> const char* { return kProviderName; };
  GetCapability = [](OrtEp* self, const OrtGraph* graph, OrtEpGraphSupportInfo* claims) noexcept {
    return Answer([&] {
      absl::Status& failure = Self(self).failure_;
      if (failure.ok())
        failure = Caught([&] { return Self(self).Choose(Ort::ConstGraph(graph), claims); });
      if (!failure.ok()) ClaimOneNode(Ort::ConstGraph(graph), claims);
      return absl::OkStatus();
    });
  };
  Compile = [](OrtEp* self, const OrtGraph** graphs, const OrtNode** fused, size_t count,
               OrtNodeComputeInfo** results, OrtNode** /*contexts*/) noexcept {
    return Answer([&]() -> absl::Status {
      for (size_t index = 0; index < count; ++index) {
        ASSIGN_OR_RETURN(
            std::unique_ptr<Partition> partition,
            Self(self).Take(Ort::ConstGraph(graphs[index]), Ort::ConstNode(fused[index])));
        results[index] = partition.release();
      }
      return absl::OkStatus();
    });
  };
  ReleaseNodeComputeInfos = [](OrtEp* /*self*/, OrtNodeComputeInfo** partitions,
                               size_t count) noexcept {
    for (size_t index = 0; index < count; ++index)
      delete static_cast<Partition*>(partitions[index]);
  };
  GetKernelRegistry = [](OrtEp* self, const OrtKernelRegistry** result) noexcept -> OrtStatus* {
    *result = Self(self).kernels_;
    return nullptr;
  };
  CreateAllocator = [](OrtEp* self, const OrtMemoryInfo* /*info*/, OrtAllocator** result) noexcept {
    return Answer([&] {
      *result = new Allocator(Self(self).gpu_, Self(self).memory_);
      return absl::OkStatus();
    });
  };
  OnRunStart = [](OrtEp* self, const OrtRunOptions* /*options*/) noexcept {
    return Answer([&] { return Self(self).BeginRun(); });
  };
  OnRunEnd = [](OrtEp* self, const OrtRunOptions* /*options*/, bool /*waits*/) noexcept {
    return Answer([&] { return Run::End(*Self(self).memory_); });
  };
  failure_ = Caught([&] { return Open(options); });
}

Provider::~Provider() {
  if (memory_ != nullptr) memory_->ForgetStream();
}

absl::Status Provider::Open(const OrtSessionOptions* options) {
  ASSIGN_OR_RETURN(settings_, ReadSettings(options, gpu_));
  SessionOptions& session = settings_.session;
  std::vector<std::string> notes;
  ASSIGN_OR_RETURN(session.accelerator, Accelerator::Open(session, &notes));
  for (const std::string& note : notes) Log(logger_, ORT_LOGGING_LEVEL_WARNING, note);
  if (settings_.stream && gpu_ == kNoGpu) return Invalid("user_compute_stream needs a real GPU");

  // What ONNX Runtime takes for the memory of a real GPU must be that, wherever we run.
  std::shared_ptr<Accelerator> edge = session.accelerator;
  shares_device_ = gpu_ == kNoGpu || session.device == absl::StrCat("gpu:", gpu_);
  if (!shares_device_) {
    ASSIGN_OR_RETURN(const std::shared_ptr<Memory> shared, Memory::OfProcess(gpu_));
    edge = shared->accelerator();
    Log(logger_, ORT_LOGGING_LEVEL_WARNING,
        absl::StrCat("ONNX Runtime keeps inputs and outputs on GPU ", gpu_, ", so they reach '",
                     session.device, "' through the host; device_id chooses its GPU"));
  }
  memory_ = std::make_shared<Memory>(std::move(edge), gpu_, settings_.stream);
  if (shares_device_ && session.accelerator->name() != "cpu")
    session.lowering.io.insert(session.lowering.io.begin(), {"*", Side::kGpu});
  return absl::OkStatus();
}

absl::Status Provider::Choose(Ort::ConstGraph graph, OrtEpGraphSupportInfo* claims) {
  const Ort::ConstNode parent = graph.GetParentNode();
  is_nested_ = parent != nullptr;
  if (is_nested_ && !RunsPartitions(parent)) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Outline outline, ImportOutline(graph, nested_));
  Claim claim = ClaimNodes(outline, settings_.session);
  if (!is_nested_) {
    RETURN_IF_ERROR(CheckGivenSizes(*outline.model, settings_.session.lowering));
    for (const Ort::ConstValueInfo& input : graph.GetInputs()) inputs_.insert(input.GetName());
    is_whole_ = claim.is_whole;
    left_ = std::move(claim.left);
  }
  for (const std::vector<const OrtNode*>& nodes : claim.partitions) AddPartition(claims, nodes);
  for (const OrtNode* node : claim.stepped)
    Ort::ThrowOnError(Ort::GetEpApi().EpGraphSupportInfo_AddSingleNode(claims, node));
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<Partition>> Provider::Take(Ort::ConstGraph graph,
                                                          Ort::ConstNode fused) {
  RETURN_IF_ERROR(failure_);
  ASSIGN_OR_RETURN(std::unique_ptr<Model> model, ImportPartition(graph, fused, nested_));
  if (is_nested_) {
    // A partition of the enclosing graph may yet take this one in.
    const std::string name = fused.GetOperatorType();
    if (!nested_.emplace(name, std::move(model)).second)
      return Internal("ONNX Runtime has given two partitions the name ", name);
    const auto load = [this, name] { return Load(nested_.at(name)->Clone()); };
    return std::make_unique<Partition>(load, memory_, shares_device_);
  }
  const auto load = [&] { return Load(std::move(model)); };
  auto partition = std::make_unique<Partition>(load, memory_, shares_device_);
  RETURN_IF_ERROR(partition->Load());
  WarnOfLeftNodes();
  return partition;
}

absl::StatusOr<std::unique_ptr<Session>> Provider::Load(std::unique_ptr<Model> model) {
  SessionOptions options = settings_.session;
  options.lowering = ForPartition(options.lowering, *model);
  for (Value* input : model->graph().inputs()) {
    if (!inputs_.contains(input->name)) DoubtSizes(*input, options.lowering);
  }
  const int nodes = model->graph().num_nodes();
  ASSIGN_OR_RETURN(std::unique_ptr<Session> session, Session::Create(std::move(model), options));
  ForEachGraph(session->model().graph(), [](const Graph& inner) {
    for (const Value* weight : inner.initializers()) {
      if (weight->initializer() != nullptr) ReleasePages(*weight->initializer());
    }
  });
  for (const std::string& note : session->notes()) Log(logger_, ORT_LOGGING_LEVEL_WARNING, note);
  Log(logger_, ORT_LOGGING_LEVEL_INFO,
      absl::StrCat("partition ", ++partitions_, " has ", nodes, " nodes, on ",
                   session->device_name()));
  return session;
}

absl::Status Provider::BeginRun() {
  RETURN_IF_ERROR(failure_);
  std::call_once(first_run_, [this] {
    WarnOfLeftNodes();  // With no partition, nothing was compiled.
    nested_.clear();
  });
  return Run::Begin(memory_, is_whole_ && partitions_ == 1);
}

void Provider::WarnOfLeftNodes() {
  constexpr size_t kMostListed = 8;
  if (left_.empty()) return;
  Log(logger_, ORT_LOGGING_LEVEL_WARNING,
      absl::StrCat("nodes that ONNX Runtime runs itself, ", left_.size(), " in all:\n  ",
                   absl::StrJoin(absl::MakeSpan(left_).subspan(0, kMostListed), "\n  ")));
  left_.clear();
}

}  // namespace onnxopt::ort
