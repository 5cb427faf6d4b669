// The kernel samples are compiled for each architecture, which needs no GPU, and AMD's machine code
// is read.
#include <cstdio>
#include <map>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "ir/support/files.h"
#include "tests/runtime/gpu_support.h"

namespace onnxopt {
namespace {

struct CompileTarget {
  std::string architecture;
  std::map<std::string, std::string> instructions;  // By a sample's type.
};

const std::vector<CompileTarget>& CompileTargets() {
  static const std::vector<CompileTarget> kTargets = {
      {"gfx90a",
       {{"float16", "v_mfma_f32_16x16x16f16"},
        {"bfloat16", "v_mfma_f32_16x16x16bf16_1k"},
        {"float", "v_mfma_f32_16x16x4f32"}}},
      {"gfx942",
       {{"float16", "v_mfma_f32_16x16x16_f16"},
        {"bfloat16", "v_mfma_f32_16x16x16_bf16"},
        {"float", "v_mfma_f32_16x16x4_f32"},
        {"tf32", "v_mfma_f32_16x16x8_xf32"}}},
      {"gfx1100",
       {{"float16", "v_wmma_f32_16x16x16_f16"}, {"bfloat16", "v_wmma_f32_16x16x16_bf16"}}},
      {"gfx1201",
       {{"float16", "v_wmma_f32_16x16x16_f16"}, {"bfloat16", "v_wmma_f32_16x16x16_bf16"}}},
      {"sm_90", {}}};
  return kTargets;
}

std::string OutputOf(const std::string& command) {
  std::string output;
  FILE* pipe = popen(command.c_str(), "r");
  std::array<char, 1 << 16> buffer = {};
  while (const size_t count = fread(buffer.data(), 1, buffer.size(), pipe))
    output.append(buffer.data(), count);
  EXPECT_EQ(pclose(pipe), 0) << command;
  return output;
}

struct MachineCode {
  std::map<std::string, int, std::less<>> metadata;
  std::string assembly;
};

// Of all the modules in a cache, by kernel. Also gives their number.
std::map<std::string, MachineCode> ReadKernels(const std::filesystem::path& cache, int& modules) {
  std::map<std::string, MachineCode> kernels;
  const TemporaryFolder folder;
  const std::string module = std::filesystem::path(folder.path()) / "module";
  for (const auto& entry : std::filesystem::directory_iterator(cache)) {
    const std::string contents = Must(ReadFile(entry.path()));
    const size_t start = contents.find("\177ELF");
    if (start == std::string::npos) continue;
    ++modules;
    EXPECT_OK(WriteFileAtomically(module, contents.substr(start)));
    // A kernel's keys are sorted, and these two stand before and after those that matter.
    MachineCode code;
    std::string name;
    for (std::string_view line :
         absl::StrSplit(OutputOf("llvm-readelf-19 --notes " + module), '\n')) {
      const std::vector<std::string> words =
          absl::StrSplit(line, absl::ByAnyChar(" :"), absl::SkipEmpty());
      if (words.size() != 2) continue;
      if (words[0] == ".symbol") name = absl::StripSuffix(words[1], ".kd");
      if (int number = 0; absl::SimpleAtoi(words[1], &number)) code.metadata[words[0]] = number;
      if (words[0] == ".wavefront_size") kernels[name] = std::exchange(code, {});
    }
    for (std::string_view text : absl::StrSplit(OutputOf("llvm-objdump-19 -d " + module), "\n\n")) {
      const size_t begin = text.find('<') + 1;
      const auto found = kernels.find(std::string(text.substr(begin, text.find(">:") - begin)));
      if (found != kernels.end()) found->second.assembly = text;
    }
  }
  return kernels;
}

bool HasProduct(const KernelSample& sample) {
  return std::ranges::any_of(std::array{"MatMul(", "MatMulNBits", "Conv", "Attention"},
                             [&](const char* op) { return absl::StrContains(sample.graph, op); });
}

class GpuCompileTest : public ::testing::TestWithParam<int> {
 protected:
  void SetUp() override {
    const absl::Status status = OpenCompiler(target().architecture, {}).status();
    if (absl::IsUnavailable(status)) GTEST_SKIP() << status.message();
  }

  static const CompileTarget& target() { return CompileTargets()[GetParam()]; }

