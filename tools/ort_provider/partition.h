// One of our sessions, as the node that ONNX Runtime puts in the place of a partition.
#ifndef ONNXOPT_TOOLS_ORT_PROVIDER_PARTITION_H_
#define ONNXOPT_TOOLS_ORT_PROVIDER_PARTITION_H_

#include <functional>
#include <memory>

#include "onnxopt/session.h"
#include "tools/ort_provider/memory.h"

namespace onnxopt::ort {

class Partition : public OrtNodeComputeInfo {
 public:
  // Gives a session whose inputs and outputs are in the order of the node's.
  using Loader = std::function<absl::StatusOr<std::unique_ptr<Session>>()>;

  // ONNX Runtime keeps those in `memory`, which the session can use only if it `shares_device`.
  Partition(Loader loader, std::shared_ptr<Memory> memory, bool shares_device);

  // If nobody has called it before, ONNX Runtime does once it knows that the node will run.
  absl::Status Load();

 private:
  class Call;

  Loader loader_;
  std::unique_ptr<Session> session_;
  const std::shared_ptr<Memory> memory_;
  const bool shares_device_;
};

}  // namespace onnxopt::ort

#endif  // ONNXOPT_TOOLS_ORT_PROVIDER_PARTITION_H_
