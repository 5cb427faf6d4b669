#ifndef ONNXOPT_RUNTIME_SIM_SIM_DEVICE_H_
#define ONNXOPT_RUNTIME_SIM_SIM_DEVICE_H_

#include <cstdint>
#include <memory>

#include "runtime/device/device.h"

namespace onnxopt {

// A GPU that is simulated on the host to find races. It has memory of its own and queued streams,
// runs the host's kernels, and checks every read. `seed` chooses its order of work. It stands for
// as many GPUs as it is asked for.
std::unique_ptr<Device> MakeSimDevice(const SessionOptions& options);

}  // namespace onnxopt

#endif  // ONNXOPT_RUNTIME_SIM_SIM_DEVICE_H_
