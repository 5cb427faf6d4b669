#include "ir/onnx/tensor_proto.h"
#include "onnxopt/weights.h"

namespace onnxopt {

void ReleasePages(const Tensor& tensor) {
  const MappedFile* file = FileOf(tensor);
  if (file != nullptr && tensor.byte_size() >= 1 << 16) file->Release(RawBytes(tensor));
}

Tensor MoveToDisk(Tensor tensor) {
  auto source = std::make_shared<TensorSource>();
  source->file = MappedFile::Temporary(RawBytes(tensor));
  if (source->file == nullptr) return tensor;
  Tensor moved(tensor.dtype(), tensor.dims(), const_cast<char*>(source->file->bytes().data()),
               Space::kHost, source->file);
  auto origin = std::make_shared<TensorOrigin>();
  origin->source = std::move(source);
  moved.set_origin(std::move(origin));
  return moved;
}

}  // namespace onnxopt
