#include "tools/onnx_run/input_files.h"

#include <algorithm>
#include <filesystem>
#include <ranges>

#include "ir/support/text.h"
#include "onnxopt/io.h"
#include "onnxopt/status.h"
#include "tools/onnx_run/npz.h"

namespace onnxopt {
namespace {

const Value* FindInput(const Model& model, std::string_view name) {
  const auto inputs = model.graph().inputs();
  const auto found = std::ranges::find(inputs, name, &Value::name);
  return found != inputs.end() ? *found : nullptr;
}

std::string NoSuchInput(const Model& model, std::string_view name) {
  std::vector<std::string> names;
  for (const Value* input : model.graph().inputs()) names.push_back(input->name);
  return absl::StrCat("the model has no input '", Printable(name), "'", Suggest(name, names));
}

// Both a name and a path may hold '='. The text is cut where it names an input and a file.
absl::StatusOr<InputFile> ParseInputFlag(const std::string& text, const Model& model) {
  const auto exists = [](const std::string& path) {
    std::error_code error;
    return std::filesystem::exists(path, error);
  };
  std::vector<InputFile> readings;
  size_t before_file = text.find('=');
  for (size_t at = before_file; at != std::string::npos; at = text.find('=', at + 1)) {
    if (exists(text.substr(at + 1))) before_file = at;
    if (FindInput(model, text.substr(0, at)) == nullptr) continue;
    readings.push_back({text.substr(0, at), text.substr(at + 1)});
  }
  if (text.ends_with(".npz") && (before_file == std::string::npos || exists(text))) {
    readings.push_back({std::nullopt, text});
  }
  if (readings.empty()) return Invalid(NoSuchInput(model, text.substr(0, before_file)));

  const InputFile longest_name = readings.back();
  std::erase_if(readings, [&](const InputFile& reading) { return !exists(reading.path); });
  if (readings.size() > 1) {
    return Invalid("--input ", text, " can mean the file ", readings[0].path, " or ",
                   readings[1].path, "; write ./ before the file's name");
  }
  return readings.empty() ? longest_name : readings[0];  // Reading it will say what is missing.
}

absl::StatusOr<Datum> ReadArray(NpzFile& npz, size_t index, const Value& input) {
  const TypeKind kind = input.type.kind;
  if (kind == TypeKind::kSequence || kind == TypeKind::kMap) {
    return Invalid("input '", Printable(input.name), "' is a sequence or a map; give it as .pb");
  }
  ASSIGN_OR_RETURN(const Datum tensor, npz.Read(index));
  return kind == TypeKind::kOptional ? Datum(kind, {tensor}) : tensor;
}

// These two leave the inputs that have a value already as they are.
absl::Status ReadAllArrays(const std::string& path, const Model& model, Inputs& inputs) {
  ASSIGN_OR_RETURN(const std::unique_ptr<NpzFile> npz, NpzFile::Open(path));
  // As for NumPy, the last array of a name counts.
  for (size_t index = npz->names().size(); index-- > 0;) {
    const std::string& name = npz->names()[index];
    const Value* input = FindInput(model, name);
    if (input == nullptr) {
      return Invalid(path, ": ", NoSuchInput(model, name),
                     "\nname each array after its input, or pick one with --input NAME=", path);
    }
    if (inputs.contains(name)) continue;
    ASSIGN_OR_RETURN(inputs[name], ReadArray(*npz, index, *input));
  }
  return absl::OkStatus();
}

absl::Status ReadOneInput(const std::string& path, const Value& input, Inputs& inputs) {
  if (inputs.contains(input.name)) return absl::OkStatus();
  if (!path.ends_with(".npz")) {
    const TypeKind kind = input.type.kind;
    ASSIGN_OR_RETURN(inputs[input.name],
                     LoadDatum(path, kind == TypeKind::kUnknown ? TypeKind::kTensor : kind));
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const std::unique_ptr<NpzFile> npz, NpzFile::Open(path));
  const std::vector<std::string>& names = npz->names();
  const auto last = std::find(names.rbegin(), names.rend(), input.name);
  if (last == names.rend() && names.size() > 1) {
    return Invalid(path, ": none of its ", names.size(), " arrays is called '",
                   Printable(input.name), "'", Suggest(input.name, names));
  }
  const size_t index = last == names.rend() ? 0 : names.rend() - last - 1;
  ASSIGN_OR_RETURN(inputs[input.name], ReadArray(*npz, index, input));
  return absl::OkStatus();
}

}  // namespace

std::string NumberedFile(const std::string& folder, std::string_view stem, size_t index,
                         std::string_view extension) {
  return std::filesystem::path(folder) / absl::StrCat(stem, "_", index, ".", extension);
}

absl::StatusOr<std::vector<InputFile>> FindInputFiles(const Request& request, const Model& model) {
  std::vector<InputFile> files;
  for (const Value* input : model.graph().inputs()) {
    if (input->is_weight() || request.data.empty()) continue;
    files.push_back({input->name, NumberedFile(request.data, "input", files.size())});
  }
  for (const std::string& text : request.inputs) {
    ASSIGN_OR_RETURN(files.emplace_back(), ParseInputFlag(text, model));
  }
  return files;
}

absl::StatusOr<Inputs> ReadInputFiles(const std::vector<InputFile>& files, const Model& model) {
  Inputs inputs;
  // Backwards, so that a file which a later one overrides need not exist.
  for (const auto& [name, path] : std::views::reverse(files)) {
    RETURN_IF_ERROR(name ? ReadOneInput(path, *FindInput(model, *name), inputs)
                         : ReadAllArrays(path, model, inputs));
  }
  return inputs;
}

}  // namespace onnxopt
