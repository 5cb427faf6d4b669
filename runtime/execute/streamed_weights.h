#ifndef ONNXOPT_RUNTIME_EXECUTE_STREAMED_WEIGHTS_H_
#define ONNXOPT_RUNTIME_EXECUTE_STREAMED_WEIGHTS_H_

#include <memory>
#include <optional>

#include "absl/container/node_hash_map.h"
#include "runtime/device/device.h"

namespace onnxopt {

// What the uploads of a plan's streamed weights read: pinned memory as far as that may go, and
// beyond it the model's own bytes, which need not be in memory at all if they are mapped from a
// file.
class StreamedWeights {
 public:
  // See SessionOptions::pinned_weight_bytes.
  absl::Status Reserve(const Model& model, const std::shared_ptr<Device>& device,
                       std::optional<int64_t> most_pinned);
  // Those that the node's kernel may fill.
  WeightImages ImagesFor(const Node& node);
  // Fills those that no kernel has.
  void Fill();

  // `upload` is a node for which IsWeightUpload holds.
  const Tensor& SourceOf(const Node& upload) const;
  int64_t bytes() const { return bytes_; }
  int64_t pinned_bytes() const { return pinned_bytes_; }

 private:
  absl::node_hash_map<const Node*, WeightImage> images_;  // By upload.
  int64_t bytes_ = 0;
  int64_t pinned_bytes_ = 0;
};

}  // namespace onnxopt

#endif  // ONNXOPT_RUNTIME_EXECUTE_STREAMED_WEIGHTS_H_
