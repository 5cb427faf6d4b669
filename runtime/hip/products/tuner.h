// Chooses among the ways to compute a problem by timing them, once for all processes.
#ifndef ONNXOPT_RUNTIME_HIP_PRODUCTS_TUNER_H_
#define ONNXOPT_RUNTIME_HIP_PRODUCTS_TUNER_H_

#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "runtime/hip/gpu.h"

namespace onnxopt::hip {

// Sizes that vary go into keys through this, so that a decoder, whose lengths grow with every
// token, searches only when they have doubled.
int64_t SizeClass(int64_t size);

// Get it with Gpu::Shared.
class Tuner {
 public:
  explicit Tuner(Gpu& gpu) : gpu_(gpu) {}
  Tuner(const Tuner&) = delete;
  Tuner& operator=(const Tuner&) = delete;
  ~Tuner() { DropCaptureStream(); }

  // The name of the choice for `problem`, from memory, from the disk, or else from `search`.
  // Fails if that is needed while a graph is amended.
  absl::StatusOr<std::string> Choose(const std::string& problem,
                                     const std::function<std::string()>& search);

  // The microseconds that one `launch` takes in a replayed run of them; empty if it fails. It must
  // give the same result however often it runs. Waits for `stream`. Only for a `search` to call.
  using Launch = std::function<absl::Status(void* stream)>;
  std::optional<double> Time(const Launch& launch, void* stream);

 private:
  absl::StatusOr<ReplayHandle> Capture(const Launch& launch);
  void DropCaptureStream();
  absl::StatusOr<double> TimeReplay(ReplayHandle replay, void* stream) const;

  Gpu& gpu_;
  std::mutex mutex_;
  std::map<std::string, std::string> chosen_;
  StreamHandle capture_stream_ = nullptr;
};

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_PRODUCTS_TUNER_H_
