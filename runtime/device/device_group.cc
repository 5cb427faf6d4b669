// It hands each call to the GPU that it concerns, with that one active. Streams and memory are the
// members' own, so kernels see no group.
#include "runtime/device/device_group.h"

#include <map>
#include <mutex>

#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_map.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

thread_local int selected = 0;

// A GPU records only events of its own, so this has one for each that has recorded it.
struct Event {
  bool timed = false;
  std::vector<EventHandle> handles;
  int last = -1;
};

struct Replayed {
  int gpu;
  ReplayHandle handle;
};

Event& EventOf(EventHandle event) { return *static_cast<Event*>(event); }
Replayed& ReplayOf(ReplayHandle replay) { return *static_cast<Replayed*>(replay); }

class DeviceGroup final : public Device {
 public:
  DeviceGroup(std::vector<std::shared_ptr<Device>> members, bool peer_copies)
      : members_(std::move(members)) {
    for (int from = 0; from < size(); ++from) {
      for (int to = 0; to < size(); ++to) {
        const int card = members_[to]->info().card;
        reaches_.push_back(from == to || (peer_copies && On(from, &Device::Connect, card)));
      }
    }
  }

  const DeviceInfo& info() const override { return members_[0]->info(); }
  absl::Status Activate() override { return Select(0); }
  absl::Status Select(int gpu) override { return members_[selected = gpu]->Activate(); }

  absl::StatusOr<void*> Allocate(Space space, int64_t bytes) override {
    return space == Space::kGpu ? AllocateOn(0, bytes) : On(0, &Device::Allocate, space, bytes);
  }

  absl::StatusOr<void*> AllocateOn(int gpu, int64_t bytes) override {
    ASSIGN_OR_RETURN(void* data, On(gpu, &Device::Allocate, Space::kGpu, bytes));
    const std::lock_guard lock(mutex_);
    allocations_[static_cast<std::byte*>(data)] = {bytes, gpu};
    return data;
  }

  void Free(Space space, void* data) override {
    const int gpu = OwnerOf(data).value_or(0);
    {
      const std::lock_guard lock(mutex_);
      allocations_.erase(static_cast<std::byte*>(data));
    }
    On(gpu, &Device::Free, space, data);
  }

  // A GPU does not know the memory of one that it cannot reach.
  Space SpaceOf(const void* data) override {
    Space space = OwnerOf(data) ? Space::kGpu : Space::kHost;
    for (int gpu = 0; gpu < size() && space == Space::kHost; ++gpu)
      space = On(gpu, &Device::SpaceOf, data);
    return space;
  }

  int GpuOf(const void* data, int expected) override {
    if (const std::optional<int> owner = OwnerOf(data)) return *owner;
    const int card = members_[0]->CardOf(data);
    for (int gpu = 0; gpu < size() && members_[expected]->info().card != card; ++gpu) {
      if (members_[gpu]->info().card == card) return gpu;
    }
    return expected;
  }

  bool Reaches(int from, int to) const override { return reaches_[from * size() + to]; }

  absl::StatusOr<StreamHandle> CreateStream() override { return CreateStreamOn(0); }

  absl::StatusOr<StreamHandle> CreateStreamOn(int gpu) override {
    ASSIGN_OR_RETURN(StreamHandle stream, On(gpu, &Device::CreateStream));
    const std::lock_guard lock(mutex_);
    streams_[stream] = gpu;
    return stream;
  }

  void DestroyStream(StreamHandle stream) override {
    const int gpu = GpuOfStream(stream);
    {
      const std::lock_guard lock(mutex_);
      streams_.erase(stream);
    }
    On(gpu, &Device::DestroyStream, stream);
  }

  absl::StatusOr<EventHandle> CreateEvent(bool timed) override {
    return new Event{timed, std::vector<EventHandle>(size())};
  }

  void DestroyEvent(EventHandle event) override {
    const std::unique_ptr<Event> doomed(&EventOf(event));
    for (int gpu = 0; gpu < size(); ++gpu) {
      if (doomed->handles[gpu] != nullptr) On(gpu, &Device::DestroyEvent, doomed->handles[gpu]);
    }
  }

  absl::Status Record(EventHandle event, StreamHandle stream) override {
    Event& own = EventOf(event);
    const int gpu = GpuOfStream(stream);
    if (own.handles[gpu] == nullptr) {
      ASSIGN_OR_RETURN(own.handles[gpu], On(gpu, &Device::CreateEvent, own.timed));
    }
    own.last = gpu;
    return On(gpu, &Device::Record, own.handles[gpu], stream);
  }

  absl::Status StreamWait(StreamHandle stream, EventHandle event) override {
    const Event& own = EventOf(event);
    if (own.last < 0) return absl::OkStatus();
    return On(GpuOfStream(stream), &Device::StreamWait, stream, own.handles[own.last]);
  }

  absl::Status HostWait(EventHandle event) override {
    const Event& own = EventOf(event);
    return own.last < 0 ? absl::OkStatus() : On(own.last, &Device::HostWait, own.handles[own.last]);
  }

  bool IsDone(EventHandle event) override {
    const Event& own = EventOf(event);
    return own.last < 0 || On(own.last, &Device::IsDone, own.handles[own.last]);
  }

