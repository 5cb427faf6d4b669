// Memory, streams, events and graphs on the emulated GPU.
//
// All work stands in one queue, and runs only when the host waits for it. What is refused follows
// the source of AMD's runtime, ROCm 6.2. Where that would crash, this aborts and says why.
#include "runtime/hip/emu/runtime.h"

#include <sys/sysinfo.h>

#include <chrono>
#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <set>
#include <utility>

#include "runtime/hip/api/rocm_abi.h"

namespace onnxopt::emu {
using Work = std::function<std::string()>;  // Gives its fault, if any.
using Moment = std::optional<std::chrono::steady_clock::time_point>;
}  // namespace onnxopt::emu

struct HipGraphNode {
  size_t index;
};

struct HipGraph {
  std::vector<std::shared_ptr<HipGraphNode>> nodes;
  std::vector<onnxopt::emu::Work> work;
  bool spoiled = false;
};

struct HipStream {
  std::shared_ptr<HipStream> self;    // Until it is destroyed.
  std::shared_ptr<HipGraph> capture;  // A failed one stays for good.
  bool began_capture = false;
  hipGraphNode_t last_node = nullptr;
  std::set<HipStream*> followers;  // They have waited for it in this capture.
};

struct HipEvent {
  std::weak_ptr<HipStream> stream;               // Of its last record.
  std::shared_ptr<onnxopt::emu::Moment> moment;  // Null if that was captured, or there is none.
  std::shared_ptr<HipGraph> capture;             // The one that it has served.
};

