// What the public API offers a program that runs sessions inside another runtime.
#include <fstream>

#include "onnxopt/driver.h"
#include "onnxopt/session.h"
#include "onnxopt/weights.h"
#include "tests/support/support.h"

namespace onnxopt {
namespace {

Tensor AsFloats(Tensor bytes, absl::Span<const int64_t> dims) {
  return Tensor(DType::kFloat32, dims, bytes.mutable_data(), bytes.space(), bytes.owner());
}

TEST(HostedSessionTest, TwoSessionsHandOnAValueInAChannelsOrder) {
  for (const uint64_t seed : {0, 1, 5}) {
    SessionOptions options{.device = "sim", .seed = seed};
    ASSERT_OK(SetOption("io", "*=gpu", options));
    options.accelerator = Must(Accelerator::Open(options));
    const auto open = [&](std::string_view graph) {
      return Must(Session::Create(ModelFromGraph(graph), options));
    };
    const auto first = open("g (float[n] x) => (float[?] y) { y = Concat<axis = 0>(x, x) }");
    const auto second = open("g (float[n] x) => (float[n] y) { y = Neg(x) }");
    const auto channel = Must(options.accelerator->CreateChannel());

    Tensor value = AsFloats(Must(channel->Allocate(8)), {2});
    EXPECT_EQ(options.accelerator->SpaceOf(value.data()), Space::kGpu);
    ASSERT_OK(channel->Copy(Tensor::Of<float>(DType::kFloat32, {2}, {1, 2}), value));
    const OutputMemory memory = [&](int /*output*/, DType dtype, absl::Span<const int64_t> dims) {
      return value = AsFloats(Must(channel->Allocate(*ByteSize(dtype, dims))), dims);
    };
    const auto one = Must(first->RunAsyncInto({{"x", value}}, memory, channel->stream()));
    const auto two = Must(second->RunAsyncInto({{"x", value}}, memory, channel->stream()));

    std::vector<float> result(4);
    EXPECT_ERROR(channel->Copy(value, Tensor(DType::kFloat32, {3}, result.data())),
                 "differ in size");
    ASSERT_OK(channel->Copy(value, Tensor(DType::kFloat32, {4}, result.data())));
    ASSERT_OK(channel->Wait());
    EXPECT_THAT(result, testing::ElementsAre(-1, -2, -1, -2));
    EXPECT_OK(one->Wait());
    EXPECT_OK(two->Wait());
  }
}

TEST(HostedSessionTest, MemoryForAnOutputIsChecked) {
  const auto session = Must(Session::Create(
      ModelFromGraph("g (float[2] x) => (float[2] y) { y = Neg(x) }"), {.device = "sim"}));
  const Tensor x = Tensor::Of<float>(DType::kFloat32, {2}, {1, 2});
  const auto run = [&](const absl::StatusOr<std::optional<Tensor>>& answer) {
    return session->RunAsyncInto({{"x", x}}, [&](auto...) { return answer; });
  };
  EXPECT_ERROR(run(x), "shares memory with input 'x'");
  EXPECT_ERROR(run(Must(Tensor::Allocate(DType::kFloat32, {3}))), "but its memory is float[3]");
  EXPECT_ERROR(run(absl::ResourceExhaustedError("none left")), "none left");
  EXPECT_EQ(Must(Must(run(std::nullopt))->Wait())[0].tensor.data<float>()[1], -2);
}

TEST(FindUnrunnableTest, NamesEachNodeAndGoesOn) {
  const auto model = ModelFromGraph(R"(g (bool c, float[2] x) => (float[2] y) <float[2] a> {
    [foreign] a = my.Op(x)
    b = Neg(a)
    [holder] y = If(c) <then_branch = t () => (float[2] p) { [inner] p = my.Other(b) },
                        else_branch = e () => (float[2] q) { q = Abs(b) }>
  })");
  const std::map<const Node*, absl::Status> causes = FindUnrunnable(*model);
  ASSERT_EQ(causes.size(), 2);
  EXPECT_ERROR(causes.at(&NodeNamed(*model, "foreign")), "no kernel for my::Op");
  EXPECT_ERROR(causes.at(&NodeNamed(*model, "holder")), "node 'inner'");
  const std::vector<CustomKernel> kernels = {{"my", "Op"}, {"my", "Other"}};
  EXPECT_TRUE(FindUnrunnable(*model, kernels).empty());
}

TEST(SetOptionTest, TakesEachKindOfFlag) {
  SessionOptions options;
  for (const auto& [name, value] : std::map<std::string, std::string>{{"max_dim", "n=8"},
                                                                      {"tf32", "True"},
                                                                      {"reuse", "0"},
                                                                      {"no-tensor-cores", "false"},
                                                                      {"O", "0"},
                                                                      {"cache-dir", ""}}) {
    EXPECT_OK(SetOption(name, value, options));
  }
  EXPECT_EQ(options.lowering.max_dims.at("n"), 8);
  EXPECT_TRUE(options.tf32 && options.tensor_cores);
  EXPECT_FALSE(options.lowering.reuse || options.lowering.optimize);
  EXPECT_EQ(options.cache_directory, "");
  for (const char* name : {"", "-", "h", "version", "repeat", "streams=2"})
    EXPECT_ERROR(SetOption(name, "1", options), "unknown option");
}

TEST(WeightFileTest, AWeightMustLieInsideIt) {
  const TemporaryFolder folder;
  std::ofstream(folder / "weights") << "abcdef";
  const Tensor file = Must(MapWeightFile(folder / "weights"));
  EXPECT_EQ(Must(WeightIn(file, 2, DType::kUint8, {4})).data<char>()[3], 'f');
  for (const int64_t offset : {-1, 3, 7})
    EXPECT_ERROR(WeightIn(file, offset, DType::kUint8, {4}), "holds no uint8[4]");
  EXPECT_ERROR(MapWeightFile(folder / "absent"), "absent");
}

}  // namespace
}  // namespace onnxopt
