#ifndef ONNXOPT_IR_SUPPORT_FILE_IDENTITY_H_
#define ONNXOPT_IR_SUPPORT_FILE_IDENTITY_H_

#include <compare>
#include <cstdint>
#include <filesystem>
#include <string>

namespace onnxopt {

// Equal for all the names of one file: symbolic links, hard links and "a/../a". A file that does
// not exist yet is known by the nearest folder that does, and the way from there.
struct FileIdentity {
  static FileIdentity Of(const std::filesystem::path& path);

  auto operator<=>(const FileIdentity&) const = default;

  uint64_t device = 0;
  uint64_t inode = 0;
  std::string missing;
};

}  // namespace onnxopt

#endif  // ONNXOPT_IR_SUPPORT_FILE_IDENTITY_H_
