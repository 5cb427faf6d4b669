#include "onnxopt/io.h"
#include "onnxopt/pass.h"
#include "tests/support/support.h"

namespace onnxopt {
namespace {

constexpr char kChain[] =
    "g (float[n] x) => (float[n] y) { [first] a = Neg(x)  [second] y = Neg(a) }";

struct Probe : Pass {
  Info info() const override { return {"probe", "For tests"}; }
  std::vector<PassOption> options() override {
    return {{"count", &count, ""}, {"scramble", &scramble, ""}};
  }
  absl::Status Run(Model& model, PassContext& context) const override {
    context.Count("seen", count);
    if (scramble) model.graph().MoveNode(NodeNamed(model, "first"), nullptr);
    return absl::OkStatus();
  }

  int64_t count = 1;
  bool scramble = false;
};

absl::StatusOr<Pipeline> Parse(std::string_view text) {
  PassRegistry registry;
  registry.Add<Probe>();
  return Pipeline::Parse(text, registry);
}

TEST(PipelineTest, ItsTextPrintsAndParses) {
  const std::string text = Must(Parse(" probe{count=3, scramble} , normalize")).ToString();
  EXPECT_EQ(text, "probe{count=3 scramble=true},normalize");
  EXPECT_EQ(Must(Parse(text)).ToString(), text);
  EXPECT_TRUE(Must(Parse("")).passes().empty());
}

TEST(PipelineTest, WrongTextNamesItsCause) {
  EXPECT_ERROR(Parse("prove"), "did you mean 'probe'?");
  EXPECT_ERROR(Parse("probe{cuont=1}"), "did you mean 'count'?");
  EXPECT_ERROR(Parse("probe{count=many}"), "must be an integer, not 'many'");
  EXPECT_ERROR(Parse("probe{count=1"), "no closing '}'");
  EXPECT_ERROR(Parse("probe{}probe"), "expected ','");
}

TEST(PipelineTest, StatisticsAddUpUnderThePassesName) {
  PassContext context;
  ASSERT_OK(Must(Parse("probe,probe{count=4}")).Run(*ModelFromGraph(kChain), context));
  EXPECT_EQ(context.statistics().at("probe.seen"), 5);
}

TEST(PipelineTest, APassThatBreaksTheIrIsNamed) {
  PassContext context;
  EXPECT_ERROR(Must(Parse("probe{scramble}")).Run(*ModelFromGraph(kChain), context),
               "probe left the model malformed");
}

TEST(LowerTest, TheSameOptionsOnlyVerifyAndOthersStartAgain) {
  const auto model = ModelFromGraph(kChain);
  const auto lower = [&](const char* target) {
    PassContext context({.targets = {target}, .placement = Placement::kGpuFirst});
    std::vector<std::string> ran;
    EXPECT_OK(Lower(*model, context, {.before = [&](const Pass& pass, const Model& /*model*/) {
      ran.emplace_back(pass.info().name);
      return absl::OkStatus();
    }}));
    return ran;
  };
  EXPECT_EQ(lower("hip-amd").front(), "check-vendors");
  EXPECT_THAT(lower("hip-amd"), testing::ElementsAre("check-vendors", "verify-plan"));
  EXPECT_EQ(lower("hip-nvidia").front(), "strip-lowering");
  EXPECT_EQ(model->plan.vendor, "NVIDIA");
}

}  // namespace
}  // namespace onnxopt
