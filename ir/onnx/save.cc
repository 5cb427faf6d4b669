// Decides which weights go into a file beside the model, and writes both files.
#include <filesystem>
#include <optional>
#include <set>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "ir/core/plan_metadata.h"
#include "ir/onnx/codec.h"
#include "ir/onnx/model_files.h"
#include "ir/onnx/text_formats.h"
#include "ir/onnx/weight_name.h"
#include "ir/support/file_identity.h"
#include "ir/support/text.h"
#include "onnxopt/io.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

namespace fs = std::filesystem;

// The most that protobuf's parsers take, less some room.
constexpr int64_t kMaxMessageBytes = (int64_t{2} << 30) - (1 << 20);

std::optional<TextFormat> TextFormatOf(const fs::path& path) {
  const std::string extension = path.extension().string();
  if (extension == ".onnxtxt" || extension == ".onnxtext") return TextFormat::kOnnx;
  for (const char* name : {".textproto", ".txtpb", ".pbtxt", ".prototxt"}) {
    if (extension == name) return TextFormat::kProto;
  }
  return std::nullopt;
}

// The layout of the file of weights. It never replaces a file that the model was read from, so a
// save in place is one rename, and a save elsewhere leaves the input whole.
class WeightFile {
 public:
  enum class Policy : uint8_t {
    kNone,      // Every weight that has bytes goes inside the model.
    kAsBefore,  // Weights stay where they were, and new ones follow the external ones if any.
    kAll,       // Every weight that is not small goes outside.
  };

  WeightFile(const Model& model, const std::string& path)
      : path_(path),
        is_plain_(!HasPlan(model)),
        sources_(SourceFiles(model)),
        in_place_(!sources_.empty() && FolderEntry(sources_[0]) == FolderEntry(path_)),
        needed_(sources_) {
    const auto survey_graph = [&](Graph& graph) {
      for (const Value* weight : graph.initializers()) {
        if (weight->initializer() != nullptr) Survey(*weight->initializer());
        if (weight->sparse_initializer() != nullptr) Survey(weight->sparse_initializer()->values);
      }
      for (const Node& node : graph.nodes()) {
        for (const Attribute& attribute : node.attributes()) {
          if (const auto* tensor = std::get_if<Tensor>(&attribute.data)) Survey(*tensor);
        }
      }
    };
    ForEachGraph(model.graph(), survey_graph);
    for (const auto& function : model.functions()) ForEachGraph(function->body, survey_graph);
  }

  absl::StatusOr<WireWriter> Encode(const Model& model, Policy policy) {
    tensors_.clear();
    offsets_.clear();
    size_ = 0;
    WireWriter out;
    const TensorPlacer placer = [&](const Tensor& tensor) { return Place(tensor, policy); };
    RETURN_IF_ERROR(EncodeModel(model, placer, out));
    return out;
  }

  // Null when no weight goes there.
  absl::StatusOr<std::unique_ptr<AtomicFile>> Write() const {
    if (tensors_.empty()) return nullptr;
    // Nobody gets to read these weights who could not read the model that they replace.
    std::vector<std::string> guides = WeightFilesOf(path_);
    guides.push_back(path_);
    guides.insert(guides.end(), sources_.begin(), sources_.end());
    ASSIGN_OR_RETURN(std::unique_ptr<AtomicFile> file,
                     AtomicFile::Create(path_.parent_path() / name_->location, guides));
    RETURN_IF_ERROR(file->Reserve(size_));
    for (const auto& [offset, tensor] : tensors_) {
      RETURN_IF_ERROR(file->Write(std::string(offset - file->size(), '\0')));
      RETURN_IF_ERROR(StreamBytes(RawBytes(tensor), FileOf(tensor), *file));
    }
    RETURN_IF_ERROR(file->Flush());
    return file;
  }

  std::string warning() const { return tensors_.empty() ? "" : name_->warning; }

  // Files that the output would read as the weights which the input lacks.
  const std::set<std::string>& strangers() const { return strangers_; }

  bool IsSourceWeightFile(const fs::path& path) const {
    const FileIdentity identity = FileIdentity::Of(path);
    const size_t first = sources_.empty() ? 0 : 1;
    return std::any_of(needed_.begin() + first, needed_.end(),
                       [&](const std::string& file) { return FileIdentity::Of(file) == identity; });
  }

 private:
  void Survey(const Tensor& tensor) {
    if (tensor.origin() == nullptr) return;
    const TensorSource& source = *tensor.origin()->source;
    if (!surveyed_.insert(&source).second) return;
    for (const auto& [location, external] : source.externals) {
      const fs::path beside = path_.parent_path() / location;
      if (external.file == nullptr) {
        needed_.push_back(beside);
        std::error_code error;
        if (!sources_.empty() && fs::exists(beside, error)) strangers_.insert(beside);
      } else if (in_place_ && external.file->IsAt(beside)) {
        staying_.insert(&external);
      }
    }
  }

