// Reading files, and writing them so that a failure or a signal leaves no partial file.
#ifndef ONNXOPT_IR_SUPPORT_FILES_H_
#define ONNXOPT_IR_SUPPORT_FILES_H_

#include <csignal>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"

namespace onnxopt {

// Every error from this header starts with the file's path.

absl::StatusOr<std::string> ReadFile(const std::string& path);
absl::Status WriteFileAtomically(const std::string& path, std::string_view contents);
// Fails as AtomicFile would, but leaves no trace and opens no pipe.
absl::Status CheckWritable(const std::string& path);

// A whole file as read-only memory. What cannot be mapped, such as a pipe, is read instead.
class MappedFile {
 public:
  // A file that `copy_budget` still covers is read too, and taken from that.
  static absl::StatusOr<std::shared_ptr<const MappedFile>> Open(const std::string& path,
                                                                int64_t* copy_budget = nullptr);
  static std::shared_ptr<const MappedFile> FromBytes(std::string bytes);
  // A view of `bytes`, which `owner` keeps alive and unchanged.
  static std::shared_ptr<const MappedFile> Viewing(std::string_view bytes,
                                                   std::shared_ptr<const void> owner);
  // A copy of `bytes` in an unnamed file of the temporary folder; null if that fails.
  static std::shared_ptr<const MappedFile> Temporary(std::string_view bytes);

  MappedFile() = default;
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::string_view bytes() const { return bytes_; }
  // Whether `part` lies inside bytes().
  bool Holds(std::string_view part) const;
  // Whether this is mapped or read from the file that has the name `path` now.
  bool IsAt(const std::string& path) const;
  // Fails if the file has been written in place since it was mapped: its bytes are then others, or
  // gone, which a read would answer with SIGBUS. Replacing or removing the file does no harm.
  absl::Status CheckUnchanged() const;
  // Takes the pages of `part` out of this process's resident memory. They stay readable.
  void Release(std::string_view part) const;

 private:
  static std::shared_ptr<MappedFile> Map(int descriptor, size_t size);

  std::string_view bytes_;
  bool mapped_ = false;
  uint64_t device_ = 0;
  uint64_t inode_ = 0;
  std::string path_;  // Absolute, if it is mapped from a file with a name.
  int64_t modified_ns_ = 0;
  std::shared_ptr<const void> owner_;
};

// A file that has no name until Commit(), where the file system allows that, and a temporary one
// otherwise. A device or a pipe is written directly.
class AtomicFile {
 public:
  // It has the permissions of the file that it replaces, and is as private as each of `sources`.
  static absl::StatusOr<std::unique_ptr<AtomicFile>> Create(
      const std::string& path, absl::Span<const std::string> sources = {});

  AtomicFile() = default;
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();  // Discards what was not committed.

  // Optional. Finds a full disk before anything is written, and spares the file system some work.
  absl::Status Reserve(int64_t size);
  absl::Status Write(std::string_view bytes);
  int64_t size() const { return size_; }
  bool is_direct() const { return direct_; }
  // Does all that needs disk space, so that several files can then be committed together.
  absl::Status Flush();
  // Flushes, and trades the descriptor for a temporary name, so that any number of files can wait
  // for their commit. A signal would leave that name behind: see DeferSignals.
  absl::Status Close();
  // Replaces whatever has the path. Readers of the old file keep its bytes.
  absl::Status Commit();

 private:
  std::string path_;
  std::string temporary_;  // Empty while the file has no name.
  int descriptor_ = -1;
  bool direct_ = false;
  int64_t size_ = 0;
  std::string buffer_;
};

// Holds back SIGINT, SIGTERM and SIGHUP in this thread for as long as it lives.
class DeferSignals {
 public:
  DeferSignals();
  DeferSignals(const DeferSignals&) = delete;
  DeferSignals& operator=(const DeferSignals&) = delete;
  ~DeferSignals();

 private:
  sigset_t previous_;
};

}  // namespace onnxopt

#endif  // ONNXOPT_IR_SUPPORT_FILES_H_
