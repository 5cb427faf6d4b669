#include "onnxopt/io.h"

#include "ir/core/npy.h"
#include "ir/onnx/schemas.h"
#include "ir/support/files.h"
#include "tests/support/support.h"

namespace onnxopt {
namespace {

using namespace std::string_literals;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

template <typename T>
std::vector<T> Elements(const Tensor& tensor) {
  return {tensor.data<T>(), tensor.data<T>() + tensor.size()};
}

TEST(PlanMetadataTest, EveryFieldSurvives) {
  const auto model = ModelFromGraph(R"(g (float[n,4] x) => (float[n,4] y) <float[4] w = {1,2,3,4}> {
    a = Add(x, w)
    b = Clip(a, , w)
    y = Neg(b)
  })");
  model->plan = {Stage::kPlanned, "--streams=2", "AMD", {"a,b", "c"}, {{"x", {-1, 4}}, {"s", {}}},
                 {0, 512},        false,         0.1};
  Node& add = *ValueNamed(*model, "a").producer();
  Node& clip = *ValueNamed(*model, "b").producer();
  Node& neg = *ValueNamed(*model, "y").producer();
  clip.name = "#1, 100%41";
  add.plan = {"c", Side::kGpu, "why", {Access::kGpu, Access::kHost}, 1, {}};
  clip.plan = {"cpu", Side::kGpu, "", {Access::kGpu, Access::kShape, Access::kGpu}, 0, {&add}};
  neg.plan = {"cpu", Side::kHost, "pinned", {Access::kHost}, kHostStream, {&clip, &add}};
  model->graph().return_node().plan.reads = {Access::kGpu};
  ValueNamed(*model, "x").plan = {Side::kGpu, Layout::kRowMajor, nullptr, 64, 16};
  ValueNamed(*model, "w").plan.layout = Layout::kChannelsLast;
  clip.output()->plan = {Side::kGpu, Layout::kChannelsLast, add.output(), 0, std::nullopt};

  const TemporaryFolder folder;
  ASSERT_OK(SaveModel(*model, folder / "a.onnx"));
  const auto loaded = Must(LoadModel(folder / "a.onnx"));
  EXPECT_EQ(PrintModel(*loaded), PrintModel(*model));
  EXPECT_EQ(loaded->plan.options, "--streams=2");
  EXPECT_EQ(loaded->plan.estimated_us, 0.1);
  EXPECT_THAT(loaded->plan.targets, ElementsAre("a,b", "c"));
  EXPECT_EQ(ValueNamed(*loaded, "a").producer()->plan.reason, "why");
  EXPECT_TRUE(loaded->annotations.metadata.empty());
  ASSERT_OK(SaveModel(*loaded, folder / "b.onnx"));
  EXPECT_EQ(Must(ReadFile(folder / "a.onnx")), Must(ReadFile(folder / "b.onnx")));
}

TEST(SaveModelTest, ExternalDataOnRequestWritesTiedWeightsOnce) {
  const auto model = ModelFromGraph("g (float[1] x) => (float[1] y) { y = Neg(x) }");
  const Tensor weight = Tensor::Of(DType::kFloat32, {1024}, std::vector<float>(1024, 2));
  model->graph().AddInitializer("a", weight);
  model->graph().AddInitializer("b", weight.Reshaped({2, 512}));
  const TemporaryFolder folder;
  ASSERT_OK(SaveModel(*model, folder / "m.onnx", {.external_data = true}));
  EXPECT_EQ(std::filesystem::file_size(folder / "m.onnx.data"), 4096);
  const auto loaded = Must(LoadModel(folder / "m.onnx"));
  EXPECT_EQ(Elements<float>(*ValueNamed(*loaded, "b").constant()), Elements<float>(weight));
}

// A model whose one weight is 1024 times `value`.
std::unique_ptr<Model> FilledModel(float value) {
  auto model = ModelFromGraph("g (float[1] x) => (float[1] y) { y = Neg(x) }");
  model->graph().AddInitializer(
      "w", Tensor::Of(DType::kFloat32, {1024}, std::vector<float>(1024, value)));
  return model;
}

float FillOf(const std::string& path) {
  return ValueNamed(*Must(LoadModel(path)), "w").constant()->data<float>()[0];
}

TEST(SaveModelTest, SparesTheWeightsOfACopyAndSaysSo) {
  const TemporaryFolder folder;
  std::vector<std::string> warnings;
  ASSERT_OK(SaveModel(*FilledModel(1), folder / "m.onnx", {.external_data = true}, &warnings));
  std::filesystem::copy(folder / "m.onnx", folder / "copy.onnx");
  ASSERT_OK(SaveModel(*FilledModel(2), folder / "m.onnx", {.external_data = true}, &warnings));
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("m.onnx.1.data")));
  EXPECT_EQ(FillOf(folder / "copy.onnx"), 1);
  EXPECT_EQ(FillOf(folder / "m.onnx"), 2);
}

