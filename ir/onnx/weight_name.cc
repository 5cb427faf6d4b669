#include "ir/onnx/weight_name.h"

#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "ir/onnx/model_files.h"
#include "ir/support/file_identity.h"
#include "ir/support/text.h"

namespace onnxopt {
namespace {

namespace fs = std::filesystem;

// Adds each file that a neighbour of `path` refers to, with that neighbour's name. A copy may have
// any name, so every file is looked at. False when the folder cannot be listed.
bool FindOtherUsers(const fs::path& path, std::map<FileIdentity, std::string>& users) {
  const fs::path entry = FolderEntry(path);
  std::set<fs::path> neighbours;
  std::error_code error;
  for (fs::directory_iterator it(entry.parent_path(), error), end; !error && it != end;
       it.increment(error)) {
    neighbours.insert(it->path());
  }
  for (const fs::path& neighbour : neighbours) {
    if (neighbour == entry) continue;
    // A symbolic link will show the new model. A hard link keeps the old one.
    std::error_code ignored;
    if (fs::is_symlink(neighbour, ignored) && fs::canonical(neighbour, ignored) == entry) continue;
    for (const std::string& file : WeightFilesOf(neighbour)) {
      users.try_emplace(FileIdentity::Of(file), neighbour.filename());
    }
  }
  return !error;
}

}  // namespace

fs::path FolderEntry(const fs::path& path) {
  std::error_code error;
  return fs::weakly_canonical(fs::absolute(path, error).parent_path(), error) / path.filename();
}

WeightName ChooseWeightName(const fs::path& path, absl::Span<const std::string> needed) {
  std::map<FileIdentity, std::string> users;
  for (const std::string& file : needed) users.try_emplace(FileIdentity::Of(file), "the input");
  std::set<fs::path> own;
  if (FindOtherUsers(path, users)) {
    for (const std::string& file : WeightFilesOf(path)) own.insert(FolderEntry(file));
  }

  std::string obstacle;
  for (int attempt = 0;; ++attempt) {
    const std::string file =
        absl::StrCat(path.string(), attempt == 0 ? "" : absl::StrCat(".", attempt), ".data");
    const auto user = users.find(FileIdentity::Of(file));
    std::error_code error;
    const bool is_available = !fs::exists(fs::symlink_status(file, error)) ||
                              (own.contains(FolderEntry(file)) && fs::is_regular_file(file, error));
    if (is_available && user == users.end()) {
      return {
          fs::path(file).filename(),
          attempt == 0 ? "" : Printable("weights are written to " + file + ", since " + obstacle)};
    }
    if (attempt > 0) continue;
    obstacle = user != users.end() ? absl::StrCat(user->second, " refers to ", file)
                                   : absl::StrCat(file, " may belong to another model");
  }
}

}  // namespace onnxopt
