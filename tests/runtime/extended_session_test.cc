// Sessions with a user's operators, rules and kernels.
#include "onnxopt/elements.h"
#include "onnxopt/rewrite.h"
#include "tests/runtime/gpu_support.h"

namespace onnxopt {
namespace {

// Writes 7 everywhere, which no operator here would.
struct SevenKernel : Kernel {
  absl::Status Run(KernelContext& context) const override {
    Tensor* y = Must(context.Output(0));
    std::fill_n(y->mutable_data<float>(), y->size(), 7.0F);
    return absl::OkStatus();
  }
};

CustomKernel Sevens(const char* domain, const char* op, Side side = Side::kHost) {
  return {domain, op, side, [](const Node&) { return std::make_unique<SevenKernel>(); }};
}

OpDef AffineDef() {
  return {.name = "my:Affine",
          .attributes = {{"a", 3.0F}, {"b_2", int64_t{1}}},
          .traits = kElementwise,
          .expand =
              [](Expansion& b) {
                return b.Op("Add", b.Op("Mul", b.input(0), b.Parameter("a")), b.Parameter("b_2"));
              },
          .expression = "$a * $0 + $b_2"};
}

// The first element of the result, for an input of twos.
double FirstResult(Session& session) {
  const DType dtype = session.model().graph().inputs()[0]->type.dtype;
  Tensor x = Must(Tensor::Allocate(dtype, {16}));
  for (int i = 0; i < 16; ++i) StoreDouble(dtype, x.mutable_data(), i, 2);
  const Tensor y = Must(session.Run({{"x", x}}))[0].tensor;
  return LoadDouble(y.dtype(), y.data(), 0);
}

std::vector<std::string> GpuKernelsOf(const Session& session) {
  std::vector<std::string> ops;
  ForEachNode(session.model().graph(), [&](const Node& node) {
    if (node.plan.side == Side::kGpu && !IsCopy(node)) ops.push_back(node.op);
  });
  return ops;
}

void ExpectAffineRuns(const char* device) {
  for (const char* type : {"float", "float16", "int32"}) {
    SessionOptions options = GpuFirst(device);
    options.ops.Add(AffineDef());
    const auto load = [&](const char* nodes) {
      return Must(Session::Create(
          ModelFromGraph(absl::StrCat("g (", type, "[16] x) => (y) {", nodes, "}")), options));
    };
    EXPECT_EQ(FirstResult(*load("y = my.Affine<a = 5.0>(x)")), 11) << device << type;
    const auto chain = load("n = Neg(x) m = my.Affine<b_2 = -4>(n) y = Abs(m)");
    EXPECT_EQ(FirstResult(*chain), 10) << device << type;
    if (chain->device_name() == "cpu") continue;
    EXPECT_THAT(GpuKernelsOf(*chain), testing::ElementsAre("FusedElementwise_1"));
  }
}

TEST(ExtendedSession, AnOperatorRunsByItsExpansion) {
  ExpectAffineRuns("cpu");
  ExpectAffineRuns("sim");
}

using GpuKernelsTest = NeedsGpu;

TEST_F(GpuKernelsTest, AUsersOperatorRunsByItsExpression) { ExpectAffineRuns("gpu"); }

struct NegToAbs : Pass {
  Info info() const override { return {"neg-to-abs", "For tests"}; }
  absl::Status Run(Model& model, PassContext& /*context*/) const override {
    ForEachNode(model.graph(), [](Node& node) {
      if (node.Is("Neg")) node.op = "Abs";
    });
    return absl::OkStatus();
  }
};

TEST(ExtendedSession, RulesAndPassesRunOnEveryDevice) {
  for (const char* device : {"cpu", "sim"}) {
    for (const bool optimize : {false, true}) {
      SessionOptions options = GpuFirst(device);
      options.lowering.optimize = optimize;
      options.ops.Add(AffineDef());
      options.rules.Add({"to-affine", Op("Sin"), [](Match& m, Rewriter& r) {
                           return r.Become(m.root(), "my:Affine", m.root().inputs());
                         }});
      options.passes.Add<NegToAbs>();
      options.insert_before = {{"neg-to-abs", "legalize"}};
      const auto session = Must(Session::Create(
          ModelFromGraph("g (float[16] x) => (y) { a = Neg(x) y = Sin(a) }"), options));
      EXPECT_EQ(FirstResult(*session), 7) << device << optimize;
    }
  }
}

TEST(ExtendedSession, NoExpansionBypassesAKernelThatReplacesABuiltInOne) {
  SessionOptions options = GpuFirst("sim");
  options.kernels = {Sevens("", "Softplus")};
  EXPECT_EQ(FirstResult(*Must(Session::Create(
                ModelFromGraph("g (float[16] x) => (y) { y = Softplus(x) }"), options))),
            7);
}

TEST(ExtendedSession, SimStandsInForAGpuKernelWithTheHosts) {
  SessionOptions options = GpuFirst("sim");
  options.ops.Add({.name = "my:Seven", .infer = SameAs(0)});
  options.kernels = {Sevens("my", "Seven"), {"my", "Seven", Side::kGpu, nullptr}};
  const auto session =
      Must(Session::Create(ModelFromGraph("g (float[16] x) => (y) { y = my.Seven(x) }"), options));
  EXPECT_THAT(GpuKernelsOf(*session), testing::ElementsAre("Seven"));
  EXPECT_EQ(FirstResult(*session), 7);
}

TEST(ExtendedSession, WhatOnlyAGpuCanRunGoesThereWhateverItCosts) {
  Extensions extensions;
  extensions.kernels = {Sevens("my", "Seven", Side::kGpu)};
  const auto model = ModelFromGraph("g (float[1] x) => (float[1] y) { [n] y = my.Seven(x) }");
  PassContext context({}, extensions);
  ASSERT_OK(Lower(*model, context));
  EXPECT_EQ(NodeNamed(*model, "n").plan.side, Side::kGpu);
}

TEST(ExtendedSession, AnExpansionInFloatSeesTheConstantsOfAHalfNode) {
  SessionOptions options = Reference();
  options.ops.Add(
      {.name = "my:Times", .inputs = {2}, .infer = SameAs(0), .expand = [](Expansion& b) {
         return b.Scale(b.input(0), b.in().Real(1).value_or(1));
       }});
  constexpr char kGraph[] =
      "g (float16[16] x) => (y) <float16 three = {16896}> { y = my.Times(x, three) }";
  EXPECT_EQ(FirstResult(*Must(Session::Create(ModelFromGraph(kGraph), options))), 6);
}

TEST(ExtendedSession, AWrongExpansionIsAnError) {
  const auto load = [](Value* (*expand)(Expansion&)) {
    SessionOptions options = GpuFirst("sim");
    options.ops.Add({.name = "my:Op", .infer = SameAs(0), .expand = expand});
    return Session::Create(ModelFromGraph("g (float[16] x) => (y) { y = my.Op(x) }"), options);
  };
  EXPECT_ERROR(load([](Expansion& b) { return b.Op("my:Op", b.input(0)); }),
               "never comes to operators");
  EXPECT_ERROR(load([](Expansion& b) { return b.Op("Shape", b.input(0)); }),
               "would be int64[1], not float[16]");
  EXPECT_ERROR(load([](Expansion& b) { return b.Op("Neg", b.node().input(0)); }),
               "build on Expansion::input");
}

}  // namespace
}  // namespace onnxopt
