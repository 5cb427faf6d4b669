// Sessions on a real GPU and on the emulated one: races, replay, faults, streams and threads.
#include <nlohmann/json.hpp>
#include <thread>

#include "onnxopt/io.h"
#include "onnxopt/report.h"
#include "passes/planning/binding.h"
#include "runtime/session/open_device.h"
#include "tests/runtime/gpu_support.h"

namespace onnxopt {
namespace {

constexpr Tolerance kTolerance = {.relative = 1e-3, .absolute = 1e-4};

// Two branches, and a node between them that the tests pin to the CPU.
constexpr char kBranches[] = R"(g (float[N,64] x) => (float[N,64] y) {
  a = Softmax(x) b = Tanh(x) c = Erf(a) t = Transpose(b) m = MatMul(c, t) p = MatMul(m, x)
  y = Add(p, b)
})";

class GpuSessionTest : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (const auto why = GetParam() == "gpu" ? WhyNoGpu() : std::nullopt) GTEST_SKIP() << *why;
  }
};

INSTANTIATE_TEST_SUITE_P(Devices, GpuSessionTest, ::testing::Values("gpu", "emu:gfx942"),
                         [](const auto& info) {
                           return info.param == "gpu" ? "gpu_real" : "emu_gfx942";
                         });

// The data set's inputs with other floats. Integers stay, since they may be sizes or indices.
Inputs FreshInputs(Inputs inputs, std::mt19937& random) {
  for (auto& [name, datum] : inputs) {
    const Tensor like = datum.tensor;
    if (IsFloat(like.dtype()) || like.dtype() == DType::kBool) {
      datum = RandomTensor(like.dtype(), like.dims(), random);
    }
  }
  return inputs;
}

TEST_P(GpuSessionTest, EachCaseIsRightAThousandTimesOnFourStreams) {
  if (!SharedModels()) GTEST_SKIP() << "ONNXOPT_MODELS names no folder";
  std::mt19937 random(1);
  for (const std::filesystem::path& folder : FoldersIn(*SharedModels() / "cases")) {
    SCOPED_TRACE(folder.string());
    SessionOptions options = GpuFirst(GetParam());
    options.lowering.optimize = false;
    options.lowering.streams = 4;
    options.lowering.pins = PinsOf(folder);
    const auto cpu = Must(Session::Load(folder / "model.onnx", Reference()));
    const auto gpu = Must(Session::Load(folder / "model.onnx", options));
    const std::vector<DataSet> sets = LoadDataSets(folder, cpu->model());
    // The emulated GPU has one order of work.
    for (int run = 0; run < (GetParam() == "gpu" ? 1000 : 6); ++run) {
      const DataSet data = WithResults(*cpu, FreshInputs(sets[run % sets.size()].inputs, random));
      ASSERT_OK(RunAndCompare(*gpu, data, kTolerance)) << "run " << run;
    }
  }
}

TEST_P(GpuSessionTest, AStaticModelAllocatesWhatItsReportSays) {
  const auto model =
      ModelFromGraph(R"(g (float[96,64] x) => (float[96,64] y) <float[2] w = {1, 2}> {
    a = Softmax(x) s = ReduceSum(w) b = Mul(x, s) c = Erf(a) t = Transpose(b) m = MatMul(c, t)
    y = MatMul(m, x)
  })");
  SessionOptions options = GpuFirst(GetParam());
  options.lowering.optimize = false;
  options.lowering.streams = 4;
  options.lowering.pins = {Must(Pin::Parse("op:Erf=cpu")), Must(Pin::Parse("op:ReduceSum=gpu"))};
  const auto gpu = Must(Session::Create(model->Clone(), options));
  std::mt19937 random(1);
  for (int run = 0; run < 3; ++run) {
    ASSERT_OK(gpu->Run({{"x", RandomTensor(DType::kFloat32, {96, 64}, random)}}));
  }
  options.lowering.targets = gpu->model().plan.targets;
  PassContext context(options.lowering);
  const auto memory = nlohmann::json::parse(Must(JsonReport(gpu->model(), context)))["memory"];
  const SessionStats stats = gpu->stats();
  EXPECT_GT(stats.gpu_arena_bytes, 0);
  EXPECT_EQ(stats.gpu_arena_bytes, memory["gpu"]["arena_bytes"].get<int64_t>() +
                                       memory["gpu"]["workspace_bytes"].get<int64_t>());
  // The report counts a weight's own bytes, and the runtime pads each weight to the alignment.
  EXPECT_EQ(memory["gpu"]["weight_bytes"].get<int64_t>(), 8);
  EXPECT_EQ(stats.gpu_weight_bytes, kArenaAlignment);
  EXPECT_EQ(stats.pinned_arena_bytes, memory["pinned"]["arena_bytes"].get<int64_t>());
  EXPECT_EQ(stats.host_arena_bytes, memory["host"]["arena_bytes"].get<int64_t>());
}

