#include "tests/runtime/data_sets.h"

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>

#include "onnxopt/io.h"
#include "onnxopt/status.h"
#include "tests/support/support.h"

namespace onnxopt {

std::vector<std::filesystem::path> FoldersIn(const std::filesystem::path& folder) {
  std::vector<std::filesystem::path> folders;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (entry.is_directory()) folders.push_back(entry.path());
  }
  std::ranges::sort(folders);
  return folders;
}

std::vector<DataSet> LoadDataSets(const std::filesystem::path& folder, const Model& model) {
  std::vector<DataSet> sets;
  for (const std::filesystem::path& path : FoldersIn(folder)) {
    const auto load = [&](std::string_view side, size_t index, const Value& value) {
      const TypeKind kind = value.type.kind;
      return Must(LoadDatum(path / absl::StrCat(side, "_", index, ".pb"),
                            kind == TypeKind::kUnknown ? TypeKind::kTensor : kind));
    };
    DataSet data{.name = path.filename()};
    for (const Value* input : model.graph().inputs()) {
      if (input->is_weight()) continue;
      data.inputs.emplace(input->name, load("input", data.inputs.size(), *input));
    }
    for (const Value* output : model.graph().outputs()) {
      data.outputs.push_back(load("output", data.outputs.size(), *output));
    }
    sets.push_back(std::move(data));
  }
  return sets;
}

std::vector<Pin> PinsOf(const std::filesystem::path& folder) {
  std::vector<Pin> pins;
  std::ifstream file(folder / "expect.json");
  if (!file) return pins;
  for (const auto& pin : nlohmann::json::parse(file).value("pins", nlohmann::json::array())) {
    pins.push_back(Must(Pin::Parse(pin.get<std::string>())));
  }
  return pins;
}

absl::Status RunAndCompare(Session& session, const DataSet& data, Tolerance tolerance) {
  const absl::StatusOr<std::vector<Datum>> results = session.Run(data.inputs);
  RETURN_IF_ERROR(Within(data.name, results.status()));
  for (size_t i = 0; i < data.outputs.size(); ++i) {
    Tolerance allowed = tolerance;
    // ONNX's own runner allows bfloat16 two units in the last place.
    if (data.outputs[i].tensor.dtype() == DType::kBFloat16) {
      allowed.relative = std::max(allowed.relative, 0x1p-6);
    }
    if (const auto difference = Difference(results->at(i), data.outputs[i], allowed)) {
      return Internal(data.name, ", output ", i, ": ", *difference);
    }
  }
  return absl::OkStatus();
}

}  // namespace onnxopt
