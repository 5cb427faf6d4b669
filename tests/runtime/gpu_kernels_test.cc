// The samples of gpu_kernels.txt are compiled for each architecture, which needs no GPU, and are
// compared with the CPU's results where there is one.
#include <dlfcn.h>

#include <fstream>
#include <set>

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "ir/support/files.h"
#include "onnxopt/op.h"
#include "passes/targets/target_table.h"
#include "runtime/hip/gpu.h"
#include "tests/runtime/gpu_support.h"

namespace onnxopt {
namespace {

struct Sample {
  std::string graph;
  std::string type;
  int opset = 0;
  bool is_first = true;  // Of those that one graph gives.

  std::unique_ptr<Model> Parse() const { return ModelFromGraph(graph, opset); }
};

std::vector<Sample> Samples() {
  std::vector<Sample> samples;
  const std::string file = Must(ReadFile("tests/runtime/gpu_kernels.txt"));
  for (std::string_view text : absl::StrSplit(file, "\n\n")) {
    while (text.starts_with('#'))
      text.remove_prefix(std::min(text.find('\n'), text.size() - 1) + 1);
    if (text.empty()) continue;
    const std::vector<std::string> head = absl::StrSplit(text.substr(0, text.find('\n')), " | ");
    bool is_first = true;
    for (const std::string_view type : absl::StrSplit(head.at(0), ' ')) {
      for (const std::string_view op : absl::StrSplit(head.at(1), ' ')) {
        samples.push_back(
            {absl::StrReplaceAll(text.substr(text.find('\n')), {{"$T", type}, {"$OP", op}}),
             std::string(type), std::stoi(head.at(2)), std::exchange(is_first, false)});
      }
    }
  }
  return samples;
}

// Null where the vendor's plug-in was not built.
std::unique_ptr<Device> OpenCompiler(const std::string& architecture,
                                     const std::string& cache = "") {
  const std::filesystem::path plugin =
      std::filesystem::canonical("/proc/self/exe").parent_path() / "../lib" /
      (architecture.starts_with("gfx") ? "libonnxopt_hip_amd.so" : "libonnxopt_hip_nvidia.so");
  if (!std::filesystem::exists(plugin)) return nullptr;
  void* library = dlopen(plugin.c_str(), RTLD_LAZY | RTLD_LOCAL);
  if (library == nullptr) throw std::runtime_error(dlerror());
  absl::StatusOr<std::unique_ptr<Device>> device;
  reinterpret_cast<hip::OpenCompilerFunction*>(dlsym(library, hip::kOpenCompilerSymbol))(
      architecture.c_str(), {.cache_directory = cache}, &device);
  return Must(std::move(device));
}

bool NeedsKernel(const Node& node) {
  return node.plan.side == Side::kGpu && !IsCopy(node) && !IsView(node);
}

// Lowers the sample, and asks `compiler` for each of its GPU kernels.
void CreateKernels(const Sample& sample, Device& compiler) {
  SessionOptions options = GpuFirst("sim");
  options.lowering.targets = {compiler.info().target};
  const auto session = Must(Session::Create(sample.Parse(), options));
  const Shapes shapes = Must(InferShapes(session->model()));
  ForEachNode(session->model().graph(), [&](const Node& node) {
    if (!NeedsKernel(node)) return;
    EXPECT_OK(compiler.CreateKernel(node, shapes)) << node.Describe() << sample.graph;
  });
}

constexpr std::array<const char*, 4> kArchitectures = {"gfx90a", "gfx942", "gfx1100", "sm_90"};

class GpuCompileTest : public ::testing::TestWithParam<int> {};

// Each graph is compiled for every architecture. To save time, its further types and operators take
// the three of AMD in turn.
TEST_P(GpuCompileTest, SamplesCompile) {
  const std::unique_ptr<Device> compiler = OpenCompiler(kArchitectures[GetParam()]);
  if (compiler == nullptr) GTEST_SKIP() << "the vendor's toolkit was not found";
  int turn = 0;
  for (const Sample& sample : Samples()) {
    if (sample.is_first || turn++ % 3 == GetParam()) CreateKernels(sample, *compiler);
  }
  EXPECT_OK(compiler->FinishLoading());
}

INSTANTIATE_TEST_SUITE_P(Architectures, GpuCompileTest,
                         ::testing::Range<int>(0, kArchitectures.size()),
                         [](const auto& info) { return kArchitectures[info.param]; });

std::unique_ptr<Device> OpenAnyCompiler(const std::string& cache = "") {
  std::unique_ptr<Device> compiler = OpenCompiler("sm_90", cache);
  return compiler != nullptr ? std::move(compiler) : OpenCompiler("gfx942", cache);
}

TEST(GpuTargetTest, ListsExactlyTheOperatorsWithKernelsAndSamples) {
  const std::unique_ptr<Device> compiler = OpenAnyCompiler();
  if (compiler == nullptr) GTEST_SKIP() << "no GPU toolkit was found";
  std::set<std::string> sampled;
  for (const Sample& sample : Samples()) {
    ForEachNode(sample.Parse()->graph(), [&](const Node& node) { sampled.insert(OpName(node)); });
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
    const absl::Status status = compiler->CreateKernel(node, Shapes()).status();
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
    CreateKernels({.graph = std::string(graph), .opset = 18}, *compiler);
    EXPECT_OK(compiler->FinishLoading());
    Stamps stamps;
    for (const auto& file : std::filesystem::directory_iterator(cache.path())) {
      stamps[file.path()] = file.last_write_time();
    }
    return stamps;
  };
  const Stamps cold = compile("g (float[4] x) => (y) { y = Neg(x) }");
  ASSERT_FALSE(cold.empty());
  EXPECT_EQ(compile("g (float[7,3] x) => (y) { y = Neg(x) }"), cold) << "a shape compiled a kernel";

  for (const auto& [path, time] : cold) std::ofstream(path, std::ios::app) << "damage";
  compile("g (float[4] x) => (y) { y = Neg(x) }");
  for (const auto& [path, time] : cold) EXPECT_FALSE(Must(ReadFile(path)).ends_with("damage"));
}

using GpuKernelsTest = NeedsGpu;

TEST_F(GpuKernelsTest, EverySampleAgreesWithTheCpu) {
  std::mt19937 random(1);
  for (const Sample& sample : Samples()) {
    SCOPED_TRACE(sample.graph);
    const auto cpu = Must(Session::Create(sample.Parse(), Reference()));
    Inputs inputs;
    for (const Value* input : cpu->model().graph().inputs()) {
      Dims dims;
      for (const Axis& axis : *input->type.shape) dims.push_back(*axis.size);
      inputs[input->name] = RandomTensor(input->type.dtype, dims, random);
    }
    const DataSet data = WithResults(*cpu, inputs);
    // Fused kernels do not round between their nodes, as the CPU does.
    const double error = sample.type == "float16" ? 1e-2 : sample.type == "bfloat16" ? 5e-2 : 1e-4;
    for (const bool optimize : {false, true}) {
      SessionOptions options = GpuFirst();
      options.lowering.optimize = optimize;
      const auto gpu = Session::Create(sample.Parse(), options);
      EXPECT_OK(gpu);
      if (!gpu.ok()) continue;
      for (const Value* output : (*gpu)->model().graph().outputs()) {
        EXPECT_TRUE(IsDownload(*output->producer())) << output->name << " was made on the CPU";
      }
      for (int run = 0; run < 3; ++run) EXPECT_OK(RunAndCompare(**gpu, data, {error, error}));
    }
  }
}

}  // namespace
}  // namespace onnxopt
