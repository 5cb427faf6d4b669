// Runs ONNX's operator cases, from the folder that ONNXOPT_OPERATOR_CASES names, on the device that
// ONNXOPT_DEVICE names. ONNXOPT_CASES may hold a glob over their names.
#include <cstdlib>
#include <iostream>

#include "ir/support/text.h"
#include "onnxopt/io.h"
#include "onnxopt/op.h"
#include "tests/runtime/gpu_support.h"

namespace onnxopt {
namespace {

// Those of ONNX's own runner.
constexpr Tolerance kCaseTolerance = {.relative = 1e-3, .absolute = 1e-7};
// Every case of ONNX 1.22 but those that docs/operators.md accounts for.
constexpr int kLeastPassedOnCpu = 1738;

std::string Environment(const char* name, const char* fallback) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing sets one.
  return value != nullptr ? value : fallback;
}

bool AnyNode(const Model& model, const std::function<bool(const Node&)>& holds) {
  bool found = false;
  ForEachNode(model.graph(), [&](const Node& node) { found = found || holds(node); });
  return found;
}

// A case holds the numbers that one generator drew, which no other need repeat.
bool DrawsNumbers(const Node& node) { return IsRandom(node) && !node.Is("Dropout"); }

struct CaseTally {
  int passed = 0;
  int refused = 0;
  int skipped = 0;
};

void RunCase(const std::filesystem::path& folder, const SessionOptions& options, CaseTally& tally) {
  const std::string name = folder.filename();
  const std::unique_ptr<Model> model = Must(LoadModel(folder / "model.onnx"));
  const absl::StatusOr<std::unique_ptr<Session>> session = Session::Create(model->Clone(), options);
  if (!session.ok()) {
    const auto is_named = [&](const Node& node) {
      return absl::StrContains(session.status().message(), node.op);
    };
    ASSERT_TRUE(absl::IsUnimplemented(session.status()) && AnyNode(*model, is_named))
        << name << ": " << session.status();
    std::cout << "refused: " << name << "\n";
    ++tally.refused;
    return;
  }
  const auto on_gpu = [](const Node& node) {
    return node.plan.side == Side::kGpu && !IsCopy(node);
  };
  // These expect 1.9e-7, the rounding error of one single-precision transform, where the result is
  // 0.
  const bool inexact = name == "test_dft_inverse" || name == "test_dft_inverse_opset19";
  // In these, ONNX's reference reads the specification otherwise than ONNX Runtime does.
  const bool disputed = name == "test_maxunpool_export_with_output_shape" ||
                        GlobMatches("test_resize_downsample_scales_*_align_corners", name);
  if (inexact || disputed || (options.device != "cpu" && !AnyNode((*session)->model(), on_gpu))) {
    ++tally.skipped;
    return;
  }
  const Tolerance tolerance = AnyNode(*model, DrawsNumbers) ? Tolerance{0, 1} : kCaseTolerance;
  for (const DataSet& data : LoadDataSets(folder, *model)) {
    ASSERT_OK(RunAndCompare(**session, data, tolerance)) << name;
  }
  ++(AnyNode(*model, DrawsNumbers) ? tally.skipped : tally.passed);
}

// Those in which a node lands on the GPU. The simulated one has the same table of kernels.
constexpr int kLeastPassedOnGpu = 1267;

void RunCases(const std::string& device) {
  const std::string cases = Environment("ONNXOPT_OPERATOR_CASES", "");
  if (cases.empty()) GTEST_SKIP() << "ONNXOPT_OPERATOR_CASES names no folder";
  const std::string glob = Environment("ONNXOPT_CASES", "*");
  SessionOptions options{.device = device};
  if (options.device != "cpu") {
    options.lowering.optimize = false;
    options.lowering.placement = Placement::kGpuFirst;
  }
  CaseTally tally;
  for (const std::filesystem::path& folder : FoldersIn(cases)) {
    if (GlobMatches(glob, folder.filename().string())) RunCase(folder, options, tally);
  }
  std::cout << tally.passed << " passed, " << tally.refused << " refused, " << tally.skipped
            << " random, inexact or not on the device\n";
  const int least = device == "cpu" ? kLeastPassedOnCpu : kLeastPassedOnGpu;
  EXPECT_GE(tally.passed, glob == "*" ? least : 1);
}

TEST(OperatorCasesTest, EachPassesOrIsRefusedByName) {
  RunCases(Environment("ONNXOPT_DEVICE", "cpu"));
}

TEST(GpuTargetTest, TakesItsShareOfTheOperatorCases) { RunCases("sim"); }

using GpuKernelsTest = NeedsGpu;

TEST_F(GpuKernelsTest, PassTheOperatorCases) { RunCases("gpu"); }

}  // namespace
}  // namespace onnxopt
