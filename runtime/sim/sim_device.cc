#include "runtime/sim/sim_device.h"

#include <cstring>
#include <map>
#include <mutex>
#include <thread>

#include "onnxopt/status.h"
#include "onnxopt/weights.h"
#include "runtime/execute/host_device.h"
#include "runtime/execute/host_kernel.h"
#include "runtime/sim/memory.h"
#include "runtime/sim/queued_kernel.h"
#include "runtime/sim/queues.h"

namespace onnxopt::sim {
namespace {

struct Event {
  std::shared_ptr<Moment> last;  // Null before its first record.
};
// What a handle points to. A capture keeps the events that it uses alive.
using SharedEvent = std::shared_ptr<Event>;

// The calls that were made during a capture, to be made again.
struct Capture {
  std::vector<std::pair<StreamHandle, std::function<void(Queue&)>>> calls;
  StreamHandle origin = nullptr;
  std::map<StreamHandle, Queue*> sides;  // They stand in for the other streams, which are gone.
};

Queue& QueueOf(StreamHandle stream) { return *static_cast<Queue*>(stream); }
SharedEvent& EventOf(EventHandle event) { return *static_cast<SharedEvent*>(event); }

class SimDevice final : public HostDevice {
 public:
  explicit SimDevice(const SessionOptions& options)
      : kernels_(options.kernels), peer_copies_(options.peer_copies), queues_(options.seed) {}

  const DeviceInfo& info() const override { return info_; }

  absl::StatusOr<void*> Allocate(Space space, int64_t bytes) override {
    return Take(space, bytes, 0);
  }
  absl::StatusOr<void*> AllocateOn(int gpu, int64_t bytes) override {
    return Take(Space::kGpu, bytes, gpu);
  }

  void Free(Space space, void* data) override {
    const std::lock_guard lock(mutex_);
    memory_.Remove(data);
    HostDevice::Free(space, data);
  }

  Space SpaceOf(const void* data) override {
    const std::lock_guard lock(mutex_);
    return memory_.SpaceOf(data);
  }

  int GpuOf(const void* data, int expected) override {
    const std::lock_guard lock(mutex_);
    return memory_.GpuOf(data).value_or(expected);
  }

  bool Reaches(int from, int to) const override { return from == to || peer_copies_; }

  absl::StatusOr<StreamHandle> CreateStream() override { return CreateStreamOn(0); }

  absl::StatusOr<StreamHandle> CreateStreamOn(int gpu) override {
    const std::lock_guard lock(mutex_);
    Queue* queue = queues_.Create();
    queue->gpu = gpu;
    return queue;
  }

  void DestroyStream(StreamHandle stream) override {
    const std::lock_guard lock(mutex_);
    queues_.Destroy(&QueueOf(stream));
  }

  absl::StatusOr<EventHandle> CreateEvent(bool /*timed*/) override {
    return new SharedEvent(std::make_shared<Event>());
  }
  void DestroyEvent(EventHandle event) override { delete &EventOf(event); }

  absl::Status Record(EventHandle event, StreamHandle stream) override {
    return Submit(stream, [this, kept = EventOf(event)](Queue& queue) {
      kept->last = std::make_shared<Moment>(Moment{&queue});
      queues_.Push(queue, {.reaches = kept->last});
    });
  }

  absl::Status StreamWait(StreamHandle stream, EventHandle event) override {
    return Submit(stream, [this, kept = EventOf(event)](Queue& queue) {
      if (kept->last) queues_.Push(queue, {.awaits = kept->last});
    });
  }

  absl::Status HostWait(EventHandle event) override {
    const std::lock_guard lock(mutex_);
    if (captures_.contains(std::this_thread::get_id())) {
      return Internal("the host waits during a capture");
    }
    if (EventOf(event)->last) queues_.RunUntil(*EventOf(event)->last);
    return absl::OkStatus();
  }

  bool IsDone(EventHandle event) override {
    const std::lock_guard lock(mutex_);
    return !EventOf(event)->last || EventOf(event)->last->reached;
  }

  absl::StatusOr<double> MicrosecondsBetween(EventHandle start, EventHandle end) override {
    const std::lock_guard lock(mutex_);
    const auto elapsed = EventOf(end)->last->time - EventOf(start)->last->time;
    return std::chrono::duration<double, std::micro>(elapsed).count();
  }

  absl::Status Copy(void* to, Space to_space, const void* from, Space from_space, int64_t bytes,
                    StreamHandle stream) override {
    if ((SpaceOf(to) == Space::kGpu) != (to_space == Space::kGpu) ||
        (SpaceOf(from) == Space::kGpu) != (from_space == Space::kGpu)) {
      return absl::DataLossError("wrong-device access: a copy is told the wrong kind of memory");
    }
    const int gpu = stream != nullptr ? QueueOf(stream).gpu : 0;
    if (GpuOf(from, gpu) != gpu || !Reaches(gpu, GpuOf(to, gpu))) {
      return absl::DataLossError("wrong-device access: a copy's stream does not reach its memory");
    }
    return Enqueue(stream, [=] {
      std::memmove(to, from, bytes);
      return absl::OkStatus();
    });
  }

  absl::Status UploadWeight(void* to, const Tensor& weight, StreamHandle stream) override {
    RETURN_IF_ERROR(Device::UploadWeight(to, weight, stream));
    if (weight.space() == Space::kPinned) return absl::OkStatus();
    return Enqueue(stream, [weight] {
      ReleasePages(weight);
      return absl::OkStatus();
    });
  }

