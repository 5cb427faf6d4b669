#include "ir/support/permissions.h"

#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>

namespace onnxopt {
namespace {

constexpr char kAccessList[] = "system.posix_acl_access";
constexpr auto kSameOwner = static_cast<uid_t>(-1);

std::optional<struct stat> RegularFileStatus(const std::string& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
  return status;
}

std::string AccessListOf(const std::string& path) {
  std::string list(std::max<ssize_t>(getxattr(path.c_str(), kAccessList, nullptr, 0), 0), '\0');
  if (!list.empty()) getxattr(path.c_str(), kAccessList, list.data(), list.size());
  return list;
}

}  // namespace

Permissions::Permissions(const std::string& path, absl::Span<const std::string> sources)
    : replaced_(RegularFileStatus(path)), access_list_(AccessListOf(path)) {
  for (const std::string& source : sources) {
    const std::optional<struct stat> status = RegularFileStatus(source);
    if (!status) continue;
    if ((status->st_mode & S_IRGRP) == 0) allowed_ &= ~S_IRWXG;
    if ((status->st_mode & S_IROTH) != 0) continue;
    allowed_ &= ~S_IRWXO;
    // Under an access list, the group's bits stand for the users and groups that it names.
    if (AccessListOf(source) != access_list_) allowed_ &= ~S_IRWXG;
    groups_.push_back(status->st_gid);
  }
}

void Permissions::Apply(int descriptor) const {
  struct stat created{};
  if ((!replaced_ && groups_.empty()) || fstat(descriptor, &created) != 0) return;
  mode_t mode = (replaced_ ? replaced_->st_mode : created.st_mode) & allowed_;
  const gid_t group = replaced_ ? replaced_->st_gid : groups_[0];
  if (std::ranges::count(groups_, group) != std::ssize(groups_)) mode &= ~S_IRWXG;

  // Only root can give a file away, and only a member can give it to a group.
  const bool has_group = (replaced_ && fchown(descriptor, replaced_->st_uid, group) == 0) ||
                         created.st_gid == group || fchown(descriptor, kSameOwner, group) == 0;
  fremovexattr(descriptor, kAccessList);  // One that the folder handed down.
  const bool has_list =
      access_list_.empty() ||
      fsetxattr(descriptor, kAccessList, access_list_.data(), access_list_.size(), 0) == 0;
  // Otherwise the group's bits are for other people than before, who count as strangers.
  if (!has_group || !has_list) mode &= ~S_IRWXG | (mode & S_IRWXO) << 3;
  fchmod(descriptor, mode);
}

}  // namespace onnxopt
