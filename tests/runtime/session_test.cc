#include "onnxopt/session.h"

#include <cmath>
#include <thread>

#include "onnxopt/io.h"
#include "runtime/session/compare.h"
#include "tests/support/support.h"

namespace onnxopt {
namespace {

using ::testing::ElementsAre;

// With Abs on the CPU, it has GPU work on both sides of host work.
constexpr char kMixed[] = R"(g (float[n] x) => (float[n] y) <float one = {1}> {
  a = Neg(x)
  b = Add(a, one)
  c = Mul(b, b)
  d = Abs(c)
  e = Add(d, one)
  f = Mul(e, e)
  y = Sub(f, a)
})";

float Mixed(float x) { return std::pow((1 - x) * (1 - x) + 1, 2.0F) + x; }

Tensor Floats(std::vector<float> values) {
  const Dims dims = {std::ssize(values)};
  return Tensor::Of(DType::kFloat32, dims, std::move(values));
}

Tensor Integer(int64_t value) { return Tensor::Of<int64_t>(DType::kInt64, {}, {value}); }

std::vector<float> ValuesOf(const Datum& datum) {
  return {datum.tensor.data<float>(), datum.tensor.data<float>() + datum.tensor.size()};
}

SessionOptions On(const std::string& device, uint64_t seed = 0) {
  SessionOptions options{.device = device, .seed = seed};
  options.lowering.placement = Placement::kGpuFirst;
  options.lowering.optimize = false;
  options.lowering.pins = {Must(Pin::Parse("op:Abs=cpu"))};
  options.lowering.streams = 2;
  return options;
}

std::unique_ptr<Session> Open(std::string_view graph, const SessionOptions& options) {
  return Must(Session::Create(ModelFromGraph(graph), options));
}

class SessionTest : public testing::TestWithParam<std::pair<const char*, int>> {
 protected:
  static SessionOptions Options() { return On(GetParam().first, GetParam().second); }
};

INSTANTIATE_TEST_SUITE_P(Devices, SessionTest,
                         testing::Values(std::pair("cpu", 0), std::pair("sim", 0),
                                         std::pair("sim", 1), std::pair("sim", 5)));

TEST_P(SessionTest, EveryRunReadsItsOwnInputsAndKeepsItsOwnOutputs) {
  const auto session = Open(kMixed, Options());
  std::vector<Datum> outputs;
  for (const float x : {1, 2, 3, 4}) outputs.push_back(Must(session->Run({{"x", Floats({x})}}))[0]);
  for (const float x : {1, 2, 3, 4}) EXPECT_THAT(ValuesOf(outputs[x - 1]), ElementsAre(Mixed(x)));
}

TEST_P(SessionTest, ManyThreadsRunChangingShapesAtOnce) {
  SessionOptions options = Options();
  options.max_bindings = 3;
  options.threads = 1;
  const auto session = Open(kMixed, options);
  std::vector<std::jthread> threads;
  for (const float x : {1, 2, 3, 4}) {
    threads.emplace_back([&session, x] {
      for (size_t run = 0; run < 60; ++run) {
        const size_t size = run / 4 % 5;
        const auto outputs = Must(session->Run({{"x", Floats(std::vector(size, x))}}));
        EXPECT_EQ(ValuesOf(outputs[0]), std::vector(size, Mixed(x)));
      }
    });
  }
  threads.clear();
  EXPECT_EQ(session->stats().runs, 240);
  // Only a device that runs plans lets shapes share a range.
  EXPECT_GE(session->stats().bindings, Options().device == "cpu" ? 3 : 1);
  EXPECT_LE(session->stats().bindings, 3);
}

TEST_P(SessionTest, AWrongInputIsNamedWithWhatWasExpected) {
  const auto session = Open(kMixed, Options());
  EXPECT_ERROR(session->Run({}), "input 'x' is missing; the model expects float[n]");
  EXPECT_ERROR(session->Run({{"x", Integer(1)}}), "is int64[], but the model expects float[n]");
  EXPECT_ERROR(session->Run({{"X", Floats({1})}}), "no input 'X'; did you mean 'x'?");
}

TEST_P(SessionTest, WorksAgainAfterAnIndexOutOfRange) {
  const auto session =
      Open("g (float[n] x, int64 i) => (float y) { [pick] y = Gather(x, i) }", Options());
  for (int round = 0; round < 3; ++round) {
    EXPECT_ERROR(session->Run({{"x", Floats({5, 6})}, {"i", Integer(2)}}), "node 'pick'");
    EXPECT_THAT(ValuesOf(Must(session->Run({{"x", Floats({5, 6})}, {"i", Integer(1)}}))[0]),
                ElementsAre(6));
  }
}

