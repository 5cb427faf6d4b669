#ifndef ONNXOPT_TOOLS_ONNX_RUN_NPZ_H_
#define ONNXOPT_TOOLS_ONNX_RUN_NPZ_H_

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "onnxopt/tensor.h"

namespace onnxopt {

// What numpy.savez and numpy.savez_compressed write: a zip archive of .npy files. Only an array
// that is asked for is unpacked.
class NpzFile {
 public:
  static absl::StatusOr<std::unique_ptr<NpzFile>> Open(const std::string& path);

  NpzFile();
  ~NpzFile();

  const std::vector<std::string>& names() const { return names_; }
  absl::StatusOr<Tensor> Read(size_t index);  // The array called names()[index].

 private:
  struct Archive;

  std::string path_;
  std::unique_ptr<Archive> archive_;
  std::vector<std::string> names_;
};

}  // namespace onnxopt

#endif  // ONNXOPT_TOOLS_ONNX_RUN_NPZ_H_
