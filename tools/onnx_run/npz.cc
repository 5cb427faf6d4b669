#include "tools/onnx_run/npz.h"

#define MINIZ_NO_ZLIB_COMPATIBLE_NAMES
#include <miniz.h>

#include "absl/strings/strip.h"
#include "ir/core/npy.h"
#include "ir/support/files.h"
#include "onnxopt/status.h"

namespace onnxopt {

struct NpzFile::Archive {
  ~Archive() { mz_zip_reader_end(&zip); }
  const char* error() { return mz_zip_get_error_string(mz_zip_get_last_error(&zip)); }

  std::shared_ptr<const MappedFile> file;
  mz_zip_archive zip = {};
};

NpzFile::NpzFile() : archive_(std::make_unique<Archive>()) {}
NpzFile::~NpzFile() = default;

absl::StatusOr<std::unique_ptr<NpzFile>> NpzFile::Open(const std::string& path) {
  auto npz = std::make_unique<NpzFile>();
  npz->path_ = path;
  Archive& archive = *npz->archive_;
  ASSIGN_OR_RETURN(archive.file, MappedFile::Open(path));
  const std::string_view bytes = archive.file->bytes();
  if (mz_zip_reader_init_mem(&archive.zip, bytes.data(), bytes.size(), 0) == MZ_FALSE) {
    return Invalid(path, ": it is cut off, or is no .npz file (", archive.error(),
                   "); write it with numpy.savez");
  }
  for (mz_uint index = 0; index < mz_zip_reader_get_num_files(&archive.zip); ++index) {
    std::vector<char> name(mz_zip_reader_get_filename(&archive.zip, index, nullptr, 0) + 1);
    mz_zip_reader_get_filename(&archive.zip, index, name.data(), name.size());
    npz->names_.emplace_back(absl::StripSuffix(name.data(), ".npy"));
  }
  if (npz->names_.empty()) return Invalid(path, ": it holds no array");
  return npz;
}

absl::StatusOr<Tensor> NpzFile::Read(size_t index) {
  const std::string where = absl::StrCat(path_, ": array '", names_[index], "'");
  size_t size = 0;
  const std::unique_ptr<void, decltype(&mz_free)> bytes(
      mz_zip_reader_extract_to_heap(&archive_->zip, index, &size, 0), mz_free);
  if (bytes == nullptr) return Invalid(where, " cannot be unpacked: ", archive_->error());
  absl::StatusOr<Tensor> tensor = DecodeNpy({static_cast<const char*>(bytes.get()), size});
  if (!tensor.ok()) return Within(where, tensor.status());
  return tensor;
}

}  // namespace onnxopt
