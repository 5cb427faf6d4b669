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

  // False on a device that cannot replay work: launches from the host would drown the differences.
  bool CanTime() const;

  // The name of the choice for `problem`, from memory, from the disk, or else from `search`.
  std::string Choose(const std::string& problem, const std::function<std::string()>& search);

  // The microseconds that one `launch` takes in a replayed run of them; empty if it fails. It must
  // give the same result however often it runs. Waits for `stream`.
  std::optional<double> Time(const std::function<absl::Status()>& launch, void* stream) const;

 private:
  absl::StatusOr<double> TimeReplay(ReplayHandle replay, void* stream) const;

  Gpu& gpu_;
  std::mutex mutex_;
  std::map<std::string, std::string> chosen_;
};

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_PRODUCTS_TUNER_H_
