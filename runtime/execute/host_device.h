#ifndef ONNXOPT_RUNTIME_EXECUTE_HOST_DEVICE_H_
#define ONNXOPT_RUNTIME_EXECUTE_HOST_DEVICE_H_

#include "runtime/device/device.h"

namespace onnxopt {

// The device "cpu": every space is host memory, and work is done as it is issued.
class HostDevice : public Device {
 public:
  const DeviceInfo& info() const override { return info_; }

  absl::StatusOr<void*> Allocate(Space space, int64_t bytes) override;
  void Free(Space space, void* data) override;
  Space SpaceOf(const void* /*data*/) override { return Space::kHost; }

  absl::StatusOr<StreamHandle> CreateStream() override { return this; }
  void DestroyStream(StreamHandle /*stream*/) override {}
  absl::StatusOr<EventHandle> CreateEvent(bool /*timed*/) override { return this; }
  void DestroyEvent(EventHandle /*event*/) override {}
  absl::Status Record(EventHandle /*event*/, StreamHandle /*stream*/) override { return {}; }
  absl::Status StreamWait(StreamHandle /*stream*/, EventHandle /*event*/) override { return {}; }
  absl::Status HostWait(EventHandle /*event*/) override { return {}; }
  bool IsDone(EventHandle /*event*/) override { return true; }
  absl::StatusOr<double> MicrosecondsBetween(EventHandle start, EventHandle end) override;

  absl::Status Copy(void* to, Space to_space, const void* from, Space from_space, int64_t bytes,
                    StreamHandle stream) override;
  absl::StatusOr<std::unique_ptr<Kernel>> CreateKernel(const Node& node, const Shapes& shapes,
                                                       const WeightImages& images) override;

 private:
  DeviceInfo info_{.name = "cpu", .target = "cpu"};
};

}  // namespace onnxopt

#endif  // ONNXOPT_RUNTIME_EXECUTE_HOST_DEVICE_H_
