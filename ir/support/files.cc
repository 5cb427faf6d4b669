#include "ir/support/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <filesystem>
#include <functional>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "ir/support/permissions.h"
#include "ir/support/text.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

constexpr size_t kBufferBytes = 256 << 10;

absl::Status SystemError(const std::string& path, std::string_view action, int error = errno) {
  const std::string message = absl::StrCat(Printable(path), ": cannot ", action, ": ",
                                           std::generic_category().message(error));
  if (error == ENOENT) return absl::NotFoundError(message);
  if (error == ENOSPC || error == EDQUOT || error == EFBIG) {
    return absl::ResourceExhaustedError(message + "; free some space or write elsewhere");
  }
  return absl::InvalidArgumentError(message);
}

absl::StatusOr<std::string> ReadToEnd(int descriptor, const std::string& path,
                                      size_t expected = 0) {
  constexpr size_t kLimit = size_t{2} << 30;  // A device may never end.
  std::string contents;
  contents.reserve(expected);
  char chunk[1 << 14];
  while (contents.size() < kLimit) {
    const ssize_t count = read(descriptor, chunk, sizeof(chunk));
    if (count == 0) return contents;
    if (count < 0 && errno != EINTR) return SystemError(path, "read");
    if (count > 0) contents.append(chunk, count);
  }
  return Invalid(Printable(path), ": is larger than ", FormatBytes(kLimit));
}

absl::Status WriteAll(int descriptor, std::string_view bytes, const std::string& path) {
  while (!bytes.empty()) {
    const ssize_t count = write(descriptor, bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) return SystemError(path, "write");
    if (count > 0) bytes.remove_prefix(count);
  }
  return absl::OkStatus();
}

int64_t ModifiedAt(const struct stat& status) {
  return status.st_mtim.tv_sec * int64_t{1'000'000'000} + status.st_mtim.tv_nsec;
}

std::string FolderOf(const std::string& path) {
  const size_t slash = path.rfind('/');
  return slash == std::string::npos ? "./" : path.substr(0, slash + 1);
}

std::string TemporaryName(const std::string& path) {
  static std::atomic<int> count = 0;
  return absl::StrCat(FolderOf(path), ".onnx-opt-", getpid(), "-", count++, ".tmp");
}

std::string NameOfDescriptor(int descriptor) { return absl::StrCat("/proc/self/fd/", descriptor); }

bool IsWrittenDirectly(const std::string& path) {
  // A name such as /dev/stdout stands for an open file, which a rename would not reach.
  const bool is_alias = path.starts_with("/dev/std") || path.starts_with("/dev/fd/");
  struct stat existing{};
  return stat(path.c_str(), &existing) == 0 && (is_alias || !S_ISREG(existing.st_mode));
}

}  // namespace

absl::StatusOr<std::string> ReadFile(const std::string& path) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return SystemError(path, "open");
  const absl::Cleanup closer = [descriptor] { close(descriptor); };
  return ReadToEnd(descriptor, path);
}

absl::Status WriteFileAtomically(const std::string& path, std::string_view contents) {
  ASSIGN_OR_RETURN(const std::unique_ptr<AtomicFile> file, AtomicFile::Create(path));
  RETURN_IF_ERROR(file->Write(contents));
  return file->Commit();
}

absl::Status CheckWritable(const std::string& path) {
  struct stat existing{};
  if (stat(path.c_str(), &existing) != 0 && errno != ENOENT) return SystemError(path, "write");
  if (S_ISDIR(existing.st_mode)) return SystemError(path, "write", EISDIR);
  if (!IsWrittenDirectly(path)) return AtomicFile::Create(path).status();
  return access(path.c_str(), W_OK) == 0 ? absl::OkStatus() : SystemError(path, "write");
}

absl::StatusOr<std::shared_ptr<const MappedFile>> MappedFile::Open(const std::string& path,
                                                                   int64_t* copy_budget) {
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return SystemError(path, "open");
  const absl::Cleanup closer = [descriptor] { close(descriptor); };
  struct stat status{};
  if (fstat(descriptor, &status) != 0) return SystemError(path, "read");
  if (!S_ISREG(status.st_mode) || status.st_size == 0) {
    ASSIGN_OR_RETURN(std::string contents, ReadToEnd(descriptor, path));
    return FromBytes(std::move(contents));
  }
  std::shared_ptr<MappedFile> file;
  if (copy_budget != nullptr && status.st_size <= *copy_budget) {
    *copy_budget -= status.st_size;
    ASSIGN_OR_RETURN(std::string contents, ReadToEnd(descriptor, path, status.st_size));
    file = std::const_pointer_cast<MappedFile>(FromBytes(std::move(contents)));
  } else {
    file = Map(descriptor, status.st_size);
    if (file == nullptr) return SystemError(path, "map");
    std::error_code ignored;
    file->path_ = std::filesystem::absolute(path, ignored);
    file->modified_ns_ = ModifiedAt(status);
  }
  file->device_ = status.st_dev;
  file->inode_ = status.st_ino;
  return file;
}

std::shared_ptr<const MappedFile> MappedFile::Temporary(std::string_view bytes) {
  std::error_code error;
  const std::string folder = std::filesystem::temp_directory_path(error).string();
  const int descriptor = open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
  if (descriptor < 0) return nullptr;
  const absl::Cleanup closer = [descriptor] { close(descriptor); };
  return WriteAll(descriptor, bytes, folder).ok() ? Map(descriptor, bytes.size()) : nullptr;
}

std::shared_ptr<MappedFile> MappedFile::Map(int descriptor, size_t size) {
  void* address = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (address == MAP_FAILED) return nullptr;
  auto file = std::make_shared<MappedFile>();
  file->bytes_ = std::string_view(static_cast<const char*>(address), size);
  file->mapped_ = true;
  return file;
}

