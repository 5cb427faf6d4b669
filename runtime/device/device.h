// What the executor needs of a device. It mirrors the part of the HIP API that is in use.
#ifndef ONNXOPT_RUNTIME_DEVICE_DEVICE_H_
#define ONNXOPT_RUNTIME_DEVICE_DEVICE_H_

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "onnxopt/kernel.h"
#include "onnxopt/session.h"
#include "onnxopt/shapes.h"

namespace onnxopt {

// The device's own handles: hipStream_t, hipEvent_t and hipGraphExec_t on a GPU.
using StreamHandle = void*;
using EventHandle = void*;
using ReplayHandle = void*;

struct DeviceInfo {
  std::string name;
  std::string target;  // What plain models are lowered for.
  std::string vendor;  // As targets spell it; empty when the device runs any vendor's plan.
  bool can_capture = false;
  // Whether two streams that joined a capture may each wait for the other. On AMD, ending such a
  // capture recurses without end.
  bool captures_mutual_waits = true;
  bool amends_in_flight = false;  // A graph may be amended while a launch of it is unfinished.
  bool audits = false;            // Wants to be told what each node reads and writes.
  std::vector<std::pair<std::string, std::string>> details = {};  // For a report of a bug.
  int card = 0;                                                   // The machine's number for it.
};

// Bytes that a node reads or writes, and the value that they stand for.
struct AuditedRange {
  const Value* value = nullptr;
  // Differs for each write within a run. Zero is nothing: such a write wipes the bytes, and such a
  // read is of memory that no node writes.
  uint64_t version = 0;
  const void* data = nullptr;
  int64_t bytes = 0;
};

struct Audit {
  const Node* node = nullptr;
  std::optional<Side> side;  // Where all the ranges must be; empty for a copy.
  std::vector<AuditedRange> reads;
  std::vector<AuditedRange> writes;
};

// Kernels of adjacent steps of one stream, which at some sizes run as one launch.
class JointKernel {
 public:
  virtual ~JointKernel() = default;
  virtual int size() const = 0;  // How many it joins.

  // Has a context for each, whose outputs exist. It need not write those that only the others read.
  // The plan may give a later output the bytes of an earlier input. False, with nothing queued,
  // where the kernels must run one by one.
  virtual absl::StatusOr<bool> TryRun(absl::Span<KernelContext* const> contexts) const = 0;
};

// A node and its kernel.
using NodeKernel = std::pair<const Node*, const Kernel*>;

// The pinned bytes that each run uploads for a streamed weight. A kernel that alone reads it may
// fill them in an order of its own.
struct WeightImage {
  Tensor bytes;
  bool is_filled = false;
};
using WeightImages = std::map<int, WeightImage*>;  // By the reader's slot.

// A device may stand for several GPUs of a plan. A call that names none means the first, or that
// of its stream, its memory or its node.
//
// Every method may be called from any thread. Nothing here touches the null stream or waits for the
// whole device.
class Device {
 public:
  virtual ~Device() = default;
  virtual const DeviceInfo& info() const = 0;

  // Makes this the calling thread's device. The runtime calls it on entry.
  virtual absl::Status Activate() { return absl::OkStatus(); }
  // The same for one of its GPUs, before kernels are run on that.
  virtual absl::Status Select(int /*gpu*/) { return Activate(); }

  // Aligned to 256 bytes. Pinned memory is visible to kernels at the same address. Fails with
  // ResourceExhausted when memory runs out. Free is given only memory that no queued work uses.
  virtual absl::StatusOr<void*> Allocate(Space space, int64_t bytes) = 0;
  virtual absl::StatusOr<void*> AllocateOn(int /*gpu*/, int64_t bytes) {
    return Allocate(Space::kGpu, bytes);
  }
  virtual void Free(Space space, void* data) = 0;
  // What the device knows `data` to be; kHost for memory that it has never heard of.
  virtual Space SpaceOf(const void* data) = 0;
  // Which GPU has this GPU memory; `expected` where that cannot be told from another.
  virtual int GpuOf(const void* /*data*/, int expected) { return expected; }
  // Whether a stream of one GPU can write the memory of another.
  virtual bool Reaches(int /*from*/, int /*to*/) const { return true; }
  // These two serve a group of single GPUs. The first makes that so, if the cards allow it.
  virtual bool Connect(int /*card*/) { return false; }
  virtual int CardOf(const void* /*data*/) { return info().card; }

  virtual absl::StatusOr<StreamHandle> CreateStream() = 0;
  virtual absl::StatusOr<StreamHandle> CreateStreamOn(int /*gpu*/) { return CreateStream(); }
  // Afterwards, nobody may wait for or ask about an event that was last recorded on it.
  virtual void DestroyStream(StreamHandle stream) = 0;
  virtual absl::StatusOr<EventHandle> CreateEvent(bool timed) = 0;
  virtual void DestroyEvent(EventHandle event) = 0;

