#include "runtime/hip/disk_cache.h"

#include <cstdlib>
#include <filesystem>
#include <system_error>

#include "absl/numeric/int128.h"
#include "absl/strings/str_cat.h"
#include "ir/support/files.h"

namespace onnxopt::hip {
namespace {

// By the XDG Base Directory Specification.
std::string UserCacheDirectory() {
  if (const char* base = std::getenv("XDG_CACHE_HOME"); base != nullptr && base[0] == '/') {
    return absl::StrCat(base, "/onnx-opt");
  }
  const char* home = std::getenv("HOME");
  return home != nullptr && home[0] == '/' ? absl::StrCat(home, "/.cache/onnx-opt") : "";
}

std::string Seal(std::string_view key, std::string_view contents) {
  return absl::StrCat(StableHash(key), StableHash(contents));
}

}  // namespace

// Fowler, Noll and Vo's FNV-1a at 128 bits.
std::string StableHash(std::string_view bytes) {
  const absl::uint128 prime = absl::MakeUint128(0x1000000, 0x13b);
  absl::uint128 hash = absl::MakeUint128(0x6c62272e07bb0142, 0x62b821756295c58d);
  for (const char byte : bytes) hash = (hash ^ static_cast<unsigned char>(byte)) * prime;
  return absl::StrCat(absl::Hex(absl::Uint128High64(hash), absl::kZeroPad16),
                      absl::Hex(absl::Uint128Low64(hash), absl::kZeroPad16));
}

DiskCache::DiskCache(const std::optional<std::string>& directory)
    : directory_(directory ? *directory : UserCacheDirectory()) {}

std::optional<std::string> DiskCache::Read(std::string_view key) const {
  if (directory_.empty()) return std::nullopt;
  const absl::StatusOr<std::string> file = ReadFile(absl::StrCat(directory_, "/", StableHash(key)));
  const size_t seal_size = Seal("", "").size();
  if (!file.ok() || file->size() < seal_size) return std::nullopt;
  std::string contents = file->substr(seal_size);
  if (!file->starts_with(Seal(key, contents))) return std::nullopt;
  return contents;
}

void DiskCache::Write(std::string_view key, std::string_view contents) const {
  if (directory_.empty()) return;
  std::error_code ignored;
  std::filesystem::create_directories(directory_, ignored);
  WriteFileAtomically(absl::StrCat(directory_, "/", StableHash(key)),
                      absl::StrCat(Seal(key, contents), contents))
      .IgnoreError();
}

}  // namespace onnxopt::hip
