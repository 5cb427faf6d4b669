// A device by itself, for a program that has to keep and move data outside any session.
#ifndef ONNXOPT_ACCELERATOR_H_
#define ONNXOPT_ACCELERATOR_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "onnxopt/tensor.h"

namespace onnxopt {

class Device;
struct SessionOptions;

// The GPUs that "gpu:0", "gpu:1" and so on name.
struct GpuList {
  std::string vendor;  // "AMD" or "NVIDIA"; empty if there are none.
  int count = 0;
};
// It opens none of them.
GpuList FindGpus();

// One stream, with device memory that is used in that stream's order. One thread at a time may
// copy or wait, and any may allocate.
class Channel {
 public:
  virtual ~Channel() = default;

  virtual void* stream() const = 0;  // A hipStream_t or cudaStream_t.

  // Bytes on the device, which may outlive the channel. Once dropped they are handed out again at
  // once, by this channel alone, so work that still uses them must be on its stream.
  virtual absl::StatusOr<Tensor> Allocate(int64_t bytes) = 0;

  // Makes later work follow all that is now on `other`.
  virtual absl::Status Follow(void* other) = 0;
  // Queues a copy between tensors of one size in bytes. Both must stay valid until Wait.
  virtual absl::Status Copy(const Tensor& from, Tensor to) = 0;
  // Returns when the copies, and the work that it follows, have finished.
  virtual absl::Status Wait() = 0;
};

// Sessions that get one as SessionOptions::accelerator share its memory, streams and compiled
// kernels. Create them one at a time, and while none of them runs.
class Accelerator {
 public:
  // The device of `options`, set up as they say. Adds to `notes` what "auto" chose.
  static absl::StatusOr<std::shared_ptr<Accelerator>> Open(
      const SessionOptions& options, std::vector<std::string>* notes = nullptr);

  const std::string& name() const;  // "cpu", "sim", or the GPU's product name.
  // Space::kHost for memory that the device does not know.
  Space SpaceOf(const void* data) const;
  // On a new stream, or on one of the caller's. Only Follow, Copy and Wait need that to exist.
  absl::StatusOr<std::unique_ptr<Channel>> CreateChannel(
      std::optional<void*> stream = std::nullopt) const;

 private:
  friend class Engine;

  std::shared_ptr<Device> device_;
};

}  // namespace onnxopt

#endif  // ONNXOPT_ACCELERATOR_H_
