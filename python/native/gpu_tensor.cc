#include "python/native/gpu_tensor.h"

#include <nanobind/ndarray.h>

#include "python/native/data.h"

namespace onnxopt::python {
namespace {

// DLPack's DLDataTypeCode for each element type that has one, and whole bytes.
constexpr std::pair<DType, uint8_t> kDlpackCodes[] = {{DType::kInt8, 0},
                                                      {DType::kInt16, 0},
                                                      {DType::kInt32, 0},
                                                      {DType::kInt64, 0},
                                                      {DType::kUint8, 1},
                                                      {DType::kUint16, 1},
                                                      {DType::kUint32, 1},
                                                      {DType::kUint64, 1},
                                                      {DType::kFloat16, 2},
                                                      {DType::kFloat32, 2},
                                                      {DType::kFloat64, 2},
                                                      {DType::kBFloat16, 4},
                                                      {DType::kComplex64, 5},
                                                      {DType::kComplex128, 5},
                                                      {DType::kBool, 6},
                                                      {DType::kFloat8E4M3FN, 10},
                                                      {DType::kFloat8E4M3FNUZ, 11},
                                                      {DType::kFloat8E5M2, 12},
                                                      {DType::kFloat8E5M2FNUZ, 13},
                                                      {DType::kFloat8E8M0, 14}};

nb::dlpack::dtype DlpackType(const std::pair<DType, uint8_t>& entry) {
  return {entry.second, static_cast<uint8_t>(BitWidth(entry.first)), 1};
}

nb::object ToDlpack(nb::handle_t<GpuTensor> self, std::optional<uintptr_t> stream,
                    nb::object keep) {
  auto& gpu = nb::cast<GpuTensor&>(self);
  const auto* entry =
      std::ranges::find(kDlpackCodes, gpu.tensor.dtype(), &std::pair<DType, uint8_t>::first);
  if (entry == std::end(kDlpackCodes)) throw nb::buffer_error("DLPack has no such element type");
  if (stream) Session::ReadOn(gpu.tensor, reinterpret_cast<void*>(*stream));
  if (!keep.is_none()) gpu.streams.push_back(std::move(keep));
  const std::vector<size_t> shape(gpu.tensor.dims().begin(), gpu.tensor.dims().end());
  return nb::cast(nb::ndarray<>(gpu.tensor.mutable_data(), shape.size(), shape.data(), self,
                                nullptr, DlpackType(*entry), gpu.device.first, gpu.device.second),
                  nb::rv_policy::reference);
}

}  // namespace

DlpackDevice DlpackDeviceOf(const Session& session, int index) {
  constexpr int kCpu = 1, kCuda = 2, kRocm = 10, kExtension = 12;
  if (session.device_vendor().empty() || session.device_name().starts_with("emu:"))
    return {session.device_name() == "cpu" ? kCpu : kExtension, 0};
  return {session.device_vendor() == "AMD" ? kRocm : kCuda, index};
}

GpuTensor::~GpuTensor() {
  DestroyWithoutGil([this] {
    const Tensor dropped = std::move(tensor);
    session = nullptr;
  });
}

Tensor FromDlpack(nb::handle capsule, DlpackDevice device) {
  const auto array = std::make_shared<nb::ndarray<nb::ro>>();
  if (!nb::try_cast(capsule, *array, /*convert=*/false)) Check(Invalid("it is no DLPack tensor"));
  const auto* entry = std::ranges::find(kDlpackCodes, array->dtype(), DlpackType);
  if (entry == std::end(kDlpackCodes)) Check(Unsupported("ONNX has no such element type"));
  if (DlpackDevice(array->device_type(), array->device_id()) != device) {
    Check(Invalid("it is on another device than it says"));
  }
  const Dims dims(array->shape_ptr(), array->shape_ptr() + array->ndim());
  if (!ByteSize(entry->first, dims)) Check(Invalid("its sizes are negative or overflow"));
  int64_t dense = 1;
  for (size_t axis = dims.size(); array->size() > 0 && axis-- > 0; dense *= dims[axis]) {
    if (dims[axis] > 1 && array->stride(axis) != dense) Check(Invalid("it is not contiguous"));
  }
  const Space space = device.first == nb::device::cpu::value ? Space::kHost : Space::kGpu;
  return {entry->first, dims, const_cast<void*>(array->data()), space, array};
}

void BindGpuTensor(nb::module_& module) {
  using Self = const GpuTensor&;
  nb::class_<GpuTensor>(module, "GpuTensor")
      .def_ro("device", &GpuTensor::device)
      .def("dtype", [](Self self) { return NumpyType(self.tensor.dtype()); })
      .def("shape",
           [](Self self) {
             return std::vector(self.tensor.dims().begin(), self.tensor.dims().end());
           })
      .def("to_dlpack", ToDlpack, "stream"_a.none(), "keep"_a.none())
      .def("download", [](Self self) {
        Tensor copy;
        WithoutGil([&]() -> absl::Status {
          ASSIGN_OR_RETURN(copy, self.session->CopyTo(self.tensor, Space::kHost));
          return absl::OkStatus();
        });
        return ArrayOf(copy, /*writable=*/true);
      });
  module.def("host_array", [](nb::handle capsule) {
    return ArrayOf(FromDlpack(capsule, {nb::device::cpu::value, 0}), /*writable=*/false);
  });
}

}  // namespace onnxopt::python