  virtual absl::Status Record(EventHandle event, StreamHandle stream) = 0;
  virtual absl::Status StreamWait(StreamHandle stream, EventHandle event) = 0;
  virtual absl::Status HostWait(EventHandle event) = 0;
  virtual bool IsDone(EventHandle event) = 0;  // False too if the device cannot tell.
  virtual absl::StatusOr<double> MicrosecondsBetween(EventHandle start, EventHandle end) = 0;

  // Queues a copy between any two spaces. GPU memory must be the stream's own, or a target that it
  // reaches.
  virtual absl::Status Copy(void* to, Space to_space, const void* from, Space from_space,
                            int64_t bytes, StreamHandle stream) = 0;

  // Queues the upload of a weight. It is never done by a kernel, since the next kernel may start
  // early and read its weights. Pages of a file are released once they are read, and the host may
  // block for them.
  virtual absl::Status UploadWeight(void* to, const Tensor& weight, StreamHandle stream);

  // Under a memory limit, before kernels are made: those of `gpu` will hold `bytes` of weights,
  // which one allocation should serve. Without `has_room`, they must load no library.
  virtual void Economize(int /*gpu*/, int64_t /*bytes*/, bool /*has_room*/) {}

  // The kernel for a node that the plan has on this device; Unimplemented when there is none.
  // `shapes` holds for every input. Never asked for copies, views or control flow. `images` are
  // those of the node's streamed weights.
  virtual absl::StatusOr<std::unique_ptr<Kernel>> CreateKernel(const Node& node,
                                                               const Shapes& shapes,
                                                               const WeightImages& images) = 0;
  // Joins two or more kernels at the start of `steps`, which this device made; or returns null.
  virtual std::unique_ptr<JointKernel> Join(absl::Span<const NodeKernel> /*steps*/) {
    return nullptr;
  }
  // Called once all kernels exist, so that their code can be compiled together.
  virtual absl::Status FinishLoading() { return absl::OkStatus(); }
  // Until it is called with null, this thread's kernels say in `into` how they run, and why.
  virtual void Explain(std::string* /*into*/) {}
  // GPU memory that kernels hold for the inputs that they packed.
  virtual int64_t held_bytes() const { return 0; }

  // Between these two, work that this thread queues on `stream`, and on streams that wait for it,
  // is recorded instead of run. Every kernel that is recorded has run before with the same state.
  //
  // The streams and events must serve nothing else, and are destroyed if the capture fails. HIP
  // leaves such streams unusable, takes a question about an earlier event of a capturing stream for
  // an error, and lets an event carry one graph's nodes into the next.
  virtual absl::Status BeginCapture(StreamHandle stream);
  virtual absl::StatusOr<ReplayHandle> EndCapture(StreamHandle stream);
  virtual absl::Status Replay(ReplayHandle replay, StreamHandle stream);
  virtual void DestroyReplay(ReplayHandle /*replay*/) {}

  // How many launches and copies this thread's capture has recorded so far. Empty if some work
  // since the last call cannot be amended, as a library's cannot.
  virtual std::optional<int> CountCaptured() { return std::nullopt; }
  // Puts what `issue` queues in the place of the launches and copies [first, end) of `replay`, for
  // its later launches. Nothing runs. On failure, as when they are not as many, some may be
  // changed.
  virtual absl::Status Amend(ReplayHandle replay, int first, int end,
                             absl::FunctionRef<absl::Status()> issue);
  // Makes the next launch of an amended graph as quick as any other.
  virtual void Preload(ReplayHandle /*replay*/, StreamHandle /*stream*/) {}

  // If info().audits: called for each node once it is issued; `stream` is null for the host.
  virtual absl::Status Check(Audit /*audit*/, StreamHandle /*stream*/) { return absl::OkStatus(); }
  // The first failure of queued work on `stream` since the last call, where the device knows more
  // of it than the fault flag says.
  virtual absl::Status TakeFailure(StreamHandle /*stream*/) { return absl::OkStatus(); }
};

// A GPU plug-in exports this function, with C linkage, under the name below. Its error says why
// the GPU cannot be used.
using OpenGpuFunction = void(int index, const SessionOptions& options,
                             absl::StatusOr<std::unique_ptr<Device>>* result);
inline constexpr char kOpenGpuSymbol[] = "OnnxOptOpenGpu";

// This one counts the GPUs, for FindGpus().
using CountGpusFunction = int();
inline constexpr char kCountGpusSymbol[] = "OnnxOptCountGpus";

// And this one, for OpenCompiler().
using OpenCompilerFunction = void(const char* architecture, const SessionOptions& options,
                                  absl::StatusOr<std::unique_ptr<Device>>* result);
inline constexpr char kOpenCompilerSymbol[] = "OnnxOptOpenCompiler";

}  // namespace onnxopt

#endif  // ONNXOPT_RUNTIME_DEVICE_DEVICE_H_
