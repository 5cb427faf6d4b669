#ifndef ONNXOPT_RUNTIME_DEVICE_DEVICE_GROUP_H_
#define ONNXOPT_RUNTIME_DEVICE_DEVICE_GROUP_H_

#include <memory>
#include <vector>

#include "runtime/device/device.h"

namespace onnxopt {

// Single GPUs of one vendor as one device. Several may be the same card. With `peer_copies`, those
// that can are made to reach each other.
std::shared_ptr<Device> MakeDeviceGroup(std::vector<std::shared_ptr<Device>> members,
                                        bool peer_copies);

}  // namespace onnxopt

#endif  // ONNXOPT_RUNTIME_DEVICE_DEVICE_GROUP_H_