TEST_P(SessionTest, ReportsEveryMissingKernelWhenItLoads) {
  const auto session =
      Session::Create(Must(ParseModel(R"(<ir_version: 10, opset_import: ["" : 18, "my" : 1]>
          g (float[2] x) => (float[2] y) { a = my.First(x)  y = my.Second(a) })")),
                      Options());
  EXPECT_ERROR(session, "my::First");
  EXPECT_ERROR(session, "my::Second");
}

TEST_P(SessionTest, AnInitializerThatIsAnInputCanBeOverriddenForOneRun) {
  const auto session = Open(R"(g (float[2] x, float[2] w = {10, 20}) => (float[2] y) {
    a = Add(x, w)
    b = Abs(w)
    y = Add(a, b)
  })",
                            Options());
  const Tensor x = Floats({1, 2});
  for (int round = 0; round < 3; ++round) {
    EXPECT_THAT(ValuesOf(Must(session->Run({{"x", x}}))[0]), ElementsAre(21, 42));
    EXPECT_THAT(ValuesOf(Must(session->Run({{"x", x}, {"w", Floats({-1, 1})}}))[0]),
                ElementsAre(1, 4));
  }
}

TEST_P(SessionTest, AnOutputThatFollowsFromSizesIsTheCallersToChange) {
  const auto session = Open("g (float[n] x) => (int64[1] y) { y = Shape(x) }", Options());
  for (int round = 0; round < 3; ++round) {
    Datum y = Must(session->Run({{"x", Floats({1, 2, 3})}}))[0];
    EXPECT_EQ(std::exchange(*y.tensor.mutable_data<int64_t>(), -1), 3);
  }
}

TEST_P(SessionTest, ScansAlongAnyAxisInEitherDirection) {
  const auto session = Open(R"(g (float[2] start, float[2, n] x) => (float[2] sum, float[2, n] y) {
    sum, y = Scan<num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
                  scan_output_axes = [-1], body = step (float[2] s, float[2] item) =>
                  (float[2] next, float[2] out) { next = Add(s, item)  out = Neg(next) }>(start, x)
  })",
                            Options());
  const auto outputs = Must(session->Run(
      {{"start", Floats({0, 100})}, {"x", Floats({1, 2, 3, 4, 5, 6}).Reshaped({2, 3})}}));
  EXPECT_THAT(ValuesOf(outputs[0]), ElementsAre(6, 115));
  EXPECT_THAT(ValuesOf(outputs[1]), ElementsAre(-3, -5, -6, -106, -111, -115));
}

TEST_P(SessionTest, ALoopOfNoTripsGivesItsInitialValuesAndEmptyScans) {
  const auto session = Open(R"(g (int64 n, float[2] x) => (float[?] last, float[?, 2] all) {
    last, all = Loop<body = step (int64 i, bool c, float[?] v) => (bool go, float[?] w, float[2] s) {
      go = Identity(c)
      w = Concat<axis = 0>(v, x)
      s = Neg(x)
    }>(n, , x)
  })",
                            Options());
  const auto none = Must(session->Run({{"n", Integer(0)}, {"x", Floats({1, 2})}}));
  EXPECT_THAT(ValuesOf(none[0]), ElementsAre(1, 2));
  EXPECT_THAT(none[1].tensor.dims(), ElementsAre(0, 2));
  const auto two = Must(session->Run({{"n", Integer(2)}, {"x", Floats({1, 2})}}));
  EXPECT_THAT(ValuesOf(two[0]), ElementsAre(1, 2, 1, 2, 1, 2));
  EXPECT_THAT(ValuesOf(two[1]), ElementsAre(-1, -2, -1, -2));
}

TEST_P(SessionTest, OutputsOutliveTheSession) {
  const Datum y = Must(Open(kMixed, Options())->Run({{"x", Floats({2})}}))[0];
  EXPECT_THAT(ValuesOf(y), ElementsAre(Mixed(2)));
}

TEST(SimSessionTest, ReplaysSegmentsAroundHostWorkFromTheSecondRun) {
  const auto session = Open(kMixed, On("sim"));
  for (int run = 0; run < 4; ++run) ASSERT_OK(session->Run({{"x", Floats({1})}}));
  EXPECT_EQ(session->stats().replays, 3);
}

TEST(SimSessionTest, PinnedMemoryOfTheCallersIsReadAndWrittenDirectly) {
  const auto session = Open(kMixed, On("sim"));
  std::vector<Tensor> xs;
  std::vector<Tensor> ys;
  for (int buffer = 0; buffer < 2; ++buffer) {
    xs.push_back(Must(session->Allocate(DType::kFloat32, {1}, Space::kPinned)));
    ys.push_back(Must(session->Allocate(DType::kFloat32, {1}, Space::kPinned)));
  }
  for (int run = 0; run < 8; ++run) {
    *xs[run % 2].mutable_data<float>() = static_cast<float>(run);
    ASSERT_OK(Must(session->RunAsync({{"x", xs[run % 2]}}, {{"y", ys[run % 2]}}))->Wait());
    EXPECT_THAT(ValuesOf(ys[run % 2]), ElementsAre(Mixed(run)));
  }
  EXPECT_EQ(session->stats().replays, 6);
  EXPECT_ERROR(session->RunAsync({{"x", xs[0]}}, {{"y", xs[0]}}), "inputs are never written");
}