namespace onnxopt::emu {
namespace {

std::mutex mutex;
Allocations allocations;
std::deque<Work> queue;
std::string unreported;  // The first fault since a wait last failed.

thread_local int current_card = 0;
thread_local std::string last_error;
thread_local std::shared_ptr<HipGraph> own_capture;
thread_local std::shared_ptr<NodeScope> current_node;

[[noreturn]] void Crash(const char* cause) {
  std::fprintf(stderr, "the emulated GPU aborts where AMD's runtime would crash: %s\n", cause);
  std::abort();
}

hipError_t Refuse(hipError_t error, std::string cause) {
  last_error = std::move(cause);
  return error;
}

// A thread that captures may not allocate or wait.
bool SpoilsCapture() { return own_capture != nullptr && (own_capture->spoiled = true); }
hipError_t NotInCapture() {
  return Refuse(hipErrorStreamCaptureUnsupported, "the thread is capturing a graph");
}
hipError_t Spoiled() {
  return Refuse(hipErrorStreamCaptureInvalidated, "the stream's capture has failed");
}

void RunQueue(const Moment* until = nullptr) {
  while (!queue.empty() && (until == nullptr || !until->has_value())) {
    const Work work = std::move(queue.front());
    queue.pop_front();
    std::string fault = work();
    if (unreported.empty()) unreported = std::move(fault);
  }
}

hipError_t Await(const Moment* moment) {
  if (SpoilsCapture()) return NotInCapture();
  RunQueue(moment);
  return unreported.empty() ? hipSuccess
                            : Refuse(hipErrorLaunchFailure, std::exchange(unreported, ""));
}

hipError_t Submit(hipStream_t stream, Work work) {
  if (stream->capture == nullptr) {
    queue.push_back(std::move(work));
    return hipSuccess;
  }
  HipGraph& graph = *stream->capture;
  stream->last_node =
      graph.nodes.emplace_back(std::make_shared<HipGraphNode>(graph.work.size())).get();
  graph.work.push_back(std::move(work));
  return stream->capture->spoiled ? Spoiled() : hipSuccess;
}

// For a question about an event, or a wait for it.
hipError_t LookAtStream(hipEvent_t event) {
  const std::shared_ptr<HipStream> stream = event->stream.lock();
  if (stream == nullptr && event->moment != nullptr) Crash("an event's stream has been destroyed");
  if (stream == nullptr || stream->capture == nullptr) return hipSuccess;
  stream->capture->spoiled = true;
  return Refuse(hipErrorCapturedEvent, "the event's stream is capturing a graph");
}

void LeaveCapture(HipStream& stream, std::set<HipStream*> leaders) {
  if (!leaders.insert(&stream).second) Crash("two streams of a capture have waited for each other");
  for (HipStream* follower : stream.followers) LeaveCapture(*follower, leaders);
  stream = {.self = stream.self};
}

const Allocation* AllocationOf(const void* data) {
  return FindAllocation(allocations, reinterpret_cast<uintptr_t>(data));
}

hipError_t Allocate(void** data, size_t bytes, bool pinned) {
  const std::lock_guard lock(mutex);
  if (SpoilsCapture()) return NotInCapture();
  constexpr size_t kAlignment = 256;
  struct sysinfo machine = {};
  sysinfo(&machine);
  // The spare bytes belong to no allocation.
  if (bytes > uint64_t{machine.totalram} * machine.mem_unit ||
      posix_memalign(data, kAlignment, bytes + kAlignment) != 0) {
    return Refuse(hipErrorOutOfMemory, "out of memory");
  }
  std::memset(*data, 0xff, bytes);  // A NaN in every format.
  const Range range = Range::Of(*data, bytes);
  allocations[range.begin] = {range, pinned};
  return hipSuccess;
}

hipError_t Release(void* data) {
  const std::lock_guard lock(mutex);
  if (SpoilsCapture()) return NotInCapture();
  RunQueue();
  if (allocations.erase(reinterpret_cast<uintptr_t>(data)) == 0) Crash("memory is freed twice");
  std::free(data);
  return hipSuccess;
}

hipError_t MakeCopy(void* to, const void* from, size_t bytes, Work& work) {
  for (const void* data : {static_cast<const void*>(to), from}) {
    const Allocation* allocation = AllocationOf(data);
    if (allocation != nullptr &&
        !allocation->range.Holds(reinterpret_cast<uintptr_t>(data), bytes)) {
      return Refuse(hipErrorInvalidValue, "it passes the end of an allocation");
    }
  }
  work = [=] {
    std::memmove(to, from, bytes);
    return std::string();
  };
  return hipSuccess;
}

hipError_t MakeLaunch(const hipKernelNodeParams& given, Work& work) {
  const auto* function = static_cast<hipFunction_t>(given.func);
  const auto [x, y, z] = given.gridDim;
  const unsigned threads = given.blockDim.x;
  if (threads == 0 || threads > std::min(kMostThreads, function->kernel->most_threads)) {
    return Refuse(hipErrorInvalidValue, "it is not compiled for that many threads");
  }
  if (uint64_t{x} * threads > UINT32_MAX || x == 0 || y == 0 || z == 0 ||
      std::max(y, z) > 1 << 16) {
    return Refuse(hipErrorInvalidValue, "the grid is empty or too large");
  }
  if (given.sharedMemBytes > kLdsBytes)
    return Refuse(hipErrorInvalidValue, "it asks for over 64 KiB of shared memory");
  const auto* params = static_cast<const std::byte*>(given.kernelParams[0]);
  Launch launch = {*function,
                   &kCards.at(current_card),
                   {x, y, z},
                   threads,
                   given.sharedMemBytes,
                   {params, params + function->kernel->params_bytes},
                   current_node != nullptr ? current_node : std::make_shared<NodeScope>()};
  work = [launch = std::move(launch)] {
    // After a fault, a kernel would read what was never written.
    return unreported.empty() ? RunBlocks(launch, allocations) : "";
  };
  return hipSuccess;
}

}  // namespace

void BeginNode() { current_node = std::make_shared<NodeScope>(); }

void EndNode(NodeScope node) {
  const std::lock_guard lock(mutex);
  *std::exchange(current_node, nullptr) = std::move(node);
}

extern "C" {

const char* hipGetErrorString(hipError_t error) {
  return error == hipErrorInvalidImage || error == hipErrorNotFound ? "it is not there"
                                                                    : last_error.c_str();
}
hipError_t hipGetLastError() { return hipSuccess; }

hipError_t hipGetDeviceCount(int* count) {
  *count = kCards.size();
  return hipSuccess;
}

hipError_t hipSetDevice(int index) {
  current_card = index;
  return hipSuccess;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* device, int index) {
  const Card& card = kCards.at(index);
  *device = {.sharedMemPerBlock = kLdsBytes,
             .warpSize = card.lanes,
             .multiProcessorCount = card.multiprocessors};
  card.name.copy(device->gcnArchName, card.name.size());
  std::snprintf(device->name, sizeof(device->name), "emu:%.16s", device->gcnArchName);
  return hipSuccess;
}

// Cards of different architectures are no peers.
hipError_t hipDeviceCanAccessPeer(int* is_possible, int, int) {
  *is_possible = 0;
  return hipSuccess;
}
hipError_t hipDeviceEnablePeerAccess(int, unsigned) {
  return Refuse(hipErrorInvalidValue, "the cards are no peers");
}

hipError_t hipMalloc(void** data, size_t bytes) { return Allocate(data, bytes, false); }
hipError_t hipHostMalloc(void** data, size_t bytes, unsigned) {
  return Allocate(data, bytes, true);
}
hipError_t hipFree(void* data) { return Release(data); }
hipError_t hipHostFree(void* data) { return Release(data); }

hipError_t hipPointerGetAttributes(hipPointerAttribute_t* attributes, const void* data) {
  const std::lock_guard lock(mutex);
  const Allocation* allocation = AllocationOf(data);
  if (allocation == nullptr) return Refuse(hipErrorInvalidValue, "the memory is not the GPU's");
  void* address = const_cast<void*>(data);
  *attributes = {.devicePointer = address, .hostPointer = allocation->pinned ? address : nullptr};
  return hipSuccess;
}

hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, int, hipStream_t stream) {
  const std::lock_guard lock(mutex);
  Work work;
  if (const hipError_t error = MakeCopy(to, from, bytes, work)) return error;
  const hipError_t error = Submit(stream, std::move(work));
  const bool pageable = AllocationOf(to) == nullptr || AllocationOf(from) == nullptr;
  if (pageable && stream->capture == nullptr) RunQueue();
  return error;
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned x, unsigned y, unsigned z,
                                 unsigned threads, unsigned, unsigned, unsigned shared_bytes,
                                 hipStream_t stream, void** arguments, void**) {
  Work work;
  const hipError_t error =
      MakeLaunch({{threads, 1, 1}, nullptr, function, {x, y, z}, arguments, shared_bytes}, work);
  const std::lock_guard lock(mutex);
  return error != hipSuccess ? error : Submit(stream, std::move(work));
}

hipError_t hipStreamGetCaptureInfo_v2(hipStream_t stream, hipStreamCaptureStatus* status,
                                      unsigned long long*, hipGraph_t*, const hipGraphNode_t** last,
                                      size_t* count) {
  *status = stream->capture != nullptr ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone;
  *last = &stream->last_node;
  *count = stream->last_node != nullptr ? 1 : 0;
  return hipSuccess;
}

hipError_t hipGraphExecKernelNodeSetParams(hipGraphExec_t replay, hipGraphNode_t node,
                                           const hipKernelNodeParams* launch) {
  return MakeLaunch(*launch, replay->work.at(node->index));
}

hipError_t hipGraphExecMemcpyNodeSetParams1D(hipGraphExec_t replay, hipGraphNode_t node, void* to,
                                             const void* from, size_t bytes, int) {
  const std::lock_guard lock(mutex);
  return MakeCopy(to, from, bytes, replay->work.at(node->index));
}

hipError_t hipStreamCreateWithFlags(hipStream_t* result, unsigned) {
  const auto stream = std::make_shared<HipStream>();
  stream->self = stream;
  *result = stream.get();
  return hipSuccess;
}

hipError_t hipStreamDestroy(hipStream_t stream) {
  const std::lock_guard lock(mutex);
  const std::shared_ptr<HipStream> last = std::move(stream->self);
  return hipSuccess;
}

hipError_t hipStreamSynchronize(hipStream_t) {
  const std::lock_guard lock(mutex);
  return Await(nullptr);
}

hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned) {
  const std::lock_guard lock(mutex);
  const std::shared_ptr<HipStream> leader = event->stream.lock();
  if (leader == nullptr || (leader->capture == nullptr && stream->capture == nullptr))
    return hipSuccess;
  if (leader->capture == nullptr || event->moment != nullptr) {
    return Refuse(hipErrorStreamCaptureIsolation, "the wait crosses the edge of a capture");
  }
  stream->capture = leader->capture;
  if (!stream->began_capture) leader->followers.insert(stream);
  return hipSuccess;
}

hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned) {
  *event = new HipEvent;
  return hipSuccess;
}

hipError_t hipEventDestroy(hipEvent_t event) {
  const std::lock_guard lock(mutex);
  delete event;
  return hipSuccess;
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  const std::lock_guard lock(mutex);
  event->stream = stream->self;
  if (stream->capture != nullptr) {
    if (event->capture != nullptr && event->capture != stream->capture)
      Crash("an event serves a second capture");
    event->capture = stream->capture;
    event->moment = nullptr;
    return hipSuccess;
  }
  event->moment = std::make_shared<Moment>();
  return Submit(stream, [moment = event->moment] {
    *moment = std::chrono::steady_clock::now();
    return std::string();
  });
}

hipError_t hipEventSynchronize(hipEvent_t event) {
  const std::lock_guard lock(mutex);
  const hipError_t error = LookAtStream(event);
  return error != hipSuccess || event->moment == nullptr ? error : Await(event->moment.get());
}

hipError_t hipEventQuery(hipEvent_t event) {
  const std::lock_guard lock(mutex);
  const hipError_t error = LookAtStream(event);
  return error != hipSuccess || event->moment == nullptr || event->moment->has_value()
             ? error
             : hipErrorNotReady;
}

hipError_t hipEventElapsedTime(float* milliseconds, hipEvent_t start, hipEvent_t end) {
  const std::lock_guard lock(mutex);
  if (start->moment == nullptr || end->moment == nullptr || !*start->moment || !*end->moment) {
    return Refuse(hipErrorNotReady, "an event has not happened");
  }
  *milliseconds = std::chrono::duration<float, std::milli>(**end->moment - **start->moment).count();
  return hipSuccess;
}