  TensorPlace Place(const Tensor& tensor, Policy policy) {
    if (policy == Policy::kNone || !tensor.has_data() || tensor.dtype() == DType::kString)
      return {};
    const TensorOrigin* origin = TensorOrigin::OfUnchanged(tensor);
    const bool was_external = origin != nullptr && origin->external != nullptr;
    const std::string_view bytes = RawBytes(tensor);
    const bool is_small = std::ssize(bytes) < kSmallTensorBytes;
    if (bytes.empty() || (is_small && !(was_external && is_plain_))) return {};
    if (was_external && staying_.contains(origin->external)) return {TensorPlace::Kind::kAsRead};
    if (policy == Policy::kAsBefore && !was_external &&
        (origin != nullptr || sources_.size() <= 1)) {
      return {};
    }
    // Tied weights are written once. Large ones start on a page, for readers that map them.
    const int64_t alignment = bytes.size() >= 1 << 16 ? 4096 : 64;
    const int64_t next = (size_ + alignment - 1) / alignment * alignment;
    const auto [it, is_new] = offsets_.try_emplace({bytes.data(), bytes.size()}, next);
    if (is_new) {
      tensors_.emplace_back(next, tensor);
      size_ = next + std::ssize(bytes);
    }
    if (!name_) name_ = ChooseWeightName(path_, needed_);
    return {TensorPlace::Kind::kExternal, name_->location, it->second};
  }

  const fs::path path_;
  const bool is_plain_;
  const std::vector<std::string> sources_;  // The model's file, then its weight files.
  const bool in_place_;
  std::vector<std::string> needed_;  // Those, and where the output will look for absent weights.
  std::set<std::string> strangers_;
  std::optional<WeightName> name_;  // Chosen only if a weight goes there.

  absl::flat_hash_set<const TensorSource*> surveyed_;
  absl::flat_hash_set<const TensorSource::External*> staying_;

  std::vector<std::pair<int64_t, Tensor>> tensors_;  // By offset.
  absl::flat_hash_map<std::pair<const void*, size_t>, int64_t> offsets_;
  int64_t size_ = 0;
};

}  // namespace

absl::StatusOr<WireWriter> EncodeWhole(const Model& model) {
  WireWriter out;
  RETURN_IF_ERROR(EncodeModel(model, [](const Tensor& /*tensor*/) { return TensorPlace(); }, out));
  if (out.size() <= kMaxMessageBytes) return out;
  return Invalid("the model takes ", FormatBytes(out.size()),
                 ", and protobuf's limit is 2 GiB; save it to a file, which has no such limit");
}

absl::Status SaveModel(const Model& model, const std::string& path, const SaveOptions& options,
                       std::vector<std::string>* warnings) {
  using Policy = WeightFile::Policy;
  const std::string where = Printable(path);
  const std::optional<TextFormat> text_format = TextFormatOf(path);
  if (text_format == TextFormat::kOnnx && HasPlan(model)) {
    return Invalid(where, ": ONNX's text syntax cannot hold a plan; write .onnx or .textproto");
  }
  WeightFile weights(model, path);
  if (weights.IsSourceWeightFile(path)) {
    return Invalid(where, ": this file holds the input's weights; choose another name");
  }
  if (!weights.strangers().empty()) {
    return Invalid(where, ": the input's weights are absent, and this model would take ",
                   Printable(*weights.strangers().begin()),
                   " for them; if they are the same, link that file beside the input, and "
                   "otherwise choose another folder");
  }
  // As with cp, a file that exists keeps its own permissions.
  std::error_code error;
  ASSIGN_OR_RETURN(const std::unique_ptr<AtomicFile> file,
                   fs::exists(path, error) ? AtomicFile::Create(path)
                                           : AtomicFile::Create(path, SourceFiles(model)));

  Policy policy = options.external_data ? Policy::kAll : Policy::kAsBefore;
  if (file->is_direct()) policy = Policy::kNone;  // A pipe has no folder for a second file.
  absl::StatusOr<WireWriter> encoded = weights.Encode(model, policy);
  if (encoded.ok() && encoded->size() > kMaxMessageBytes && policy == Policy::kAsBefore) {
    encoded = weights.Encode(model, Policy::kAll);
  }
  if (!encoded.ok()) return Within(where, encoded.status());
  if (encoded->size() > kMaxMessageBytes) {
    return Invalid(where, ": the model takes ", FormatBytes(encoded->size()),
                   " that cannot go into a file beside it, and protobuf's limit is 2 GiB");
  }

  if (text_format) {
    const absl::StatusOr<std::string> text =
        BinaryToText(std::move(*encoded).Finish(), *text_format);
    if (!text.ok()) return Within(where, text.status());
    RETURN_IF_ERROR(file->Write(*text));
  } else {
    RETURN_IF_ERROR(file->Reserve(encoded->size()));
    RETURN_IF_ERROR(encoded->WriteTo(*file));
  }
  RETURN_IF_ERROR(file->Flush());
  ASSIGN_OR_RETURN(const std::unique_ptr<AtomicFile> weight_file, weights.Write());
  const DeferSignals deferred;
  if (weight_file != nullptr) RETURN_IF_ERROR(weight_file->Commit());
  RETURN_IF_ERROR(file->Commit());
  if (warnings != nullptr && !weights.warning().empty()) warnings->push_back(weights.warning());
  return absl::OkStatus();
}

}  // namespace onnxopt
