// Tensors in a GPU's memory, to and from other libraries by DLPack.
#ifndef ONNXOPT_PYTHON_NATIVE_GPU_TENSOR_H_
#define ONNXOPT_PYTHON_NATIVE_GPU_TENSOR_H_

#include <vector>

#include "onnxopt/session.h"
#include "python/native/calls.h"

namespace onnxopt::python {

using DlpackDevice = std::pair<int, int>;  // DLPack's DLDeviceType, and an index.
// For a session's device. The simulated GPU is an "extension device", which only onnxopt reads.
DlpackDevice DlpackDeviceOf(const Session& session, int index);

// One that a session has allocated, and whose bytes are complete.
struct GpuTensor {
  GpuTensor(Tensor made, DlpackDevice where, std::shared_ptr<Session> maker)
      : tensor(std::move(made)), device(where), session(std::move(maker)) {}
  GpuTensor(const GpuTensor&) = delete;
  GpuTensor& operator=(const GpuTensor&) = delete;
  ~GpuTensor();

  Tensor tensor;
  DlpackDevice device;
  std::shared_ptr<Session> session;
  std::vector<nb::object> streams;  // That must exist until the tensor is dropped.
};

// A view of what a DLPack capsule holds, which must be on `device`.
Tensor FromDlpack(nb::handle capsule, DlpackDevice device);
void BindGpuTensor(nb::module_& module);

}  // namespace onnxopt::python

#endif  // ONNXOPT_PYTHON_NATIVE_GPU_TENSOR_H_
