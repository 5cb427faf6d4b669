// Copies into, out of and within our device memory.
#ifndef ONNXOPT_TOOLS_ORT_PROVIDER_TRANSFER_H_
#define ONNXOPT_TOOLS_ORT_PROVIDER_TRANSFER_H_

#include "tools/ort_provider/memory.h"

namespace onnxopt::ort {

// Complete on return.
absl::Status CopyNow(const Located& from, const Located& to);
// The tensor itself if it is on the host.
absl::StatusOr<Tensor> OnHost(const Located& located);

// What ONNX Runtime calls for its own copies. It lasts as long as the process.
OrtDataTransferImpl* DataTransfer();

}  // namespace onnxopt::ort

#endif  // ONNXOPT_TOOLS_ORT_PROVIDER_TRANSFER_H_
