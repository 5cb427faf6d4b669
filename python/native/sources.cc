#include "python/native/sources.h"

#include "ir/onnx/model_files.h"
#include "ir/onnx/tensor_proto.h"
#include "onnxopt/io.h"

namespace onnxopt::python {

Origin::Origin(const Source& source) {
  if (const auto* handle = std::get_if<ModelHandle>(&source)) {
    const std::vector<std::string> sources = SourceFiles(reading_.emplace(*handle).model);
    if (!sources.empty()) path = sources[0];
    if (handle->document != nullptr) files = handle->document->files;
  } else if (const auto* bytes = std::get_if<nb::bytes>(&source)) {
    bytes_ = MappedFile::Viewing({bytes->c_str(), bytes->size()}, Hold(*bytes));
  } else {
    path = std::get<std::string>(source);
  }
}

absl::StatusOr<std::unique_ptr<Model>> Origin::Load(std::vector<std::string>* notes) {
  if (reading_) {
    RETURN_IF_ERROR(VerifyModel(reading_->model));
    return reading_->model.Clone();
  }
  // Programs overwrite a file in place while its model lives on. A copy is safe from that, and
  // costs little up to this size.
  constexpr int64_t kMostCopiedBytes = 32 << 20;
  const auto source = std::make_shared<TensorSource>();
  source->path = path;
  source->file = bytes_;
  source->copy_budget = kMostCopiedBytes;
  ASSIGN_OR_RETURN(std::unique_ptr<Model> model, LoadModelFrom(source, notes));
  if (!files.empty()) return model;
  files.push_back(source->file);
  for (const auto& [location, external] : source->externals) {
    if (external.file != nullptr) files.push_back(external.file);
  }
  return model;
}

}  // namespace onnxopt::python
