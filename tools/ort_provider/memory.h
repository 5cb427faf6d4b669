// The device memory that ONNX Runtime holds values in, and the streams that they move on.
#ifndef ONNXOPT_TOOLS_ORT_PROVIDER_MEMORY_H_
#define ONNXOPT_TOOLS_ORT_PROVIDER_MEMORY_H_

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "onnxopt/accelerator.h"
#include "tools/ort_provider/ort.h"

namespace onnxopt::ort {

// Stands for a GPU's number where the machine has none. A simulated one, or the host, then plays
// it.
inline constexpr int kNoGpu = -1;

// Of one session, or else of the whole process. Each block that it hands out keeps it alive.
class Memory : public std::enable_shared_from_this<Memory> {
 public:
  // With a `stream` of the caller's, every channel is on that.
  Memory(std::shared_ptr<Accelerator> accelerator, int gpu, std::optional<void*> stream)
      : accelerator_(std::move(accelerator)), gpu_(gpu), stream_(stream) {}
  // For values that belong to no session.
  static absl::StatusOr<std::shared_ptr<Memory>> OfProcess(int gpu);

  const std::shared_ptr<Accelerator>& accelerator() const { return accelerator_; }
  int gpu() const { return gpu_; }
  // Whether our streams can use the addresses of `other`.
  bool Reaches(const Memory& other) const {
    return &other == this || (gpu_ != kNoGpu && gpu_ == other.gpu_);
  }

  // The holder has it alone, and must leave it idle.
  absl::StatusOr<std::shared_ptr<Channel>> TakeChannel();
  absl::Status FollowAllChannels(Channel& channel);
  // Work that the caller has queued is on the stream that it named, or else on the default one.
  absl::Status FollowCaller(Channel& channel);
  bool IsOnCallersStream();  // So FollowCaller has nothing to do.
  // The caller may destroy its stream with the session, and keep values.
  void ForgetStream();

  // For use in the order of another provider's `stream`, or else of this thread's run.
  absl::StatusOr<void*> Allocate(int64_t bytes, void* stream);
  static void Free(void* data);

 private:
  const std::shared_ptr<Accelerator> accelerator_;
  const int gpu_;

  std::mutex mutex_;
  std::optional<void*> stream_;
  std::vector<std::shared_ptr<Channel>> channels_;
  std::vector<std::shared_ptr<Channel>> idle_;
  std::map<void*, std::unique_ptr<Channel>> pools_;  // By stream; null is for outside any run.
};

// A tensor of ONNX Runtime's, and where it really is.
struct Located {
  Tensor tensor;
  std::shared_ptr<Memory> memory = nullptr;  // Null on the host.
  bool is_callers = false;                   // The caller may have queued work on it.
};

// An address that we did not hand out is looked for in `near` first, unless that is null.
absl::StatusOr<Located> Locate(const OrtValue* value, Memory* near);

}  // namespace onnxopt::ort

#endif  // ONNXOPT_TOOLS_ORT_PROVIDER_MEMORY_H_
