// Runs every data set of the collection that ONNXOPT_MODELS names, on each device.
#include <algorithm>
#include <fstream>

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "onnxopt/io.h"
#include "tests/runtime/gpu_support.h"

namespace onnxopt {
namespace {

// The first run binds, the second captures and the third replays.
constexpr int kRuns = 3;

// What the MANIFEST.tsv beside a model's folder gives, but at least the collection's floor.
Tolerance ToleranceOf(const std::filesystem::path& folder) {
  Tolerance tolerance = {.relative = 1e-3, .absolute = 1e-4};
  std::ifstream manifest(folder.parent_path() / "MANIFEST.tsv");
  std::vector<std::string> columns;
  for (std::string line; std::getline(manifest, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, '\t');
    if (columns.empty()) columns = fields;
    if (fields[0] != folder.filename()) continue;
    const auto read = [&](std::string_view column) {
      return std::stod(fields.at(std::ranges::find(columns, column) - columns.begin()));
    };
    tolerance.relative = std::max(tolerance.relative, read("rtol"));
    tolerance.absolute = std::max(tolerance.absolute, read("atol"));
  }
  return tolerance;
}

void RunModel(const std::filesystem::path& folder, SessionOptions options) {
  SCOPED_TRACE(folder.string());
  std::unique_ptr<Model> model = Must(LoadModel(folder / "model.onnx"));
  const std::vector<DataSet> sets = LoadDataSets(folder, *model);
  options.lowering.pins = PinsOf(folder);
  const absl::StatusOr<std::unique_ptr<Session>> session =
      Session::Create(std::move(model), options);
  ASSERT_OK(session);
  for (int run = 0; run < kRuns; ++run) {
    for (const DataSet& data : sets) {
      ASSERT_OK(RunAndCompare(**session, data, ToleranceOf(folder))) << "run " << run;
    }
  }
}

class ModelsTest : public ::testing::TestWithParam<std::tuple<std::string, std::string>> {};

TEST_P(ModelsTest, EveryDataSetPasses) {
  if (!SharedModels()) GTEST_SKIP() << "ONNXOPT_MODELS names no folder";
  const auto& [device, part] = GetParam();
  const SessionOptions options = GpuFirst(device);
  if (device == "gpu") {
    if (const auto why = WhyNoGpu()) GTEST_SKIP() << *why;
  }
  int models = 0;
  for (const std::filesystem::path& folder : FoldersIn(*SharedModels() / part)) {
    if (!std::filesystem::exists(folder / "test_data_set_0")) continue;
    RunModel(folder, options);
    ++models;
  }
  EXPECT_GT(models, 0);
}

std::string NameOfModelsTest(const ::testing::TestParamInfo<ModelsTest::ParamType>& info) {
  return absl::StrReplaceAll(std::get<0>(info.param), {{":", "_"}}) + "_" + std::get<1>(info.param);
}

INSTANTIATE_TEST_SUITE_P(Devices, ModelsTest,
                         ::testing::Combine(::testing::Values("cpu", "sim", "gpu"),
                                            ::testing::Values("cases", "models", "public")),
                         NameOfModelsTest);

// These take long, and run with --gtest_also_run_disabled_tests.
INSTANTIATE_TEST_SUITE_P(DISABLED_Long, ModelsTest,
                         ::testing::Combine(::testing::Values("emu:gfx90a", "emu:gfx942",
                                                              "emu:gfx1100", "emu:gfx1201"),
                                            ::testing::Values("cases", "models")),
                         NameOfModelsTest);

}  // namespace
}  // namespace onnxopt
