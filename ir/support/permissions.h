#ifndef ONNXOPT_IR_SUPPORT_PERMISSIONS_H_
#define ONNXOPT_IR_SUPPORT_PERMISSIONS_H_

#include <sys/stat.h>

#include <optional>
#include <string>
#include <vector>

#include "absl/types/span.h"

namespace onnxopt {

// Who may open a file that is about to be written to `path`. It takes over the owner, group, mode
// and access list of the file that it replaces; a new one follows the umask. Either way, a group
// or a stranger that cannot read one of `sources` gets no access.
class Permissions {
 public:
  Permissions(const std::string& path, absl::Span<const std::string> sources);

  // What to create the file with.
  mode_t initial_mode() const { return replaced_ ? 0600 : 0666 & allowed_; }
  // To call before anything is written.
  void Apply(int descriptor) const;

 private:
  std::optional<struct stat> replaced_;
  std::string access_list_;  // The replaced file's.
  mode_t allowed_ = 0777;
  std::vector<gid_t> groups_;  // Of the sources that no stranger can read.
};

}  // namespace onnxopt

#endif  // ONNXOPT_IR_SUPPORT_PERMISSIONS_H_