  absl::StatusOr<std::unique_ptr<Kernel>> CreateKernel(const Node& node, const Shapes& shapes,
                                                       const WeightImages& /*images*/) override {
    // The user's host kernel stands in for a GPU's, except where a real GPU has a built-in one.
    const CustomKernel* custom = FindCustomKernel(kernels_, node, Side::kHost);
    const bool is_users = custom != nullptr && !IsBuiltinOp(node.domain, node.op);
    ASSIGN_OR_RETURN(std::unique_ptr<Kernel> kernel,
                     is_users ? custom->create(node) : CreateHostKernel(node, shapes, kernels_));
    const auto queue = [this](StreamHandle stream, std::function<absl::Status()> run) {
      Enqueue(stream, std::move(run)).IgnoreError();
    };
    const auto drain = [this](StreamHandle stream) {
      const std::lock_guard lock(mutex_);
      queues_.Drain(QueueOf(stream));
    };
    return MakeQueuedKernel(std::move(kernel), {queue, drain});
  }

  absl::Status BeginCapture(StreamHandle stream) override {
    const std::lock_guard lock(mutex_);
    captures_[std::this_thread::get_id()] = {.origin = stream};
    return absl::OkStatus();
  }

  absl::StatusOr<ReplayHandle> EndCapture(StreamHandle /*stream*/) override {
    const std::lock_guard lock(mutex_);
    return new Capture(std::move(captures_.extract(std::this_thread::get_id()).mapped()));
  }

  absl::Status Replay(ReplayHandle replay, StreamHandle stream) override {
    const std::lock_guard lock(mutex_);
    Capture& capture = *static_cast<Capture*>(replay);
    for (const auto& [captured_on, call] : capture.calls) {
      if (captured_on == capture.origin) {
        call(QueueOf(stream));
        continue;
      }
      Queue*& side = capture.sides[captured_on];
      if (side == nullptr) side = queues_.Create();
      side->reports_to = &QueueOf(stream);
      call(*side);
    }
    return absl::OkStatus();
  }

  void DestroyReplay(ReplayHandle replay) override {
    const std::lock_guard lock(mutex_);
    const std::unique_ptr<Capture> capture(static_cast<Capture*>(replay));
    for (const auto& [stream, side] : capture->sides) queues_.Destroy(side);
  }

  std::optional<int> CountCaptured() override {
    const std::lock_guard lock(mutex_);
    return static_cast<int>(captures_.at(std::this_thread::get_id()).calls.size());
  }

  absl::Status Amend(ReplayHandle replay, int first, int end,
                     absl::FunctionRef<absl::Status()> issue) override {
    RETURN_IF_ERROR(BeginCapture(nullptr));
    const absl::Status status = issue();
    const std::lock_guard lock(mutex_);
    const Capture fresh = std::move(captures_.extract(std::this_thread::get_id()).mapped());
    RETURN_IF_ERROR(status);
    if (std::ssize(fresh.calls) != end - first)
      return absl::AbortedError("the launches differ from those captured");
    for (const auto& [stream, call] : fresh.calls)
      static_cast<Capture*>(replay)->calls[first++].second = call;
    return absl::OkStatus();
  }

  absl::Status Check(Audit audit, StreamHandle stream) override {
    if (stream != nullptr) {
      return Enqueue(stream, [this, audit = std::move(audit), gpu = QueueOf(stream).gpu] {
        return memory_.Check(audit, gpu);
      });
    }
    const std::lock_guard lock(mutex_);
    // A rehearsal reads what the steps before it have yet to write.
    return captures_.contains(std::this_thread::get_id()) ? absl::OkStatus() : memory_.Check(audit);
  }

  absl::Status TakeFailure(StreamHandle stream) override {
    const std::lock_guard lock(mutex_);
    return std::exchange(QueueOf(stream).failure, absl::OkStatus());
  }

 private:
  absl::StatusOr<void*> Take(Space space, int64_t bytes, int gpu) {
    ASSIGN_OR_RETURN(void* data, HostDevice::Allocate(space, bytes));
    const std::lock_guard lock(mutex_);
    memory_.Add(data, bytes, space, gpu);
    return data;
  }

  absl::Status Submit(StreamHandle stream, const std::function<void(Queue&)>& call) {
    if (stream == nullptr) return Invalid("the simulated GPU has no null stream");
    const std::lock_guard lock(mutex_);
    const auto capture = captures_.find(std::this_thread::get_id());
    if (capture == captures_.end()) {
      call(QueueOf(stream));
    } else {
      capture->second.calls.emplace_back(stream, call);
    }
    return absl::OkStatus();
  }

  // `run` is called with the mutex held.
  absl::Status Enqueue(StreamHandle stream, std::function<absl::Status()> run) {
    return Submit(stream,
                  [this, run = std::move(run)](Queue& queue) { queues_.Push(queue, {run}); });
  }

  const DeviceInfo info_{.name = "sim",
                         .target = "hip-amd",
                         .can_capture = true,
                         .amends_in_flight = true,
                         .audits = true};
  std::mutex mutex_;
  const std::vector<CustomKernel> kernels_;
  const bool peer_copies_;
  Queues queues_;
  Memory memory_;
  std::map<std::thread::id, Capture> captures_;
};

}  // namespace
}  // namespace onnxopt::sim

namespace onnxopt {

std::unique_ptr<Device> MakeSimDevice(const SessionOptions& options) {
  return std::make_unique<sim::SimDevice>(options);
}

}  // namespace onnxopt