  // For AMD, checks what holds of every kernel, and returns them.
  static std::map<std::string, MachineCode> Compile(const std::vector<KernelSample>& samples,
                                                    bool tf32 = false, bool portable = false) {
    const TemporaryFolder cache;
    SessionOptions options = {.tf32 = tf32, .cache_directory = cache.path()};
    options.portable_kernels = portable;
    const std::unique_ptr<Device> compiler = Must(OpenCompiler(target().architecture, options));
    for (const KernelSample& sample : samples) {
      EXPECT_OK(RequireKernels(Must(sample.Parse()), sample.Options(options, true), *compiler))
          << sample.graph;
    }
    EXPECT_OK(compiler->FinishLoading());
    if (target().instructions.empty()) return {};
    int modules = 0;
    std::map<std::string, MachineCode> kernels = ReadKernels(cache.path(), modules);
    EXPECT_EQ(modules, 1) << "hipRTC takes one batch";
    for (const auto& [name, code] : kernels) {
      SCOPED_TRACE(name);
      // The emulated GPU checks what launches add to this.
      EXPECT_LE(code.metadata.at(".group_segment_fixed_size"), IsMatrixKernel(name) ? 0 : 64 << 10);
      if (!IsMatrixKernel(name) && !name.starts_with("ScalarAttention")) continue;
      for (const char* key :
           {".private_segment_fixed_size", ".sgpr_spill_count", ".vgpr_spill_count"}) {
        EXPECT_EQ(code.metadata.at(key), 0) << key;
      }
    }
    return kernels;
  }

  static bool IsMatrixKernel(std::string_view name) {
    return name.starts_with("MultiplyTiles") || name.starts_with("MatrixAttention");
  }
};

// Each graph is compiled for every architecture. To save time, its further types and operators take
// AMD's in turn.
TEST_P(GpuCompileTest, SamplesCompile) {
  std::vector<KernelSample> samples;
  int line = 0;
  int turn = 0;
  for (const KernelSample& sample : KernelSamples()) {
    // The next test has those.
    if (HasProduct(sample) &&
        (sample.type == "tf32" || target().instructions.contains(sample.type)))
      continue;
    const bool is_first = std::exchange(line, sample.line) != sample.line;
    if (is_first || turn++ % 4 == GetParam() || HasProduct(sample)) samples.push_back(sample);
  }
  Compile(samples);
}

TEST_P(GpuCompileTest, ProductsAndAttentionUseMatrixInstructions) {
  const auto samples_of = [](std::string_view type) {
    std::vector<KernelSample> samples = KernelSamples();
    std::erase_if(samples, [&](const KernelSample& sample) {
      return sample.type != type || !HasProduct(sample);
    });
    return samples;
  };
  if (target().instructions.empty()) Compile(samples_of("tf32"), /*tf32=*/true, /*portable=*/true);
  for (const auto& [type, instruction] : target().instructions) {
    SCOPED_TRACE(type);
    std::map<std::string, int> counts;
    for (const auto& [name, code] : Compile(samples_of(type), type == "tf32")) {
      if (!IsMatrixKernel(name)) continue;
      EXPECT_TRUE(absl::StrContains(code.assembly, instruction + " "))
          << name << " has no " << instruction;
      ++counts[name.substr(0, name.find('_'))];
    }
    EXPECT_GE(counts["MultiplyTiles"], 7);
    EXPECT_GE(counts["MatrixAttention"], 5);
  }
}

INSTANTIATE_TEST_SUITE_P(Architectures, GpuCompileTest,
                         ::testing::Range<int>(0, CompileTargets().size()), [](const auto& info) {
                           return CompileTargets()[info.param].architecture;
                         });

// hipRTC would crash on the first.
TEST(GpuCompilerTest, RefusesACardThatItDoesNotKnow) {
  int tried = 0;
  for (const char* architecture : {"gfx990", "sm_20"}) {
    const absl::Status status = OpenCompiler(architecture, {}).status();
    if (absl::IsUnavailable(status)) continue;
    EXPECT_TRUE(absl::IsFailedPrecondition(status));
    EXPECT_ERROR(status, absl::StrCat("cannot compile for ", architecture));
    ++tried;
  }
  if (tried == 0) GTEST_SKIP() << "no GPU toolkit was found";
}

TEST(GpuCompilerTest, TheCacheKnowsTheReleaseOfRocm) {
  const auto compiler = OpenCompiler("gfx942:sramecc+:xnack-", {});
  if (absl::IsUnavailable(compiler.status())) GTEST_SKIP() << compiler.status().message();
  ASSERT_OK(compiler);
  using ::testing::Pair;
  EXPECT_THAT((*compiler)->info().details,
              ::testing::IsSupersetOf(
                  {Pair("compiler", ::testing::ContainsRegex("HIP [67]\\.[0-9]+\\.[0-9]{5}")),
                   Pair("products", ::testing::ContainsRegex("float16 by Mfma"))}));
}

}  // namespace
}  // namespace onnxopt
