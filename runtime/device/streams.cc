#include "runtime/device/streams.h"

#include "onnxopt/status.h"

namespace onnxopt {

absl::StatusOr<std::unique_ptr<Streams>> Streams::Create(std::shared_ptr<Device> device,
                                                         absl::Span<const int> gpus, int num_events,
                                                         std::optional<int> origin) {
  auto streams = std::make_unique<Streams>(std::move(device), origin);
  streams->events_.resize(num_events + 1);
  for (const int gpu : gpus) {
    StreamHandle stream = nullptr;
    if (!origin || gpu == gpus[*origin]) {
      ASSIGN_OR_RETURN(stream, streams->device_->CreateStreamOn(gpu));
    }
    streams->streams_.push_back(stream);
  }
  return streams;
}

Streams::~Streams() {
  device_->Activate().IgnoreError();
  if (!origin_) Drain().IgnoreError();
  for (StreamHandle stream : streams_) {
    if (stream != nullptr) device_->DestroyStream(stream);
  }
  for (const Event& event : events_) {
    if (event.handle != nullptr) device_->DestroyEvent(event.handle);
  }
}

absl::Status Streams::RecordOn(Event& event, StreamHandle stream) {
  if (event.handle == nullptr) {
    ASSIGN_OR_RETURN(event.handle, device_->CreateEvent(/*timed=*/false));
  }
  return device_->Record(event.handle, stream);
}

absl::Status Streams::Record(int event, int stream) {
  events_[event].stream = stream;
  return RecordOn(events_[event], streams_[stream]);
}

absl::Status Streams::Wait(int stream, int event) {
  const auto [handle, recorded_on] = events_[event];
  if (handle == nullptr) return absl::OkStatus();
  if (stream == kHostStream) return device_->HostWait(handle);
  // No cycle forms if a stream waits directly only for those of lower numbers. The origin is
  // exempt, and passes the other waits on.
  if (origin_ && !device_->info().captures_mutual_waits && stream != *origin_ &&
      recorded_on >= stream) {
    RETURN_IF_ERROR(Wait(*origin_, event));
    return Order(*origin_, stream);
  }
  return device_->StreamWait(streams_[stream], handle);
}

absl::Status Streams::Order(int earlier, int later) {
  if (earlier == later || earlier == kHostStream) return absl::OkStatus();
  const int event = static_cast<int>(events_.size()) - 1;
  RETURN_IF_ERROR(Record(event, earlier));
  return Wait(later, event);
}

absl::Status Streams::OrderHandles(StreamHandle earlier, StreamHandle later) {
  RETURN_IF_ERROR(RecordOn(events_.back(), earlier));
  return device_->StreamWait(later, events_.back().handle);
}

absl::Status Streams::Drain() {
  absl::Status status;
  for (int stream = 0; stream < size(); ++stream) status.Update(Order(stream, kHostStream));
  return status;
}

}  // namespace onnxopt