TEST_P(GpuSessionTest, ThreadsShareASessionWhileItCapturesAndGrows) {
  const auto cpu = Must(Session::Create(ModelFromGraph(kBranches), Reference()));
  for (const char* pin : {"op:Erf=gpu", "op:Erf=cpu"}) {
    SessionOptions options = GpuFirst(GetParam());
    options.lowering.streams = 2;
    options.lowering.pins = {Must(Pin::Parse(pin))};
    const auto gpu = Must(Session::Create(ModelFromGraph(kBranches), options));
    std::vector<std::jthread> threads;
    threads.reserve(8);
    for (int seed = 0; seed < 8; ++seed) {
      threads.emplace_back([&, seed] {
        std::mt19937 random(seed);
        for (int run = 0; run < 60; ++run) {
          const int64_t rows = 8 * ((seed + run / 5) % 6);
          const DataSet data =
              WithResults(*cpu, {{"x", RandomTensor(DType::kFloat32, {rows, 64}, random)}});
          ASSERT_OK(RunAndCompare(*gpu, data, kTolerance));
        }
      });
    }
    threads.clear();
    EXPECT_GT(gpu->stats().replays, 0);
  }
}

TEST_P(GpuSessionTest, RunAsyncIsOrderedAgainstTheCallersStream) {
  // Large enough that a run which did not wait would read its input before the upload ends.
  const Dims dims = {1 << 20};
  SessionOptions options = GpuFirst(GetParam());
  options.lowering.io = {Must(IoRule::Parse("*=gpu"))};
  const auto gpu = Must(
      Session::Create(ModelFromGraph("g (int32[N] x) => (int32[N] y) { y = Neg(x) }"), options));
  std::vector<std::string> notes;
  const std::shared_ptr<Device> device = Must(OpenDevice(options, notes));
  StreamHandle stream = Must(device->CreateStream());
  EventHandle done = Must(device->CreateEvent(/*timed=*/false));
  const auto allocate = [&](Space space) {
    return Must(gpu->Allocate(DType::kInt32, dims, space));
  };
  const auto copy = [&](Tensor& to, const Tensor& from) {
    return device->Copy(to.mutable_data(), to.space(), from.data(), from.space(), to.byte_size(),
                        stream);
  };
  Tensor source = allocate(Space::kPinned), x = allocate(Space::kGpu);
  Tensor y = allocate(Space::kGpu), result = allocate(Space::kPinned);
  for (int run = 1; run <= 10; ++run) {
    std::fill_n(source.mutable_data<int32_t>(), dims[0], run);
    ASSERT_OK(copy(x, source));
    const auto pending = Must(gpu->RunAsync({{"x", x}}, {{"y", y}}, stream));
    ASSERT_OK(copy(result, y));
    ASSERT_OK(device->Record(done, stream));
    ASSERT_OK(device->HostWait(done));
    EXPECT_EQ(std::count(result.data<int32_t>(), result.data<int32_t>() + dims[0], -run), dims[0]);
    ASSERT_OK(pending->Wait());
  }
  EXPECT_ERROR(gpu->Run({{"x", Must(source.Clone())}}), "--io");
  device->DestroyEvent(done);
  device->DestroyStream(stream);
}

TEST_P(GpuSessionTest, AnIndexOutOfRangeFailsOnlyItsOwnRun) {
  for (const char* node : {"Gather(x, i)", "GatherElements(x, i)", "ScatterElements(x, i, u)"}) {
    const auto gpu = Must(Session::Create(
        ModelFromGraph(absl::StrCat(
            "g (float[3] x, int64[1] i, float[1] u) => (y) { [pick] y = ", node, " }")),
        GpuFirst(GetParam())));
    const auto run = [&](int64_t index) {
      return gpu->Run({{"x", Tensor::Of<float>(DType::kFloat32, {3}, {1, 2, 3})},
                       {"i", Tensor::Of<int64_t>(DType::kInt64, {1}, {index})},
                       {"u", Tensor::Of<float>(DType::kFloat32, {1}, {1})}});
    };
    for (const int64_t index : {int64_t{3}, int64_t{-4}, INT64_MAX, INT64_MIN}) {
      EXPECT_ERROR(run(index), "'pick'");
      EXPECT_EQ(Must(run(-3))[0].tensor.data<float>()[0], 1);
    }
  }
}

TEST_P(GpuSessionTest, WorksAfterMemoryRanOut) {
  const auto gpu =
      Must(Session::Create(ModelFromGraph(R"(g (float[1] x, int64[1] n) => (float[1] y) {
    wide = Expand(x, n) y = ReduceSum(wide)
  })"),
                           GpuFirst(GetParam())));
  const auto run = [&](int64_t count) {
    return gpu->Run({{"x", Tensor::Of<float>(DType::kFloat32, {1}, {2})},
                     {"n", Tensor::Of<int64_t>(DType::kInt64, {1}, {count})}});
  };
  EXPECT_TRUE(absl::IsResourceExhausted(run(int64_t{1} << 40).status()));
  EXPECT_EQ(Must(run(5))[0].tensor.data<float>()[0], 10);
  EXPECT_EQ(Must(run(0))[0].tensor.data<float>()[0], 0);
}

}  // namespace
}  // namespace onnxopt
