#include "tests/support/support.h"

#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "onnxopt/io.h"

namespace onnxopt {

std::unique_ptr<Model> ModelFromGraph(std::string_view graph, int opset) {
  auto model = Must(
      ParseModel(absl::StrCat("<ir_version: 10, opset_import: [\"\" : ", opset, "]>\n", graph)));
  ForEachNode(model->graph(), [&](const Node& node) {
    if (node.opset() == 0) model->SetOpset(node.domain, 1);
  });
  return model;
}

Node& NodeNamed(const Model& model, std::string_view name) {
  Node* found = nullptr;
  ForEachNode(model.graph(), [&](Node& node) {
    if (node.name == name) found = &node;
  });
  if (found == nullptr) throw std::runtime_error(absl::StrCat("no node is called ", name));
  return *found;
}

Value& ValueNamed(const Model& model, std::string_view name) {
  Value* found = nullptr;
  ForEachGraph(model.graph(), [&](const Graph& graph) {
    ForEachValue(graph, [&](Value& value) {
      if (value.name == name) found = &value;
    });
  });
  if (found == nullptr) throw std::runtime_error(absl::StrCat("no value is called ", name));
  return *found;
}

std::optional<std::filesystem::path> SharedModels() {
  const char* folder = std::getenv("ONNXOPT_MODELS");
  if (folder == nullptr || *folder == '\0') return std::nullopt;
  return folder;
}

TemporaryFolder::TemporaryFolder() {
  std::string pattern = std::filesystem::temp_directory_path() / "onnxopt-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) throw std::runtime_error("cannot create " + pattern);
  path_ = pattern;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace onnxopt
