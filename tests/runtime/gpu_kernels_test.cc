// The kernel samples cover every operator, and agree with the CPU where there is a GPU.
#include <fstream>
#include <set>
#include <sstream>

#include "ir/support/files.h"
#include "onnxopt/op.h"
#include "passes/targets/target_table.h"
#include "tests/runtime/gpu_support.h"
#include "tools/onnx_run/self_test.h"

namespace onnxopt {
namespace {

// Null where no vendor's compiler is installed.
std::unique_ptr<Device> OpenAnyCompiler(const std::string& cache = "") {
  for (const char* architecture : {"sm_90", "gfx942"}) {
    auto compiler = OpenCompiler(architecture, {.cache_directory = cache});
    if (!absl::IsUnavailable(compiler.status())) return Must(std::move(compiler));
  }
  return nullptr;
}

TEST(GpuTargetTest, ListsExactlyTheOperatorsWithKernelsAndSamples) {
  const std::unique_ptr<Device> compiler = OpenAnyCompiler();
  if (compiler == nullptr) GTEST_SKIP() << "no GPU toolkit was found";
  std::set<std::string> sampled;
  for (const KernelSample& sample : KernelSamples()) {
    ForEachNode(Must(sample.Parse())->graph(),
                [&](const Node& node) { sampled.insert(OpName(node)); });
  }
  const TargetTable table = Must(LoadTargetTable(compiler->info().target));
  std::set<std::string> ops;
  const OpRegistry registry;
  for (const OpDef* def : registry.all()) ops.insert(def->name);
  for (const auto& [op, rules] : table.ops) ops.insert(op);
  ops.erase(kAnyExpression);
  for (const std::string& op : ops) {
    const auto model = ModelFromGraph("g (float[1] x) => (y) { y = Neg(x) }");
    Node& node = *model->graph().nodes().begin();
    std::tie(node.domain, node.op) = SplitOpName(op);
    // Copies and fused calls come after placement.
    if (node.domain == kPlanDomain || IsView(node) || IsShapeOnlySlot(node, 0)) continue;
    const absl::Status status = compiler->CreateKernel(node, Shapes(), {}).status();
    const bool has_kernel = !status.message().starts_with("there is no GPU kernel");
    EXPECT_EQ(has_kernel, table.Find(node) != nullptr) << op;
    EXPECT_TRUE(!has_kernel || sampled.contains(op)) << op << " has no sample";
  }
}

TEST(GpuCacheTest, AWarmOneIsReadAndADamagedOneIsRewritten) {
  const TemporaryFolder cache;
  if (OpenAnyCompiler() == nullptr) GTEST_SKIP() << "no GPU toolkit was found";
  using Stamps = std::map<std::filesystem::path, std::filesystem::file_time_type>;
  const auto compile = [&](std::string_view graph) {
    const std::unique_ptr<Device> compiler = OpenAnyCompiler(cache.path());
    EXPECT_OK(RequireKernels(ModelFromGraph(graph), GpuFirst(), *compiler));
    EXPECT_OK(compiler->FinishLoading());
    Stamps stamps;
    for (const auto& file : std::filesystem::directory_iterator(cache.path())) {
      stamps[file.path()] = file.last_write_time();
    }
    return stamps;
  };
  const Stamps cold = compile("g (float[4] x) => (y) { y = Neg(x) }");
  ASSERT_FALSE(cold.empty());
  // Shapes that divide into vectors alike share their kernels, and so does any dynamic one.
  EXPECT_EQ(compile("g (float[7,12] x) => (y) { y = Neg(x) }"), cold);
  EXPECT_EQ(compile("g (float[n,3,m] x) => (y) { y = Neg(x) }"), cold);

  for (const auto& [path, time] : cold) std::ofstream(path, std::ios::app) << "damage";
  compile("g (float[4] x) => (y) { y = Neg(x) }");
  for (const auto& [path, time] : cold) EXPECT_FALSE(Must(ReadFile(path)).ends_with("damage"));
}

using GpuKernelsTest = NeedsGpu;

TEST_F(GpuKernelsTest, EverySampleAgreesWithTheCpu) {
  for (const bool portable : {false, true}) {
    SessionOptions options = GpuFirst();
    options.portable_kernels = portable;
    std::ostringstream report;
    EXPECT_OK(SelfTest(options, report)) << report.str();
  }
}

}  // namespace
}  // namespace onnxopt
