// Folders in ONNX's test layout: model.onnx, and test_data_set_K/{input,output}_N.pb.
#ifndef ONNXOPT_TESTS_RUNTIME_DATA_SETS_H_
#define ONNXOPT_TESTS_RUNTIME_DATA_SETS_H_

#include <filesystem>
#include <string>
#include <vector>

#include "onnxopt/session.h"
#include "runtime/session/compare.h"

namespace onnxopt {

struct DataSet {
  std::string name;
  Inputs inputs;
  std::vector<Datum> outputs;
};

// Sorted.
std::vector<std::filesystem::path> FoldersIn(const std::filesystem::path& folder);
std::vector<DataSet> LoadDataSets(const std::filesystem::path& folder, const Model& model);
// Those of the folder's expect.json, if it has one.
std::vector<Pin> PinsOf(const std::filesystem::path& folder);

// Runs one data set, and says where its results first differ.
absl::Status RunAndCompare(Session& session, const DataSet& data, Tolerance tolerance);

}  // namespace onnxopt

#endif  // ONNXOPT_TESTS_RUNTIME_DATA_SETS_H_
