#include "ir/onnx/model_files.h"

#include <algorithm>
#include <filesystem>
#include <set>

#include "ir/onnx/fields.h"
#include "ir/onnx/wire.h"

namespace onnxopt {
namespace {

// The messages of onnx.proto on the way from a model to an entry of external_data.
enum class Holder : uint8_t {
  kModel,
  kTraining,
  kFunction,
  kGraph,
  kNode,
  kAttribute,
  kSparse,
  kTensor,
  kEntry
};

struct Nesting {
  Holder outer;
  uint32_t field;
  Holder inner;
};

constexpr Nesting kNestings[] = {
    {Holder::kModel, model_field::kGraph, Holder::kGraph},
    {Holder::kModel, model_field::kFunction, Holder::kFunction},
    {Holder::kModel, 20, Holder::kTraining},
    {Holder::kTraining, 1, Holder::kGraph},
    {Holder::kTraining, 2, Holder::kGraph},
    {Holder::kFunction, function_field::kNode, Holder::kNode},
    {Holder::kFunction, function_field::kAttribute, Holder::kAttribute},
    {Holder::kGraph, graph_field::kNode, Holder::kNode},
    {Holder::kGraph, graph_field::kInitializer, Holder::kTensor},
    {Holder::kGraph, graph_field::kSparseInitializer, Holder::kSparse},
    {Holder::kNode, node_field::kAttribute, Holder::kAttribute},
    {Holder::kAttribute, 5, Holder::kTensor},
    {Holder::kAttribute, 6, Holder::kGraph},
    {Holder::kAttribute, 10, Holder::kTensor},
    {Holder::kAttribute, 11, Holder::kGraph},
    {Holder::kAttribute, 22, Holder::kSparse},
    {Holder::kAttribute, 23, Holder::kSparse},
    {Holder::kSparse, 1, Holder::kTensor},
    {Holder::kSparse, 2, Holder::kTensor},
    {Holder::kTensor, 13, Holder::kEntry},
};

std::set<std::string> LocationsIn(const MappedFile& file, Holder root) {
  std::set<std::string> locations;
  std::vector<std::pair<Holder, WireReader>> open = {{root, WireReader(file.bytes())}};
  while (!open.empty()) {
    WireField field;
    if (!open.back().second.Next(field)) {
      open.pop_back();
      continue;
    }
    const Holder outer = open.back().first;
    // Passing a weight maps the pages around its header, up to megabytes of them.
    if (outer == Holder::kTensor && field.bytes.size() > 1 << 20) file.Release(field.bytes);
    const auto* nesting = std::ranges::find_if(kNestings, [&](const Nesting& each) {
      return each.outer == outer && BytesTag(each.field) == field.tag;
    });
    if (nesting == std::end(kNestings)) continue;
    if (nesting->inner != Holder::kEntry) {
      open.emplace_back(nesting->inner, WireReader(field.bytes));
    } else if (FindField(field.bytes, BytesTag(1)).bytes == "location") {
      locations.emplace(FindField(field.bytes, BytesTag(2)).bytes);
    }
  }
  return locations;
}

std::vector<std::string> ExternalFiles(const std::filesystem::path& path, Holder root) {
  std::error_code error;
  if (!std::filesystem::is_regular_file(path, error)) return {};
  absl::StatusOr<std::shared_ptr<const MappedFile>> file = MappedFile::Open(path);
  if (file.ok() && root == Holder::kModel) file = ModelMessage(*file);
  if (!file.ok()) return {};
  // The name may be a link to the folder that has the weights.
  std::vector<std::filesystem::path> folders = {path.parent_path()};
  if (std::filesystem::is_symlink(path, error)) {
    folders.push_back(std::filesystem::canonical(path, error).parent_path());
  }
  std::vector<std::string> paths;
  for (const std::string& location : LocationsIn(**file, root)) {
    for (const std::filesystem::path& folder : folders) {
      paths.push_back(folder / std::filesystem::path(location).lexically_normal());
    }
  }
  return paths;
}

}  // namespace

std::vector<std::string> WeightFilesOf(const std::string& path) {
  return ExternalFiles(path, Holder::kModel);
}

std::vector<std::string> DataFilesOfTensor(const std::string& path) {
  return ExternalFiles(path, Holder::kTensor);
}

std::vector<std::string> SourceFiles(const Model& model) {
  std::vector<std::string> paths;
  WireReader reader(model.annotations.other_fields);
  for (WireField field; reader.Next(field);) {
    if (field.tag == BytesTag(kept_field::kModelFile) ||
        field.tag == BytesTag(kept_field::kWeightFile)) {
      paths.emplace_back(field.bytes);
    }
  }
  return paths;
}

}  // namespace onnxopt