  absl::StatusOr<double> MicrosecondsBetween(EventHandle start, EventHandle end) override {
    const int gpu = EventOf(start).last;
    if (gpu < 0 || EventOf(end).last != gpu) return Internal("two GPUs share no clock");
    return On(gpu, &Device::MicrosecondsBetween, EventOf(start).handles[gpu],
              EventOf(end).handles[gpu]);
  }

  absl::Status Copy(void* to, Space to_space, const void* from, Space from_space, int64_t bytes,
                    StreamHandle stream) override {
    return On(GpuOfStream(stream), &Device::Copy, to, to_space, from, from_space, bytes, stream);
  }

  absl::Status UploadWeight(void* to, const Tensor& weight, StreamHandle stream) override {
    return On(GpuOfStream(stream), &Device::UploadWeight, to, weight, stream);
  }

  void Economize(int gpu, int64_t bytes, bool has_room) override {
    members_[gpu]->Economize(0, bytes, has_room);
  }

  absl::StatusOr<std::unique_ptr<Kernel>> CreateKernel(const Node& node, const Shapes& shapes,
                                                       const WeightImages& images) override {
    return On(node.plan.gpu, &Device::CreateKernel, node, shapes, images);
  }

  std::unique_ptr<JointKernel> Join(absl::Span<const NodeKernel> steps) override {
    return On(steps[0].first->plan.gpu, &Device::Join, steps);
  }

  absl::Status FinishLoading() override {
    for (int gpu = 0; gpu < size(); ++gpu) RETURN_IF_ERROR(On(gpu, &Device::FinishLoading));
    return absl::OkStatus();
  }

  int64_t held_bytes() const override {
    int64_t bytes = 0;
    for (const std::shared_ptr<Device>& member : members_) bytes += member->held_bytes();
    return bytes;
  }

  // These two concern the calling thread, whichever member is asked.
  void Explain(std::string* into) override { members_[0]->Explain(into); }
  std::optional<int> CountCaptured() override { return members_[0]->CountCaptured(); }

  absl::Status BeginCapture(StreamHandle stream) override {
    return On(GpuOfStream(stream), &Device::BeginCapture, stream);
  }

  absl::StatusOr<ReplayHandle> EndCapture(StreamHandle stream) override {
    const int gpu = GpuOfStream(stream);
    ASSIGN_OR_RETURN(ReplayHandle handle, On(gpu, &Device::EndCapture, stream));
    return new Replayed{gpu, handle};
  }

  absl::Status Replay(ReplayHandle replay, StreamHandle stream) override {
    return On(ReplayOf(replay).gpu, &Device::Replay, ReplayOf(replay).handle, stream);
  }

  void DestroyReplay(ReplayHandle replay) override {
    const std::unique_ptr<Replayed> doomed(&ReplayOf(replay));
    On(doomed->gpu, &Device::DestroyReplay, doomed->handle);
  }

  absl::Status Amend(ReplayHandle replay, int first, int end,
                     absl::FunctionRef<absl::Status()> issue) override {
    return On(ReplayOf(replay).gpu, &Device::Amend, ReplayOf(replay).handle, first, end, issue);
  }

  void Preload(ReplayHandle replay, StreamHandle stream) override {
    On(ReplayOf(replay).gpu, &Device::Preload, ReplayOf(replay).handle, stream);
  }

 private:
  struct Allocation {
    int64_t bytes;
    int gpu;
  };

  int size() const { return static_cast<int>(members_.size()); }

  // A kernel may be between two of its launches, so the selected GPU is made active again. A GPU
  // that cannot be activated fails the call itself.
  template <typename Result, typename... Parameters, typename... Arguments>
  Result On(int gpu, Result (Device::*method)(Parameters...), Arguments&&... arguments) const {
    members_[gpu]->Activate().IgnoreError();
    const absl::Cleanup restore = [&] {
      if (selected != gpu && selected < size()) members_[selected]->Activate().IgnoreError();
    };
    return ((*members_[gpu]).*method)(std::forward<Arguments>(arguments)...);
  }

  std::optional<int> OwnerOf(const void* data) const {
    const auto* address = static_cast<const std::byte*>(data);
    const std::lock_guard lock(mutex_);
    auto found = allocations_.upper_bound(address);
    if (found == allocations_.begin()) return std::nullopt;
    --found;
    const bool holds = std::less()(address, found->first + found->second.bytes);
    return holds || address == found->first ? std::optional(found->second.gpu) : std::nullopt;
  }

  // A caller's stream is taken for one of the selected GPU.
  int GpuOfStream(StreamHandle stream) const {
    const std::lock_guard lock(mutex_);
    const auto found = streams_.find(stream);
    return found != streams_.end() ? found->second : std::min(selected, size() - 1);
  }

  const std::vector<std::shared_ptr<Device>> members_;
  std::vector<bool> reaches_;  // By source, then by target.
  mutable std::mutex mutex_;
  std::map<const std::byte*, Allocation> allocations_;  // Of GPU memory.
  absl::flat_hash_map<StreamHandle, int> streams_;
};

}  // namespace

std::shared_ptr<Device> MakeDeviceGroup(std::vector<std::shared_ptr<Device>> members,
                                        bool peer_copies) {
  return std::make_shared<DeviceGroup>(std::move(members), peer_copies);
}

}  // namespace onnxopt
