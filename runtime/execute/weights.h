#ifndef ONNXOPT_RUNTIME_EXECUTE_WEIGHTS_H_
#define ONNXOPT_RUNTIME_EXECUTE_WEIGHTS_H_

#include <memory>

#include "absl/container/flat_hash_map.h"
#include "runtime/device/device.h"

namespace onnxopt {

// A model's weights, each resident wherever it is read.
class Weights {
 public:
  struct Read {
    const Value* weight;
    Access access;
    int gpu = 0;
  };

  // Uploads those that a GPU reads into one allocation of it. `device` may be null when there are
  // none.
  absl::Status Load(absl::Span<const Read> reads, const std::shared_ptr<Device>& device);

  // Has no data unless Load was told of a read there.
  const Datum& Get(const Value& weight, Access access, int gpu) const;
  int64_t gpu_bytes() const { return gpu_bytes_; }

 private:
  struct Resident {
    Datum host;
    absl::InlinedVector<Datum, 1> gpus;
  };

  absl::Status Upload(absl::Span<const Value* const> weights, int gpu,
                      const std::shared_ptr<Device>& device);

  absl::flat_hash_map<const Value*, Resident> resident_;
  int64_t gpu_bytes_ = 0;
};

// Frees an allocation of `device` with its last owner.
std::shared_ptr<void> Own(const std::shared_ptr<Device>& device, Space space, void* memory);

// Fails for a weight whose file is absent.
absl::Status CheckHasData(const Value& weight);

// The tensor itself if its elements are aligned, else a copy.
absl::StatusOr<Tensor> Aligned(const Tensor& tensor);

}  // namespace onnxopt

#endif  // ONNXOPT_RUNTIME_EXECUTE_WEIGHTS_H_
