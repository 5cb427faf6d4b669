// Tells what a file is, and reads it if it is a model.
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "ir/onnx/codec.h"
#include "ir/onnx/fields.h"
#include "ir/onnx/graph_defaults.h"
#include "ir/onnx/model_files.h"
#include "ir/onnx/text_formats.h"
#include "ir/support/text.h"
#include "onnxopt/io.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

using namespace std::string_view_literals;

// Files that are commonly taken for models.
struct Impostor {
  size_t offset;
  std::string_view magic;
  std::string_view message;
};
constexpr std::string_view kPickle =
    "a Python pickle, such as an old PyTorch checkpoint; export it "
    "with torch.onnx.export";
constexpr Impostor kImpostors[] = {
    {0, "version https://git-lfs", "a Git LFS pointer; fetch the real file with 'git lfs pull'"},
    {0, "PK\x03\x04",
     "a zip archive or a PyTorch checkpoint; unpack it, or export it with torch.onnx.export"},
    {0, "PK\x05\x06", "an empty zip archive"},
    {0, "\x80\x02", kPickle},
    {0, "\x80\x03", kPickle},
    {0, "\x80\x04", kPickle},
    {0, "\x80\x05", kPickle},
    {0, "\x1f\x8b", "a gzip archive; unpack it"},
    {257, "ustar\0"sv, "a tar archive; unpack it"},
    {257, "ustar  \0"sv, "a tar archive; unpack it"},
    {0, "\x89HDF", "an HDF5 file, such as a Keras model; convert it with tf2onnx"},
    {0, "\x93NUMPY", "a NumPy array"},
    {0, "GGUF", "a GGUF file; export the original model to ONNX"},
    {4, "TFL3", "a TensorFlow Lite model; convert it with tf2onnx"},
    {4, "ORTM", "in ONNX Runtime's own format; use the .onnx file that it was made from"},
    {4, "\0\0\0\0{\""sv, "a safetensors file, which has weights but no graph; export the model"},
};

bool IsText(std::string_view bytes) {
  // No message starts so, and the strings of ONNX's syntax hold control characters as they are.
  if (bytes.starts_with('<')) return true;
  return std::ranges::none_of(bytes.substr(0, 512), [](char c) {
    return absl::ascii_iscntrl(c) && !absl::ascii_isspace(c);
  });
}

std::string_view SkipComments(std::string_view text) {
  while ((text = absl::StripLeadingAsciiWhitespace(text)).starts_with('#')) {
    text.remove_prefix(std::min(text.find('\n'), text.size()));
  }
  return text;
}

absl::StatusOr<std::string> ReadText(std::string_view text) {
  absl::ConsumePrefix(&text, "\xef\xbb\xbf");
  const std::string_view start = SkipComments(text);
  if (start.empty()) return Invalid("it is empty but for blanks and comments");
  for (const std::string_view tag : {"<!", "<html", "<head", "<body", "<?xml"}) {
    if (!absl::StartsWithIgnoreCase(start, tag)) continue;
    return Invalid("it is an HTML or XML page, not an ONNX model; download the raw file instead");
  }
  if (start.starts_with('{')) {
    return Invalid("it is JSON; give the model as binary ONNX, ONNX text or textproto");
  }
  // A textproto starts with a field's name and then ':' or '{'.
  const auto word =
      std::ranges::find_if_not(start, [](char c) { return absl::ascii_isalnum(c) || c == '_'; });
  const std::string_view after = SkipComments({word, start.end()});
  if (after.starts_with(':') || after.starts_with('{'))
    return TextToBinary(text, TextFormat::kProto);
  if (after.starts_with('<') || after.starts_with('('))
    return TextToBinary(text, TextFormat::kOnnx);
  return Invalid("it is text, but not an ONNX model: it starts with '",
                 Printable(start.substr(0, std::min<size_t>(start.find('\n'), 60))), "'");
}

absl::StatusOr<std::unique_ptr<Model>> Read(const std::shared_ptr<TensorSource>& source) {
  ASSIGN_OR_RETURN(source->file, ModelMessage(source->file));
  if (HasGraphDefaults(source->file->bytes())) {
    ASSIGN_OR_RETURN(std::string substituted, SubstituteGraphDefaults(source->file->bytes()));
    source->file = MappedFile::FromBytes(std::move(substituted));
  }
  return DecodeModel(source);
}

}  // namespace

absl::StatusOr<std::shared_ptr<const MappedFile>> ModelMessage(
    std::shared_ptr<const MappedFile> file) {
  const std::string_view bytes = file->bytes();
  if (bytes.empty()) return Invalid("it is empty; export or download the model again");
  // Exporters write the IR version first, and no text or impostor starts so.
  constexpr char kIrVersionTag = 8;
  if (bytes[0] == kIrVersionTag) return file;
  for (const auto& [offset, magic, message] : kImpostors) {
    if (bytes.substr(std::min(offset, bytes.size())).starts_with(magic)) {
      return Invalid("it is not an ONNX model: it is ", message);
    }
  }
  if (!IsText(bytes)) return file;
  ASSIGN_OR_RETURN(std::string binary, ReadText(bytes));
  return MappedFile::FromBytes(std::move(binary));
}

absl::StatusOr<std::unique_ptr<Model>> LoadModelFrom(const std::shared_ptr<TensorSource>& source,
                                                     std::vector<std::string>* notes) {
  const std::string& path = source->path;
  if (source->file == nullptr) {
    ASSIGN_OR_RETURN(source->file, MappedFile::Open(path, &source->copy_budget));
  }
  absl::StatusOr<std::unique_ptr<Model>> model = Read(source);
  if (!model.ok()) return Within(path.empty() ? "the model" : Printable(path), model.status());
  if (path.empty()) return model;

  std::error_code error;
  WireWriter paths;
  paths.Bytes(kept_field::kModelFile, std::filesystem::absolute(path, error).string());
  std::vector<std::string_view> absent;
  for (const auto& [location, external] : source->externals) {
    if (external.file == nullptr) {
      absent.push_back(external.path);
    } else {
      paths.Bytes(kept_field::kWeightFile,
                  std::filesystem::absolute(external.path, error).string());
    }
  }
  (*model)->annotations.other_fields += std::move(paths).Finish();
  if (notes != nullptr && !absent.empty()) {
    notes->push_back(absl::StrCat(
        "the weight file ", Printable(absent[0]), " is absent",
        absent.size() > 1 ? absl::StrCat(", and so are ", absent.size() - 1, " more") : "",
        ": the model can be planned but not run, and a saved model refers to the same name"));
  }
  return model;
}

absl::StatusOr<std::unique_ptr<Model>> LoadModel(const std::string& path,
                                                 std::vector<std::string>* notes) {
  auto source = std::make_shared<TensorSource>();
  source->path = path;
  return LoadModelFrom(source, notes);
}

absl::StatusOr<std::unique_ptr<Model>> ParseModel(std::string_view contents) {
  auto source = std::make_shared<TensorSource>();
  source->file = MappedFile::FromBytes(std::string(contents));
  return LoadModelFrom(source, nullptr);
}

}  // namespace onnxopt