TEST(SaveModelTest, InPlaceDoesNotTrustAWeightFileThatWasReplacedMeanwhile) {
  const TemporaryFolder folder;
  ASSERT_OK(SaveModel(*FilledModel(1), folder / "m.onnx", {.external_data = true}));
  const auto first = Must(LoadModel(folder / "m.onnx"));
  ASSERT_OK(SaveModel(*FilledModel(2), folder / "m.onnx", {.external_data = true}));
  ASSERT_OK(SaveModel(*first, folder / "m.onnx"));
  EXPECT_EQ(FillOf(folder / "m.onnx"), 1);
}

TEST(ParseModelTest, RefusesEveryPrefixOfAModel) {
  const TemporaryFolder folder;
  ASSERT_OK(
      SaveModel(*ModelFromGraph("g (float[1] x) => (float[1] y) { y = Elu <alpha = 2.0> (x) }"),
                folder / "m.onnx"));
  const std::string bytes = Must(ReadFile(folder / "m.onnx"));
  EXPECT_OK(ParseModel(bytes));
  for (size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_FALSE(ParseModel(bytes.substr(0, size)).ok()) << size;
  }
}

TEST(VerifyModelTest, FindsWhatAPassCanBreak) {
  const auto model = ModelFromGraph(R"(g (float[1] x, bool c) => (float[1] y) {
    a = Neg(x)
    y = If(c) <then_branch = t () => (float[1] p) { k = Abs(x) p = Add(k, a) },
               else_branch = e () => (float[1] q) { q = Abs(a) }>
  })");
  const auto broken = [&](const auto& edit) {
    const auto copy = model->Clone();
    edit(*copy);
    return VerifyModel(*copy);
  };
  EXPECT_OK(VerifyModel(*model));
  EXPECT_ERROR(
      broken([](Model& m) { m.graph().MoveNode(*ValueNamed(m, "a").producer(), nullptr); }),
      "not defined at that point");
  EXPECT_ERROR(
      broken([](Model& m) { ValueNamed(m, "q").producer()->SetInput(0, &ValueNamed(m, "k")); }),
      "not defined at that point");
  EXPECT_ERROR(broken([](Model& m) { ValueNamed(m, "a").name = "x"; }), "written twice");
  EXPECT_ERROR(broken([](Model& m) { ValueNamed(m, "k").name = "a"; }), "hides");
  EXPECT_ERROR(broken([](Model& m) { m.plan.stage = Stage::kAssigned; }), "input slots");
}

TEST(DatumTest, ContainersSurvive) {
  const Tensor floats = Tensor::Of<float>(DType::kFloat32, {2}, {1, 2});
  Datum map(TypeKind::kMap, {floats});
  map.tensor = Tensor::Of<std::string>(DType::kString, {1}, {"key"});
  const Datum datum(TypeKind::kOptional, {Datum(TypeKind::kSequence, {map, map})});
  const TemporaryFolder folder;
  ASSERT_OK(SaveDatum(datum, "d", folder / "d.pb"));
  const Datum loaded = Must(LoadDatum(folder / "d.pb", TypeKind::kOptional));
  const Datum& second = loaded.items.at(0).items.at(1);
  EXPECT_THAT(Elements<std::string>(second.tensor), ElementsAre("key"));
  EXPECT_THAT(Elements<float>(second.items.at(0).tensor), ElementsAre(1, 2));
  ASSERT_OK(SaveDatum(floats, "t", folder / "t.pb"));
  EXPECT_ERROR(LoadDatum(folder / "t.pb", TypeKind::kSequence), "holds no sequence");
}

