#ifndef ONNXOPT_RUNTIME_SESSION_PREPARE_H_
#define ONNXOPT_RUNTIME_SESSION_PREPARE_H_

#include <string>
#include <vector>

#include "runtime/device/device.h"

namespace onnxopt {

// Brings `model` into the form in which `device` runs it: plain for the CPU, else lowered and
// verified. A lowered model keeps its plan, and is refused if that is another vendor's.
absl::Status PrepareModel(Model& model, const DeviceInfo& device, const SessionOptions& options,
                          std::vector<std::string>& notes);

inline bool RunsPlans(const DeviceInfo& device) { return device.target != "cpu"; }

}  // namespace onnxopt

#endif  // ONNXOPT_RUNTIME_SESSION_PREPARE_H_