std::shared_ptr<const MappedFile> MappedFile::FromBytes(std::string bytes) {
  const auto copy = std::make_shared<const std::string>(std::move(bytes));
  return Viewing(*copy, copy);
}

std::shared_ptr<const MappedFile> MappedFile::Viewing(std::string_view bytes,
                                                      std::shared_ptr<const void> owner) {
  auto file = std::make_shared<MappedFile>();
  file->bytes_ = bytes;
  file->owner_ = std::move(owner);
  return file;
}

absl::Status MappedFile::CheckUnchanged() const {
  struct stat now{};
  if (path_.empty() || stat(path_.c_str(), &now) != 0 || now.st_dev != device_ ||
      now.st_ino != inode_ || (now.st_size == bytes_.size() && ModifiedAt(now) == modified_ns_)) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError(
      absl::StrCat(Printable(path_), ": it was overwritten while its weights were in use; load it ",
                   "again, and write to another name or remove the file first"));
}

MappedFile::~MappedFile() {
  if (mapped_) munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

bool MappedFile::Holds(std::string_view part) const {
  const std::less_equal<> at_most;
  return at_most(bytes_.data(), part.data()) &&
         at_most(part.data() + part.size(), bytes_.data() + bytes_.size());
}

bool MappedFile::IsAt(const std::string& path) const {
  struct stat status{};
  return inode_ != 0 && stat(path.c_str(), &status) == 0 && status.st_dev == device_ &&
         status.st_ino == inode_;
}

void MappedFile::Release(std::string_view part) const {
  if (!mapped_ || !Holds(part)) return;
  static const size_t kPage = sysconf(_SC_PAGESIZE);
  const size_t start = part.data() - bytes_.data();
  const size_t slack = start % kPage;
  madvise(const_cast<char*>(part.data()) - slack, part.size() + slack, MADV_DONTNEED);
}

absl::StatusOr<std::unique_ptr<AtomicFile>> AtomicFile::Create(
    const std::string& path, absl::Span<const std::string> sources) {
  auto file = std::make_unique<AtomicFile>();
  file->path_ = path;
  if (IsWrittenDirectly(path)) {
    file->direct_ = true;
    file->descriptor_ = open(path.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC);
  } else {
    const Permissions permissions(path, sources);
    const mode_t mode = permissions.initial_mode();
    file->descriptor_ = open(FolderOf(path).c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, mode);
    if (file->descriptor_ >= 0 && access(NameOfDescriptor(file->descriptor_).c_str(), F_OK) != 0) {
      close(std::exchange(file->descriptor_, -1));  // Without /proc it could never get a name.
    }
    if (file->descriptor_ < 0) {
      const std::string name = TemporaryName(path);
      file->descriptor_ = open(name.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, mode);
      if (file->descriptor_ >= 0) file->temporary_ = name;
    }
    if (file->descriptor_ >= 0) permissions.Apply(file->descriptor_);
  }
  if (file->descriptor_ < 0) return SystemError(path, "write");
  return file;
}

AtomicFile::~AtomicFile() {
  if (descriptor_ >= 0) close(descriptor_);
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

absl::Status AtomicFile::Reserve(int64_t size) {
  // Not every file system can, and then the writes will tell.
  const bool failed = !direct_ && fallocate(descriptor_, FALLOC_FL_KEEP_SIZE, 0, size) != 0;
  return failed && (errno == ENOSPC || errno == EDQUOT) ? SystemError(path_, "write")
                                                        : absl::OkStatus();
}

absl::Status AtomicFile::Write(std::string_view bytes) {
  size_ += static_cast<int64_t>(bytes.size());
  if (buffer_.size() + bytes.size() > kBufferBytes) {
    RETURN_IF_ERROR(WriteAll(descriptor_, buffer_, path_));
    buffer_.clear();
    if (bytes.size() > kBufferBytes) return WriteAll(descriptor_, bytes, path_);
  }
  buffer_.append(bytes);
  return absl::OkStatus();
}

absl::Status AtomicFile::Flush() {
  RETURN_IF_ERROR(WriteAll(descriptor_, buffer_, path_));
  buffer_.clear();
  // A network file system reports a full disk only when a descriptor is closed.
  const int copy = dup(descriptor_);
  if (copy >= 0 && close(copy) != 0) return SystemError(path_, "write");
  return absl::OkStatus();
}

absl::Status AtomicFile::Close() {
  if (descriptor_ < 0) return absl::OkStatus();
  RETURN_IF_ERROR(Flush());
  if (!direct_ && temporary_.empty()) {
    // A link cannot replace a file, so it takes two steps.
    const std::string name = TemporaryName(path_);
    if (linkat(AT_FDCWD, NameOfDescriptor(descriptor_).c_str(), AT_FDCWD, name.c_str(),
               AT_SYMLINK_FOLLOW) != 0) {
      return SystemError(path_, "write");
    }
    temporary_ = name;
  }
  close(std::exchange(descriptor_, -1));
  std::string().swap(buffer_);
  return absl::OkStatus();
}

absl::Status AtomicFile::Commit() {
  if (direct_) return Close();
  const DeferSignals deferred;
  RETURN_IF_ERROR(Close());
  if (rename(temporary_.c_str(), path_.c_str()) != 0) return SystemError(path_, "write");
  temporary_.clear();
  return absl::OkStatus();
}

DeferSignals::DeferSignals() {
  sigset_t held;
  sigemptyset(&held);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) sigaddset(&held, signal);
  pthread_sigmask(SIG_BLOCK, &held, &previous_);
}

DeferSignals::~DeferSignals() { pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

}  // namespace onnxopt