TEST(SimSessionTest, RunsInFlightHaveArenasOfTheirOwn) {
  const auto session = Open(kMixed, On("sim"));
  const auto first = Must(session->RunAsync({{"x", Floats({1})}}));
  const auto second = Must(session->RunAsync({{"x", Floats({2})}}));
  EXPECT_THAT(ValuesOf(Must(second->Wait())[0]), ElementsAre(Mixed(2)));
  EXPECT_THAT(ValuesOf(Must(first->Wait())[0]), ElementsAre(Mixed(1)));
  EXPECT_ERROR(first->Wait(), "has been waited for");
}

TEST(SimSessionTest, AnOutputOnTheGpuFeedsTheNextRun) {
  SessionOptions options = On("sim");
  options.lowering.io = {Must(IoRule::Parse("*=gpu"))};
  const auto session =
      Open("g (float[n] x) => (float[m] y) { y = Concat<axis = 0>(x, x) }", options);
  EXPECT_ERROR(session->Run({{"x", Floats({1})}}), "--io 'x=cpu'");
  Tensor cache = Must(session->CopyTo(Floats({7}), Space::kGpu));
  for (int run = 0; run < 2; ++run) cache = Must(session->Run({{"x", cache}}))[0].tensor;
  EXPECT_EQ(cache.space(), Space::kGpu);
  EXPECT_THAT(ValuesOf(Must(session->CopyTo(cache, Space::kHost))), ElementsAre(7, 7, 7, 7));

  const auto on_host = Open(kMixed, On("sim"));
  EXPECT_ERROR(on_host->Run({{"x", Must(on_host->CopyTo(Floats({1}), Space::kGpu))}}),
               "--io 'x=gpu'");
}

TEST(SimSessionTest, WorksAgainAfterRunningOutOfMemory) {
  SessionOptions options = On("sim");
  options.gpu_memory_limit = 1 << 16;
  const auto session = Open(kMixed, options);
  for (int round = 0; round < 3; ++round) {
    EXPECT_THAT(ValuesOf(Must(session->Run({{"x", Floats({3})}}))[0]), ElementsAre(Mixed(3)));
    EXPECT_TRUE(absl::IsResourceExhausted(
        session->Run({{"x", Floats(std::vector<float>(1 << 16))}}).status()));
  }
}

TEST(SimSessionTest, MemoryStaysFlatOverChangingShapes) {
  const auto session = Open(kMixed, On("sim"));
  const auto sweep = [&] {
    for (size_t size = 1; size < 200; ++size) {
      EXPECT_OK(session->Run({{"x", Floats(std::vector<float>(size * 7))}}));
    }
    const SessionStats stats = session->stats();
    return std::tuple(stats.bindings, stats.gpu_arena_bytes, stats.pinned_arena_bytes,
                      stats.gpu_dynamic_bytes);
  };
  sweep();
  EXPECT_EQ(sweep(), sweep());
  EXPECT_EQ(session->stats().bindings, 1) << "one range serves all these sizes";
}

TEST(CustomKernelTest, ReplacesABuiltInKernelAndSurvivesAnException) {
  struct Throws : Kernel {
    absl::Status Run(KernelContext& /*context*/) const override { throw std::range_error("mine"); }
  };
  for (const char* device : {"cpu", "sim"}) {
    SessionOptions options = On(device);
    options.kernels = {
        {"", "Neg", Side::kHost, [](const Node& /*node*/) { return std::make_unique<Throws>(); }}};
    EXPECT_ERROR(Open(kMixed, options)->Run({{"x", Floats({1})}}), "(Neg): mine");
  }
}

TEST(DifferenceTest, UsesTheToleranceForRealsAlone) {
  EXPECT_EQ(Difference(Floats({1000.5, NAN}), Floats({1000, NAN}), {}), std::nullopt);
  EXPECT_EQ(Difference(Floats({1, NAN}), Floats({1, 2}), {}),
            "1 of 2 elements differ; element 1 is nan, not 2");
  EXPECT_NE(Difference(Integer(100001), Integer(100000), {}), std::nullopt);
  EXPECT_EQ(Difference(Floats({1}), Floats({1, 1}), {}), "it is float[1], not float[2]");
}

}  // namespace
}  // namespace onnxopt
