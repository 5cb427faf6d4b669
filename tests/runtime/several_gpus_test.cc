// What a caller sees of a session over two GPUs: where tensors live, and requests in flight.
#include "tests/runtime/gpu_support.h"

namespace onnxopt {
namespace {

// The device, and whether copies go directly.
class SeveralGpusTest : public ::testing::TestWithParam<std::tuple<std::string, bool>> {
 protected:
  void SetUp() override {
    const auto& [device, is_direct] = GetParam();
    if (const auto why = device == "gpu" ? WhyNoGpu() : std::nullopt) GTEST_SKIP() << *why;
    options_ = GpuFirst(device == "gpu" ? "gpu:0,0" : device);
    options_.peer_copies = is_direct;
    options_.lowering.optimize = false;
    options_.lowering.pins = {Must(Pin::Parse("name:second=gpu:1"))};
  }

  // Computes -2x.
  std::unique_ptr<Session> Open() const {
    return Must(Session::Create(ModelFromGraph(R"(g (int32[65536] x) => (int32[65536] y) {
      [first] a = Add(x, x) [second] y = Neg(a)
    })"),
                                options_));
  }

  static Tensor Filled(int32_t number) {
    Tensor tensor = Must(Tensor::Allocate(DType::kInt32, {kSize}));
    std::fill_n(tensor.mutable_data<int32_t>(), kSize, number);
    return tensor;
  }

  static bool Holds(const Tensor& tensor, int32_t number) {
    return std::count(tensor.data<int32_t>(), tensor.data<int32_t>() + kSize, number) == kSize;
  }

  static constexpr int64_t kSize = 65536;
  SessionOptions options_;
};

INSTANTIATE_TEST_SUITE_P(Devices, SeveralGpusTest,
                         ::testing::Combine(::testing::Values("sim", "gpu", "emu:gfx942"),
                                            ::testing::Bool()),
                         [](const auto& info) {
                           return std::get<0>(info.param).substr(0, 3) +
                                  (std::get<1>(info.param) ? "_direct" : "_relayed");
                         });

TEST_P(SeveralGpusTest, RequestsInFlightKeepTheirOwnResults) {
  // The limit has room for one arena on each GPU, so that they take turns.
  for (const std::optional<int64_t> limit : {std::optional<int64_t>(), {3 * kSize * 4}}) {
    options_.lowering.gpu_memory = limit;
    const std::unique_ptr<Session> session = Open();
    for (int round = 0; round < 4; ++round) {
      std::vector<std::unique_ptr<PendingRun>> runs;
      for (int number = round; number < round + 5; ++number)
        runs.push_back(Must(session->RunAsync({{"x", Filled(number)}})));
      for (int index = 4; index >= 0; --index)
        EXPECT_TRUE(Holds(Must(runs[index]->Wait())[0].tensor, -2 * (round + index)));
    }
    EXPECT_LE(session->stats().gpu_arena_bytes, 2 * limit.value_or(INT32_MAX));
  }
}

TEST_P(SeveralGpusTest, InputsAndOutputsLiveOnTheGpuThatIsNamed) {
  options_.lowering.io = {Must(IoRule::Parse("*=gpu:1"))};
  const std::unique_ptr<Session> session = Open();
  Tensor tensor = Must(session->CopyTo(Filled(1), Space::kGpu, std::nullopt, /*gpu=*/1));
  for (int run = 0; run < 4; ++run) tensor = Must(session->Run({{"x", tensor}}))[0].tensor;
  EXPECT_TRUE(Holds(Must(session->CopyTo(tensor, Space::kHost)), 16));

  // One card that is opened twice has only one memory.
  if (session->device_name() != "sim") return;
  EXPECT_ERROR(session->Run({{"x", Must(session->CopyTo(Filled(1), Space::kGpu))}}), "GPU 1");
}

}  // namespace
}  // namespace onnxopt
