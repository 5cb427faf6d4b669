#include "tools/driver/run_paths.h"

#include <filesystem>
#include <map>
#include <set>

#include "ir/onnx/model_files.h"
#include "ir/support/file_identity.h"
#include "ir/support/files.h"
#include "onnxopt/status.h"
#include "passes/targets/target_table.h"

namespace onnxopt {
namespace {

// Such as /dev/null or a terminal: writing to it replaces nothing.
bool IsDeviceOrPipe(const std::string& path) {
  std::error_code error;
  return std::filesystem::is_other(path, error);
}

// ", as OTHER" if a file goes by two names.
std::string OtherName(const std::string& path, const std::string& other) {
  return path == other ? "" : ", as " + other;
}

}  // namespace

void RunPaths::Reads(const std::string& path) {
  if (!path.empty()) sources_.push_back({path});
}

void RunPaths::ReadsModel(const std::string& path) {
  if (path.empty()) return;
  sources_.push_back({.path = path, .is_model = true});
  for (const std::string& file : WeightFilesOf(path)) sources_.push_back({file, path});
}

void RunPaths::ReadsDatum(const std::string& path) {
  Reads(path);
  for (const std::string& file : DataFilesOfTensor(path)) sources_.push_back({file, path});
}

void RunPaths::ReadsTargets(const Options& options) {
  std::vector<std::string> names = options.targets;
  for (const Pin& pin : options.pins) names.push_back(pin.device);
  for (const std::string& name : names) {
    for (const std::string& file : TargetFiles(name)) Reads(file);
  }
}

void RunPaths::Writes(const std::string& flag, const std::string& path) {
  if (!path.empty()) destinations_.push_back({flag, path, Destination::Kind::kFile});
}

void RunPaths::WritesModel(const std::string& flag, const std::string& path, bool in_place) {
  using Kind = Destination::Kind;
  if (path.empty()) return;
  destinations_.push_back({flag, path, in_place ? Kind::kModelInPlace : Kind::kFile});
  std::vector<std::string> weights = WeightFilesOf(path);
  weights.push_back(path + ".data");
  for (const std::string& file : weights) destinations_.push_back({flag, file, Kind::kWeights});
}

void RunPaths::MakesFolder(const std::string& flag, const std::string& path) {
  std::error_code error;
  std::filesystem::path folder;
  for (const std::filesystem::path& part : std::filesystem::path(path)) {
    folder /= part;
    if (part.empty() || part == "." || part == ".." || std::filesystem::exists(folder, error)) {
      continue;
    }
    destinations_.push_back({flag, folder, Destination::Kind::kFolder});
  }
}

absl::Status RunPaths::CheckOverlaps() const {
  using Kind = Destination::Kind;
  std::multimap<FileIdentity, const Source*> read;
  for (const Source& source : sources_) read.emplace(FileIdentity::Of(source.path), &source);
  std::map<FileIdentity, const Destination*> written;
  for (const Destination& output : destinations_) {
    if (IsDeviceOrPipe(output.path)) continue;
    const FileIdentity identity = FileIdentity::Of(output.path);
    for (auto [it, end] = read.equal_range(identity); it != end; ++it) {
      const Source& source = *it->second;
      if (output.kind == Kind::kWeights) break;
      if (output.kind == Kind::kModelInPlace && source.is_model) continue;
      return Invalid(output.path, ": this run reads that file", OtherName(output.path, source.path),
                     source.holder.empty() ? "" : ", for the data of ", source.holder, "; give ",
                     output.flag, " another name");
    }
    const auto [it, is_new] = written.emplace(identity, &output);
    const Destination& first = *it->second;
    const bool may_repeat = output.kind == Kind::kWeights || output.kind == Kind::kFolder;
    if (is_new || (may_repeat && first.kind == output.kind)) continue;
    const auto owner = [](const Destination& each) {
      return absl::StrCat(each.kind == Kind::kWeights ? "the weights of " : "", each.flag);
    };
    return Invalid(output.path, ": ", owner(first), " and ", owner(output),
                   " would both go to that file", OtherName(output.path, first.path),
                   "; give one of them another name");
  }
  return absl::OkStatus();
}

absl::Status RunPaths::Check() const {
  using Kind = Destination::Kind;
  RETURN_IF_ERROR(CheckOverlaps());
  std::set<FileIdentity> new_folders;
  for (const Destination& output : destinations_) {
    if (output.kind == Kind::kFolder) new_folders.insert(FileIdentity::Of(output.path));
  }
  for (const Destination& output : destinations_) {
    if (output.kind == Kind::kWeights) continue;
    const absl::Status writable = CheckWritable(output.path);
    // The way to it may lead through a folder that this run makes.
    bool is_pending = false;
    for (std::filesystem::path above = std::filesystem::path(output.path).parent_path();
         absl::IsNotFound(writable) && above.has_relative_path(); above = above.parent_path()) {
      is_pending = new_folders.contains(FileIdentity::Of(above));
      if (is_pending || (above.filename() != "." && above.filename() != "..")) break;
    }
    if (!is_pending) RETURN_IF_ERROR(writable);
  }
  return absl::OkStatus();
}

}  // namespace onnxopt
