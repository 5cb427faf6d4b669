#include "onnxopt/accelerator.h"

#include <cstring>

#include "onnxopt/status.h"
#include "runtime/device/caching_allocator.h"
#include "runtime/session/open_device.h"
#include "runtime/session/prepare.h"

namespace onnxopt {
namespace {

// Small copies are quickest through pinned memory. The driver overlaps the parts of a large one.
constexpr int64_t kMostStagedBytes = 1 << 20;

class DeviceChannel final : public Channel {
 public:
  explicit DeviceChannel(std::shared_ptr<Device> device)
      : device_(std::move(device)),
        memory_(std::make_shared<CachingAllocator>(device_, Space::kGpu)),
        pinned_(std::make_shared<CachingAllocator>(device_, Space::kPinned)) {}

  ~DeviceChannel() override {
    device_->Activate().IgnoreError();
    if (event_ != nullptr) device_->DestroyEvent(event_);
    if (owns_stream_) device_->DestroyStream(stream_);
  }

  absl::Status Open(std::optional<void*> stream) {
    RETURN_IF_ERROR(device_->Activate());
    ASSIGN_OR_RETURN(event_, device_->CreateEvent(/*timed=*/false));
    ASSIGN_OR_RETURN(stream_, stream ? *stream : device_->CreateStream());
    owns_stream_ = !stream;
    return absl::OkStatus();
  }

  void* stream() const override { return stream_; }

  absl::StatusOr<Tensor> Allocate(int64_t bytes) override {
    if (bytes < 0) return Invalid("a size cannot be negative");
    RETURN_IF_ERROR(device_->Activate());
    ASSIGN_OR_RETURN(auto lease, memory_->Allocate(bytes, nullptr));
    const Space space = RunsPlans(device_->info()) ? Space::kGpu : Space::kHost;
    return Tensor(DType::kUint8, {bytes}, lease->data(), space, lease);
  }

  absl::Status Follow(void* other) override {
    if (other == stream_) return absl::OkStatus();
    RETURN_IF_ERROR(device_->Activate());
    is_busy_ = true;
    RETURN_IF_ERROR(device_->Record(event_, other));
    return device_->StreamWait(stream_, event_);
  }

  absl::Status Copy(const Tensor& from, Tensor to) override {
    const int64_t bytes = from.byte_size();
    if (from.dtype() == DType::kString || to.dtype() == DType::kString) {
      return Invalid("strings live on the host");
    }
    if (bytes != to.byte_size() || !from.has_data() || !to.has_data()) {
      return Invalid("cannot copy ", FormatTensorType(from.dtype(), from.dims()), " to ",
                     FormatTensorType(to.dtype(), to.dims()), ": they differ in size or lack data");
    }
    if (bytes == 0) return absl::OkStatus();
    RETURN_IF_ERROR(device_->Activate());
    is_busy_ = true;
    const Space from_space = SpaceOf(from);
    const Space to_space = SpaceOf(to);
    const bool uploads = from_space == Space::kHost && to_space == Space::kGpu;
    const bool downloads = from_space == Space::kGpu && to_space == Space::kHost;
    if (bytes > kMostStagedBytes || (!uploads && !downloads)) {
      return device_->Copy(to.mutable_data(), to_space, from.data(), from_space, bytes, stream_);
    }
    ASSIGN_OR_RETURN(auto lease, pinned_->Allocate(bytes, nullptr));
    void* stage = lease->data();
    staged_.push_back({std::move(lease), downloads ? to.mutable_data() : nullptr, bytes});
    if (downloads) {
      return device_->Copy(stage, Space::kPinned, from.data(), Space::kGpu, bytes, stream_);
    }
    std::memcpy(stage, from.data(), bytes);
    return device_->Copy(to.mutable_data(), Space::kGpu, stage, Space::kPinned, bytes, stream_);
  }

  absl::Status Wait() override {
    if (!std::exchange(is_busy_, false)) return absl::OkStatus();
    absl::Status status = device_->Activate();
    if (status.ok()) status = device_->Record(event_, stream_);
    if (status.ok()) status = device_->HostWait(event_);
    for (const Staged& copy : staged_) {
      if (status.ok() && copy.to != nullptr) std::memcpy(copy.to, copy.lease->data(), copy.bytes);
    }
    staged_.clear();
    return status;
  }

 private:
  struct Staged {
    std::shared_ptr<CachingAllocator::Lease> lease;
    void* to;  // Of a download.
    int64_t bytes;
  };

  // Memory that is marked as the host's may be pinned.
  Space SpaceOf(const Tensor& tensor) const {
    return tensor.space() == Space::kHost ? device_->SpaceOf(tensor.data()) : tensor.space();
  }

  const std::shared_ptr<Device> device_;
  const std::shared_ptr<CachingAllocator> memory_;
  const std::shared_ptr<CachingAllocator> pinned_;
  StreamHandle stream_ = nullptr;
  bool owns_stream_ = false;
  EventHandle event_ = nullptr;
  bool is_busy_ = false;
  std::vector<Staged> staged_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Accelerator>> Accelerator::Open(const SessionOptions& options,
                                                               std::vector<std::string>* notes) {
  std::vector<std::string> unread;
  auto accelerator = std::make_shared<Accelerator>();
  ASSIGN_OR_RETURN(accelerator->device_, OpenDevice(options, notes != nullptr ? *notes : unread));
  return accelerator;
}

const std::string& Accelerator::name() const { return device_->info().name; }

Space Accelerator::SpaceOf(const void* data) const {
  return device_->Activate().ok() ? device_->SpaceOf(data) : Space::kHost;
}

absl::StatusOr<std::unique_ptr<Channel>> Accelerator::CreateChannel(
    std::optional<void*> stream) const {
  auto channel = std::make_unique<DeviceChannel>(device_);
  RETURN_IF_ERROR(channel->Open(stream));
  return channel;
}

}  // namespace onnxopt
