#include "runtime/hip/api/graphs.h"

#include <array>
#include <memory>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "onnxopt/status.h"
#include "runtime/hip/driver.h"

namespace onnxopt::hip {
namespace {

// A node keeps its kind and its clusters for good. A copy has none.
using Clusters = std::array<int, 3>;
constexpr Clusters kOfCopy = {};

struct CapturedGraph {
  ~CapturedGraph() {
    if (executable != nullptr) ToStatus(hipGraphExecDestroy(executable), "").IgnoreError();
    if (graph != nullptr) ToStatus(hipGraphDestroy(graph), "").IgnoreError();
  }

  hipGraph_t graph = nullptr;  // The nodes are its own.
  hipGraphExec_t executable = nullptr;
  std::vector<std::pair<hipGraphNode_t, Clusters>> nodes;
  bool has_unlisted = false;  // Since the last count.
};

struct Amendment {
  const CapturedGraph& captured;
  int next;
  int end;
};

thread_local std::unique_ptr<CapturedGraph> capturing;
thread_local Amendment* amending = nullptr;

absl::Status DoesNotFit() { return absl::AbortedError("the launches differ from those captured"); }

absl::StatusOr<hipGraphNode_t> NextToAmend(const Clusters& clusters) {
  if (amending->next == amending->end) return DoesNotFit();
  const auto& [node, captured] = amending->captured.nodes[amending->next++];
  if (captured != clusters) return DoesNotFit();
  return node;
}

// What comes next on the stream would follow just the node that has been added last.
void ListLastNode(hipStream_t stream, const Clusters& clusters) {
  if (capturing == nullptr) return;
  hipStreamCaptureStatus status = {};
  const hipGraphNode_t* last = nullptr;
  size_t count = 0;
  const hipError_t error =
      hipStreamGetCaptureInfo_v2(stream, &status, nullptr, nullptr, &last, &count);
  if (ToStatus(error, "").ok() && count == 1) {
    capturing->nodes.emplace_back(*last, clusters);
  } else {
    capturing->has_unlisted = true;
  }
}

}  // namespace

bool IsAmending() { return amending != nullptr; }

absl::Status BeforeLibraryCall() {
  if (capturing != nullptr) capturing->has_unlisted = true;
  return IsAmending() ? DoesNotFit() : absl::OkStatus();
}

absl::Status LaunchFunction(void* function, const GpuProperties& properties, const Grid& grid,
                            const void* params, void* stream) {
  RETURN_IF_ERROR(ReserveSharedMemory(function, properties, grid));
  void* argument = const_cast<void*>(params);
  if (!IsAmending()) {
    RETURN_IF_ERROR(
        QueueFunction(function, properties, grid, &argument, static_cast<hipStream_t>(stream)));
    ListLastNode(static_cast<hipStream_t>(stream), grid.cluster);
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(hipGraphNode_t node, NextToAmend(grid.cluster));
  hipKernelNodeParams launch = {};
  launch.func = function;
  launch.gridDim = {static_cast<unsigned>(grid.x), static_cast<unsigned>(grid.y),
                    static_cast<unsigned>(grid.z)};
  launch.blockDim = {static_cast<unsigned>(grid.threads), 1, 1};
  launch.sharedMemBytes = static_cast<unsigned>(grid.shared_bytes);
  launch.kernelParams = &argument;
  return ToStatus(hipGraphExecKernelNodeSetParams(amending->captured.executable, node, &launch),
                  "amend a launch");
}

namespace graphs {

absl::Status Copy(void* to, const void* from, int64_t bytes, hipStream_t stream) {
  if (IsAmending()) {
    ASSIGN_OR_RETURN(hipGraphNode_t node, NextToAmend(kOfCopy));
    return ToStatus(hipGraphExecMemcpyNodeSetParams1D(amending->captured.executable, node, to, from,
                                                      bytes, hipMemcpyDefault),
                    "amend a copy");
  }
  RETURN_IF_ERROR(
      ToStatus(hipMemcpyAsync(to, from, bytes, hipMemcpyDefault, stream), "queue a copy"));
  ListLastNode(stream, kOfCopy);
  return absl::OkStatus();
}

absl::Status BeginCapture(hipStream_t stream) {
  RETURN_IF_ERROR(ToStatus(hipStreamBeginCapture(stream, hipStreamCaptureModeThreadLocal),
                           "begin to capture a graph"));
  capturing = std::make_unique<CapturedGraph>();
  return absl::OkStatus();
}

absl::StatusOr<ReplayHandle> EndCapture(hipStream_t stream) {
  std::unique_ptr<CapturedGraph> captured = std::move(capturing);
  hipGraph_t graph = nullptr;
  RETURN_IF_ERROR(ToStatus(hipStreamEndCapture(stream, &graph), "capture a graph"));
  captured->graph = graph;
  hipGraphExec_t executable = nullptr;
  RETURN_IF_ERROR(
      ToStatus(hipGraphInstantiateWithFlags(&executable, graph, 0), "instantiate a graph"));
  captured->executable = executable;
  return captured.release();
}

std::optional<int> CountCaptured() {
  if (std::exchange(capturing->has_unlisted, false)) return std::nullopt;
  return static_cast<int>(capturing->nodes.size());
}

absl::Status Amend(ReplayHandle replay, int first, int end,
                   absl::FunctionRef<absl::Status()> issue) {
  Amendment amendment = {*static_cast<CapturedGraph*>(replay), first, end};
  amending = &amendment;
  const absl::Cleanup finish = [] { amending = nullptr; };
  RETURN_IF_ERROR(issue());
  return amendment.next == end ? absl::OkStatus() : DoesNotFit();
}

void Destroy(ReplayHandle replay) { delete static_cast<CapturedGraph*>(replay); }

hipGraphExec_t ExecutableOf(ReplayHandle replay) {
  return static_cast<CapturedGraph*>(replay)->executable;
}

}  // namespace graphs
}  // namespace onnxopt::hip
