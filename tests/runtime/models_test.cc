// Runs every data set of the collection that ONNXOPT_MODELS names, on each device.
#include <algorithm>
#include <fstream>

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "onnxopt/io.h"
#include "onnxopt/op.h"
#include "passes/planning/footprint.h"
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

// Returns the session, unless none could be made.
std::unique_ptr<Session> RunModel(const std::filesystem::path& folder, SessionOptions options) {
  SCOPED_TRACE(folder.string());
  std::unique_ptr<Model> model = Must(LoadModel(folder / "model.onnx"));
  const std::vector<DataSet> sets = LoadDataSets(folder, *model);
  options.lowering.pins = PinsOf(folder);
  absl::StatusOr<std::unique_ptr<Session>> session = Session::Create(std::move(model), options);
  EXPECT_OK(session);
  if (!session.ok()) return nullptr;
  for (int run = 0; run < kRuns; ++run) {
    for (const DataSet& data : sets) {
      EXPECT_OK(RunAndCompare(**session, data, ToleranceOf(folder))) << "run " << run;
    }
  }
  return *std::move(session);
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

// Leaves room for a third of the weights that the fullest GPU had.
std::optional<int64_t> TightLimit(const std::filesystem::path& folder, Options& options) {
  const std::unique_ptr<Model> model = Must(LoadModel(folder / "model.onnx"));
  for (const DataSet& data : LoadDataSets(folder, *model)) {
    for (const auto& [name, datum] : data.inputs) options.shapes.emplace(name, datum.tensor.dims());
  }
  SessionOptions sim = GpuFirst("sim");
  sim.lowering = options;
  const std::unique_ptr<Session> session = Must(Session::Create(model->Clone(), sim));
  Analyses analyses(options);
  const auto gpus = GpuFootprint::Of(session->model(), analyses, /*is_own=*/true);
  if (!gpus.ok()) return std::nullopt;
  const GpuFootprint fullest = std::ranges::max(*gpus, {}, &GpuFootprint::total);
  return fullest.total() - fullest.weight_bytes * 2 / 3;
}

// The device, how many GPUs it stands for, and whether their memory is limited.
class SpreadModelsTest : public ::testing::TestWithParam<std::tuple<std::string, int, bool>> {};

TEST_P(SpreadModelsTest, EveryDataSetPasses) {
  if (!SharedModels()) GTEST_SKIP() << "ONNXOPT_MODELS names no folder";
  const auto& [device, gpus, is_limited] = GetParam();
  if (device == "gpu") {
    if (const auto why = WhyNoGpu()) GTEST_SKIP() << *why;
  }
  int models = 0;
  int streaming = 0;
  for (const std::filesystem::path& folder : FoldersIn(*SharedModels() / "models")) {
    if (!std::filesystem::exists(folder / "test_data_set_0")) continue;
    SessionOptions options = GpuFirst(device == "gpu" ? "gpu:0,0,0,0" : device);
    options.lowering.gpus = gpus;
    options.peer_copies = (++models + gpus / 2) % 2 == 0;
    if (is_limited) options.lowering.gpu_memory = TightLimit(folder, options.lowering);
    const std::unique_ptr<Session> session = RunModel(folder, options);
    ASSERT_NE(session, nullptr);
    EXPECT_TRUE(is_limited || AnyNode(session->model().graph(), IsPeerCopy)) << folder;
    streaming += session->stats().streamed_weight_bytes > 0 ? 1 : 0;
  }
  EXPECT_GT(models, 0);
  EXPECT_GE(streaming, is_limited ? models / 2 : 0);
}

std::string NameOfSpreadTest(const ::testing::TestParamInfo<SpreadModelsTest::ParamType>& info) {
  const auto& [device, gpus, is_limited] = info.param;
  return absl::StrCat(absl::StrReplaceAll(device, {{":", "_"}}), "_", gpus,
                      is_limited ? "_limited" : "");
}

auto SpreadOver(const std::string& device) {
  return ::testing::Values(std::tuple(device, 2, false), std::tuple(device, 4, false),
                           std::tuple(device, 1, true), std::tuple(device, 2, true));
}

INSTANTIATE_TEST_SUITE_P(Sim, SpreadModelsTest, SpreadOver("sim"), NameOfSpreadTest);
INSTANTIATE_TEST_SUITE_P(Gpu, SpreadModelsTest, SpreadOver("gpu"), NameOfSpreadTest);
INSTANTIATE_TEST_SUITE_P(DISABLED_Long, SpreadModelsTest, SpreadOver("emu:gfx942"),
                         NameOfSpreadTest);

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
