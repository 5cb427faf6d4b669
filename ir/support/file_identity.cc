#include "ir/support/file_identity.h"

#include <sys/stat.h>

#include <system_error>

namespace onnxopt {
namespace {

// Unlike weakly_canonical, this follows a link to a file that is not there yet, and goes on
// following links after a folder that is not there yet.
std::filesystem::path FollowLinks(const std::filesystem::path& path, int& links_left) {
  std::error_code error;
  std::filesystem::path result = "/";
  for (const auto& part : std::filesystem::absolute(path, error).relative_path()) {
    if (part.empty() || part == ".") continue;
    result = part == ".." ? result.parent_path() : result / part;
    const std::filesystem::path target = std::filesystem::read_symlink(result, error);
    if (!error && links_left-- > 0) result = FollowLinks(result.parent_path() / target, links_left);
  }
  return result;
}

}  // namespace

FileIdentity FileIdentity::Of(const std::filesystem::path& path) {
  struct stat status{};
  std::string missing;
  if (stat(path.c_str(), &status) != 0) {
    int links_left = 40;  // As the kernel allows.
    for (std::filesystem::path rest = FollowLinks(path, links_left);
         stat(rest.c_str(), &status) != 0 && rest.has_relative_path(); rest = rest.parent_path()) {
      missing.insert(0, "/" + rest.filename().string());
    }
  }
  return {status.st_dev, status.st_ino, missing};
}

}  // namespace onnxopt