hipError_t hipStreamBeginCapture(hipStream_t stream, int) {
  const std::lock_guard lock(mutex);
  if (stream->capture != nullptr) return Refuse(hipErrorIllegalState, "the stream is in a capture");
  own_capture = stream->capture = std::make_shared<HipGraph>();
  stream->began_capture = true;
  return hipSuccess;
}

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph) {
  const std::lock_guard lock(mutex);
  if (!stream->began_capture) return Refuse(hipErrorIllegalState, "the stream began no capture");
  own_capture = nullptr;
  if (stream->capture->spoiled) return Spoiled();
  *graph = new HipGraph(std::move(*stream->capture));
  LeaveCapture(*stream, {});
  return hipSuccess;
}

hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* replay, hipGraph_t graph,
                                        unsigned long long) {
  *replay = new HipGraph(*graph);
  return hipSuccess;
}

hipError_t hipGraphLaunch(hipGraphExec_t replay, hipStream_t stream) {
  const std::lock_guard lock(mutex);
  if (stream->capture != nullptr) return Spoiled();
  queue.insert(queue.end(), replay->work.begin(), replay->work.end());
  return hipSuccess;
}

hipError_t hipGraphDestroy(hipGraph_t graph) {
  delete graph;
  return hipSuccess;
}

hipError_t hipGraphExecDestroy(hipGraphExec_t replay) {
  delete replay;
  return hipSuccess;
}

}  // extern "C"

}  // namespace onnxopt::emu
