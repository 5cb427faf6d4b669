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
  };

  // Uploads those that the GPU reads into one allocation. `device` may be null when there are none.
  absl::Status Load(absl::Span<const Read> reads, const std::shared_ptr<Device>& device);

  // Has no data unless Load was told of a read on that side.
  const Datum& Get(const Value& weight, Access access) const;
  int64_t gpu_bytes() const { return gpu_bytes_; }

 private:
  struct Resident {
    Datum host;
    Datum gpu;
  };

  absl::flat_hash_map<const Value*, Resident> resident_;
  int64_t gpu_bytes_ = 0;
};

// The tensor itself if its elements are aligned, else a copy.
absl::StatusOr<Tensor> Aligned(const Tensor& tensor);

}  // namespace onnxopt

#endif  // ONNXOPT_RUNTIME_EXECUTE_WEIGHTS_H_
