#include "ir/onnx/tensor_proto.h"
#include "onnxopt/status.h"
#include "onnxopt/weights.h"

namespace onnxopt {
namespace {

Tensor WholeFile(std::shared_ptr<const MappedFile> file, DType dtype,
                 absl::Span<const int64_t> dims) {
  Tensor tensor(dtype, dims, const_cast<char*>(file->bytes().data()), Space::kHost, file);
  auto source = std::make_shared<TensorSource>();
  source->file = std::move(file);
  auto origin = std::make_shared<TensorOrigin>();
  origin->source = std::move(source);
  tensor.set_origin(std::move(origin));
  return tensor;
}

}  // namespace

void ReleasePages(const Tensor& tensor) {
  const MappedFile* file = FileOf(tensor);
  if (file != nullptr && tensor.byte_size() >= 1 << 16) file->Release(RawBytes(tensor));
}

Tensor MoveToDisk(Tensor tensor) {
  const std::shared_ptr<const MappedFile> file = MappedFile::Temporary(RawBytes(tensor));
  return file != nullptr ? WholeFile(file, tensor.dtype(), tensor.dims()) : tensor;
}

absl::StatusOr<Tensor> MapWeightFile(const std::string& path) {
  ASSIGN_OR_RETURN(const std::shared_ptr<const MappedFile> file, MappedFile::Open(path));
  return WholeFile(file, DType::kUint8, {std::ssize(file->bytes())});
}

absl::StatusOr<Tensor> WeightIn(const Tensor& file, int64_t offset, DType dtype,
                                absl::Span<const int64_t> dims) {
  const std::optional<int64_t> bytes = ByteSize(dtype, dims);
  if (dtype == DType::kString || !bytes || offset < 0 || *bytes > file.byte_size() - offset) {
    return Invalid("a file of ", file.byte_size(), " bytes holds no ",
                   FormatTensorType(dtype, dims), " at offset ", offset);
  }
  Tensor weight(dtype, dims, const_cast<char*>(file.data<char>()) + offset, Space::kHost,
                file.owner());
  weight.set_origin(file.origin());
  return weight;
}

}  // namespace onnxopt
