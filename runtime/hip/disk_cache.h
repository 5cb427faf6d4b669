// Compiled kernels and chosen algorithms, kept from one process to the next.
#ifndef ONNXOPT_RUNTIME_HIP_DISK_CACHE_H_
#define ONNXOPT_RUNTIME_HIP_DISK_CACHE_H_

#include <optional>
#include <string>
#include <string_view>

namespace onnxopt::hip {

// 32 hexadecimal digits that are the same in every process.
std::string StableHash(std::string_view bytes);

// An entry is one file, replaced atomically and sealed with a hash of its key and contents. So a
// damaged, foreign or unwritable cache only misses, and any number of processes may share one.
class DiskCache {
 public:
  // Unset: onnx-opt/ in the user's cache folder. Empty: nothing is kept.
  explicit DiskCache(const std::optional<std::string>& directory);

  // A key must name all that the entry depends on: the GPU, the library's version, the problem.
  std::optional<std::string> Read(std::string_view key) const;
  void Write(std::string_view key, std::string_view contents) const;

 private:
  std::string directory_;
};

}  // namespace onnxopt::hip

#endif  // ONNXOPT_RUNTIME_HIP_DISK_CACHE_H_
