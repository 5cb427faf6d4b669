// Captured graphs whose launches and copies can be amended: see Device::Amend.
#ifndef ONNXOPT_RUNTIME_HIP_API_GRAPHS_H_
#define ONNXOPT_RUNTIME_HIP_API_GRAPHS_H_

#include <optional>

#include "absl/functional/function_ref.h"
#include "runtime/hip/api/hip.h"

namespace onnxopt::hip::graphs {

// These are Device's.
absl::Status BeginCapture(hipStream_t stream);
absl::StatusOr<ReplayHandle> EndCapture(hipStream_t stream);
std::optional<int> CountCaptured();
absl::Status Amend(ReplayHandle replay, int first, int end,
                   absl::FunctionRef<absl::Status()> issue);
void Destroy(ReplayHandle replay);
hipGraphExec_t ExecutableOf(ReplayHandle replay);

// Like LaunchFunction, it heeds this thread's capture or amendment.
absl::Status Copy(void* to, const void* from, int64_t bytes, hipStream_t stream);

}  // namespace onnxopt::hip::graphs

#endif  // ONNXOPT_RUNTIME_HIP_API_GRAPHS_H_