std::string Npy(const std::string& header, const std::string& elements) {
  return "\x93NUMPY\x01\x00"s + static_cast<char>(header.size()) + '\0' + header + elements;
}

TEST(NpyTest, ReadsEitherOrderAndUnicode) {
  const Tensor matrix = Must(DecodeNpy(Npy(
      "{'descr': '>i2', 'fortran_order': True, 'shape': (2, 3), }", "\0\1\0\4\0\2\0\5\0\3\0\6"s)));
  EXPECT_THAT(matrix.dims(), ElementsAre(2, 3));
  EXPECT_THAT(Elements<int16_t>(matrix), ElementsAre(1, 2, 3, 4, 5, 6));
  EXPECT_THAT(Elements<int16_t>(Must(DecodeNpy(Must(EncodeNpy(matrix))))),
              ElementsAre(1, 2, 3, 4, 5, 6));
  const Tensor text = Must(DecodeNpy(Npy("{'descr': '<U3', 'fortran_order': False, 'shape': (), }",
                                         "a\0\0\0\xac\x20\0\0\0\0\0\0"s)));
  EXPECT_THAT(Elements<std::string>(text), ElementsAre("a€"));
}

TEST(NpyTest, RefusesDamage) {
  EXPECT_ERROR(DecodeNpy("1,2,3"), "not a .npy file");
  EXPECT_ERROR(DecodeNpy(Npy("{'descr': '|O', 'shape': (1,), }", "")), "element type");
  EXPECT_ERROR(DecodeNpy(Npy("{'descr': '<f4', 'shape': (9999999999,), }", "1234")), "cut off");
  EXPECT_ERROR(DecodeNpy(Npy("{'descr': '<f4', }", "1234")), "no shape");
  for (const std::string& code : {"\0\xd8\0\0"s, "\0\0\x11\0"s, "\xff\xff\xff\xff"s}) {
    EXPECT_ERROR(DecodeNpy(Npy("{'descr': '<U1', 'shape': (), }", code)), "no Unicode character");
  }
  EXPECT_ERROR(EncodeNpy(Tensor::Of<std::string>(DType::kString, {1}, {"a\0"s})), "zero bytes");
}

TEST(SchemasTest, ExpandsWithAttributesAndDefaults) {
  const auto model =
      ModelFromGraph("g (float[2] x) => (float[2] y) { y = Selu <gamma = 3.0> (x) }", 21);
  const auto body = Must(ExpandFunctionOp(*ValueNamed(*model, "y").producer(),
                                          {Type::TensorOf(DType::kFloat32, {2})}));
  EXPECT_EQ(body->opset(), 21);
  EXPECT_THAT(PrintModel(*body),
              AllOf(HasSubstr("value_float=3.0"), HasSubstr("value_float=1.67")));
}

TEST(SchemasTest, InfersFromConstants) {
  const auto model =
      ModelFromGraph("g (float[2] x) => (float[?] y) <int64[1] k = {3}> { y = Tile(x, k) }");
  const auto types = Must(
      InferWithOnnx(*ValueNamed(*model, "y").producer(),
                    {Type::TensorOf(DType::kFloat32, {2}), Type::TensorOf(DType::kInt64, {1})}));
  EXPECT_EQ(types.at(0).ToString(), "float[6]");
  EXPECT_EQ(SinceVersion("", "Tile", 18), 13);
  EXPECT_EQ(SinceVersion("", "Gelu", 18), std::nullopt);
}

}  // namespace
}  // namespace onnxopt
