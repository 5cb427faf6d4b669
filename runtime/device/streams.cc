#include "runtime/device/streams.h"

#include "onnxopt/status.h"

namespace onnxopt {

absl::StatusOr<std::unique_ptr<Streams>> Streams::Create(std::shared_ptr<Device> device,
                                                         int num_streams, int num_events) {
  auto streams = std::make_unique<Streams>(std::move(device));
  for (int count = 0; count <= num_events; ++count) {
    ASSIGN_OR_RETURN(EventHandle event, streams->device_->CreateEvent(/*timed=*/false));
    streams->events_.push_back(event);
  }
  for (int count = 0; count < num_streams; ++count) {
    ASSIGN_OR_RETURN(StreamHandle stream, streams->device_->CreateStream());
    streams->streams_.push_back(stream);
  }
  return streams;
}

Streams::~Streams() {
  device_->Activate().IgnoreError();
  Drain().IgnoreError();
  for (StreamHandle stream : streams_) device_->DestroyStream(stream);
  for (EventHandle event : events_) device_->DestroyEvent(event);
}

absl::Status Streams::Record(int event, int stream) {
  return device_->Record(events_[event], streams_[stream]);
}

absl::Status Streams::Wait(int stream, int event) {
  return stream == kHostStream ? device_->HostWait(events_[event])
                               : device_->StreamWait(streams_[stream], events_[event]);
}

absl::Status Streams::Order(int earlier, int later) {
  if (earlier == later || earlier == kHostStream) return absl::OkStatus();
  const int event = static_cast<int>(events_.size()) - 1;
  RETURN_IF_ERROR(Record(event, earlier));
  return Wait(later, event);
}

absl::Status Streams::OrderHandles(StreamHandle earlier, StreamHandle later) {
  RETURN_IF_ERROR(device_->Record(events_.back(), earlier));
  return device_->StreamWait(later, events_.back());
}

absl::Status Streams::Drain() {
  absl::Status status;
  for (int stream = 0; stream < size(); ++stream) status.Update(Order(stream, kHostStream));
  return status;
}

}  // namespace onnxopt
