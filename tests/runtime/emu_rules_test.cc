// The emulated GPU enforces what AMD's runtime demands of streams, events and captures, and
// sessions keep to that.
#include <set>

#include "absl/strings/substitute.h"
#include "onnxopt/status.h"
#include "runtime/device/caching_allocator.h"
#include "runtime/device/streams.h"
#include "tests/runtime/gpu_support.h"

namespace onnxopt {
namespace {

constexpr char kEmulated[] = "emu:gfx942";

class EmuRulesTest : public ::testing::Test {
 protected:
  StreamHandle Stream(int index) const { return streams_->handle(index); }
  // Makes `later` wait for `earlier` directly.
  void Follow(int later, int earlier) { ASSERT_OK(streams_->Order(earlier, later)); }

  std::vector<std::string> notes_;
  std::shared_ptr<Device> device_ = Must(OpenDevice(GpuFirst(kEmulated), notes_));
  std::unique_ptr<Streams> streams_ = Must(Streams::Create(device_, {0, 0, 0}));
  EventHandle event_ = Must(device_->CreateEvent(/*timed=*/false));
};

TEST_F(EmuRulesTest, AnEventIsOfNoUseOnceItsStreamIsDestroyed) {
  ASSERT_OK(device_->Record(event_, Stream(0)));
  streams_ = nullptr;
  EXPECT_DEATH(device_->HostWait(event_).IgnoreError(), "stream has been destroyed");
}

TEST_F(EmuRulesTest, AQuestionAboutAnEventSpoilsItsStreamsCaptureForGood) {
  ASSERT_OK(device_->Record(event_, Stream(0)));
  ASSERT_OK(device_->HostWait(event_));
  ASSERT_OK(device_->BeginCapture(Stream(0)));
  EXPECT_FALSE(device_->IsDone(event_)) << "an error is no answer";
  EXPECT_ERROR(device_->EndCapture(Stream(0)), "capture has failed");
  EXPECT_ERROR(streams_->Drain(), "capturing");
}

TEST_F(EmuRulesTest, AnEventServesOneCapture) {
  const auto capture = [&] {
    ASSERT_OK(device_->BeginCapture(Stream(0)));
    ASSERT_OK(device_->Record(event_, Stream(0)));
    device_->DestroyReplay(Must(device_->EndCapture(Stream(0))));
  };
  capture();
  EXPECT_DEATH(capture(), "a second capture");
}

TEST_F(EmuRulesTest, SideStreamsOfACaptureMayWaitForEachOtherOnlyThroughTheFirst) {
  const auto capture = [&] {
    ASSERT_OK(device_->BeginCapture(Stream(0)));
    for (const auto& [later, earlier] : {std::pair(1, 0), {2, 0}, {2, 1}, {1, 2}, {0, 1}, {0, 2}})
      Follow(later, earlier);
    device_->DestroyReplay(Must(device_->EndCapture(Stream(0))));
  };
  EXPECT_DEATH(capture(), "waited for each other");
  streams_ = Must(Streams::Create(device_, {0, 0, 0}, 0, /*origin=*/0));
  capture();
}

TEST_F(EmuRulesTest, ABlockOutlivesTheCallersStreamThatItWasLentTo) {
  const auto allocator = std::make_shared<CachingAllocator>(device_, Space::kGpu, 2 << 20);
  Must(allocator->Allocate(2 << 20, nullptr))->LendTo(Stream(0));
  streams_ = nullptr;
  EXPECT_OK(allocator->Allocate(2 << 20, nullptr));
}

// Its sizes depend on data, so its memory comes from the allocator and is fenced by events.
TEST_F(EmuRulesTest, ASessionEndsWithItsAllocatorsEventsBeforeItsStreams) {
  auto session = Must(Session::Create(
      ModelFromGraph(
          "g (float[1] x, int64[1] n) => (float[1] y) { e = Expand(x, n) y = ReduceSum(e) }"),
      GpuFirst(kEmulated)));
  const auto y = Must(session->Run({{"x", Tensor::Of<float>(DType::kFloat32, {1}, {2})},
                                    {"n", Tensor::Of<int64_t>(DType::kInt64, {1}, {5})}}));
  EXPECT_EQ(y[0].tensor.data<float>()[0], 10);
  EXPECT_GT(session->stats().gpu_dynamic_bytes, 0);
}

// A copy that allocates, as a library may, which no capture survives.
class AllocatingCopy final : public Kernel {
 public:
  explicit AllocatingCopy(Device& device) : device_(device) {}

  absl::Status Run(KernelContext& context) const override {
    if (const auto data = device_.Allocate(Space::kGpu, 1); data.ok())
      device_.Free(Space::kGpu, *data);
    const Tensor& x = context.input(0);
    ASSIGN_OR_RETURN(Tensor * y, context.Output(0));
    return device_.Copy(y->mutable_data(), Space::kGpu, x.data(), Space::kGpu, x.byte_size(),
                        context.stream());
  }

 private:
  Device& device_;
};

TEST_F(EmuRulesTest, ASessionRunsOnAfterItsCaptureHasFailed) {
  SessionOptions options = GpuFirst(kEmulated);
  options.kernels.push_back(
      {.domain = "", .op = "Abs", .side = Side::kGpu, .create = [&](const Node&) {
         return std::make_unique<AllocatingCopy>(*device_);
       }});
  const auto session = Must(Session::Create(
      ModelFromGraph("g (float[1] x) => (float[1] y) { a = Neg(x) b = Abs(a) y = Add(b, b) }"),
      options));
  for (const float x : {1, 2, 3, 4}) {
    EXPECT_EQ(Must(session->Run({{"x", Tensor::Of<float>(DType::kFloat32, {1}, {x})}}))[0]
                  .tensor.data<float>()[0],
              -2 * x);
  }
  EXPECT_EQ(session->stats().replays, 0);
}

TEST_F(EmuRulesTest, ASessionReplaysBranchesThatCrossOnFourStreams) {
  std::string graph =
      "g (float[64,64] x) => (float[64,64] y) { a0 = Sin(x) b0 = Cos(x) c0 = Tanh(x) d0 = Erf(x)";
  for (int i = 0; i < 3; ++i) {
    absl::SubstituteAndAppend(
        &graph, " a$1 = Mul(a$0, b$0) b$1 = Add(b$0, c$0) c$1 = Sub(c$0, d$0) d$1 = Max(d$0, b$0)",
        i, i + 1);
  }
  graph += " y = Sum(a3, b3, c3, d3) }";
  SessionOptions options = GpuFirst(kEmulated);
  options.lowering.optimize = false;
  options.lowering.streams = 4;
  const auto cpu = Must(Session::Create(ModelFromGraph(graph), Reference()));
  const auto gpu = Must(Session::Create(ModelFromGraph(graph), options));
  std::set<int> streams;
  for (const Node& node : gpu->model().graph().nodes())
    streams.insert(node.plan.stream.value_or(0));
  ASSERT_TRUE(streams.contains(2));
  std::mt19937 random(1);
  for (int run = 0; run < 4; ++run) {
    ASSERT_OK(RunAndCompare(
        *gpu, WithResults(*cpu, {{"x", RandomTensor(DType::kFloat32, {64, 64}, random)}}), {}));
  }
  EXPECT_EQ(gpu->stats().replays, 3);
}

}  // namespace
}  // namespace onnxopt
