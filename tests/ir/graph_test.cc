#include "onnxopt/graph.h"

#include "ir/support/text.h"
#include "onnxopt/edit.h"
#include "onnxopt/io.h"
#include "tests/support/support.h"

namespace onnxopt {
namespace {

using ::testing::ElementsAre;

constexpr char kNested[] = R"(g (bool c, float[2] x, float[2] unread) => (float[2] y) {
  [outer] a = Neg(x)
  [choice] y = If<then_branch = t () => (float[2] p) { [twice] p = Add(a, a) },
                  else_branch = e () => (float[2] q) { b = Neg(x)  q = Mul(b, a) }>(c)
})";

TEST(GraphTest, ANestedReadIsAUseAndACapture) {
  const auto model = ModelFromGraph(kNested);
  Value& a = ValueNamed(*model, "a");
  EXPECT_EQ(a.uses().size(), 3);
  EXPECT_THAT(NodeNamed(*model, "choice").Captures(), ElementsAre(&a, &ValueNamed(*model, "x")));
}

TEST(GraphTest, ErasingANodeDropsTheUsesInsideIt) {
  const auto model = ModelFromGraph(kNested);
  Value& a = ValueNamed(*model, "a");
  ValueNamed(*model, "y").ReplaceAllUsesWith(a);
  model->graph().EraseNode(NodeNamed(*model, "choice"));
  EXPECT_EQ(a.uses().size(), 1);
  EXPECT_TRUE(a.is_output());
  EXPECT_OK(VerifyModel(*model));
}

TEST(GraphTest, RemovingASlotShiftsTheUsesAfterIt) {
  const auto model =
      ModelFromGraph("g (float[2] a, float[2] b) => (float[2] y) { [s] y = Sum(a, b, a) }");
  Node& sum = NodeNamed(*model, "s");
  sum.RemoveInput(0);
  EXPECT_THAT(sum.inputs(), ElementsAre(&ValueNamed(*model, "b"), &ValueNamed(*model, "a")));
  EXPECT_EQ(ValueNamed(*model, "a").uses()[0].slot, 1);
  EXPECT_OK(VerifyModel(*model));
}

TEST(GraphTest, ACloneIsEqualAndSeparate) {
  auto model = ModelFromGraph(kNested);
  const std::string text = PrintModel(*model);
  const auto copy = model->Clone();
  model = nullptr;
  EXPECT_EQ(PrintModel(*copy), text);
  EXPECT_OK(VerifyModel(*copy));
}

TEST(NamerTest, AvoidsNamesInEveryScope) {
  const auto model = ModelFromGraph(kNested);
  Namer namer(model->graph());
  EXPECT_EQ(namer.ValueName("b"), "b_1");
  EXPECT_EQ(namer.ValueName("b"), "b_2");
  EXPECT_EQ(namer.NodeName("b"), "b");
}

TEST(TypeTest, SizesArePackedAndNeverOverflow) {
  EXPECT_EQ(ByteSize(DType::kInt4, {3}), 2);
  EXPECT_EQ(ByteSize(DType::kFloat32, {INT64_MAX, INT64_MAX, 0}), 0);
  EXPECT_EQ(ByteSize(DType::kFloat32, {int64_t{1} << 62}), std::nullopt);
  EXPECT_EQ(ElementCount({2, -1}), std::nullopt);
}

TEST(TextTest, GlobsMatchWholeNames) {
  EXPECT_TRUE(GlobMatches("/layer.?/*Mul", "/layer.1/attn/MatMul"));
  EXPECT_TRUE(GlobMatches("a[0]*", "a[0]"));
  EXPECT_FALSE(GlobMatches("*Mul", "MatMul_1"));
}

TEST(TextTest, PrintableKeepsTextAndEscapesTheRest) {
  EXPECT_EQ(Printable("größe"), "größe");
  EXPECT_EQ(Printable("a\x1b[2J\xff\xc2\x9b"), R"(a\x1b[2J\xff\xc2\x9b)");
}

}  // namespace
}  // namespace onnxopt
