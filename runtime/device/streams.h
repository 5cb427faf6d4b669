#ifndef ONNXOPT_RUNTIME_DEVICE_STREAMS_H_
#define ONNXOPT_RUNTIME_DEVICE_STREAMS_H_

#include <memory>
#include <optional>
#include <vector>

#include "runtime/device/device.h"

namespace onnxopt {

// A device's streams and events under the plan's numbers. kHostStream is the calling thread.
class Streams {
 public:
  // One stream on each of `gpus`. With an `origin` they serve one capture, which begins on that
  // stream, and only those of its GPU exist.
  static absl::StatusOr<std::unique_ptr<Streams>> Create(std::shared_ptr<Device> device,
                                                         absl::Span<const int> gpus,
                                                         int num_events = 0,
                                                         std::optional<int> origin = std::nullopt);
  Streams(std::shared_ptr<Device> device, std::optional<int> origin)
      : device_(std::move(device)), origin_(origin) {}
  Streams(const Streams&) = delete;
  Streams& operator=(const Streams&) = delete;
  ~Streams();  // Waits for the streams' work.

  Device& device() const { return *device_; }
  int size() const { return static_cast<int>(streams_.size()); }
  StreamHandle handle(int stream) const {
    return stream == kHostStream ? nullptr : streams_[stream];
  }

  absl::Status Record(int event, int stream);
  absl::Status Wait(int stream, int event);  // Does nothing before the event's first record.
  // Makes what comes next on `later` follow all that is now on `earlier`.
  absl::Status Order(int earlier, int later);
  // The same between two of the device's streams, either of which may be the caller's.
  absl::Status OrderHandles(StreamHandle earlier, StreamHandle later);
  // Waits for every stream.
  absl::Status Drain();

 private:
  struct Event {
    EventHandle handle = nullptr;  // Made by the first record.
    int stream = 0;                // Of the last one.
  };

  absl::Status RecordOn(Event& event, StreamHandle stream);

  std::shared_ptr<Device> device_;
  std::optional<int> origin_;
  std::vector<StreamHandle> streams_;
  // A wait refers to the last record before it, so Order gets by with the one extra at the end.
  std::vector<Event> events_;
};

}  // namespace onnxopt

#endif  // ONNXOPT_RUNTIME_DEVICE_STREAMS_H_
