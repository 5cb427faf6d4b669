#include "onnxopt/rewrite.h"

#include <random>

#include "onnxopt/extensions.h"
#include "onnxopt/io.h"
#include "tests/support/support.h"

namespace onnxopt {
namespace {

using Action = std::function<bool(Match&, Rewriter&)>;

// Empty if `pattern` matches the writer of y.
std::string WhyNot(const Pattern& pattern, std::string_view nodes) {
  const auto model = ModelFromGraph(absl::StrCat(
      "g (float[4] a, float[4] b) => (y) <float third = {0.33333334}, float[2] pair = {1, 1}> {",
      nodes, "}"));
  const Shapes shapes = Must(InferShapes(*model));
  std::string why;
  return Match(shapes).Start(pattern, *ValueNamed(*model, "y").producer(), &why) ? "" : why;
}

std::string OpsOf(const Model& model) {
  std::string ops;
  ForEachNode(model.graph(), [&](const Node& node) { ops += (ops.empty() ? "" : " ") + node.op; });
  return ops;
}

absl::Status ApplyRules(Model& model, std::vector<Rule> rules) {
  Extensions extensions;
  for (Rule& rule : rules) extensions.rules.Add(std::move(rule));
  PassContext context({}, extensions);
  return Must(Pipeline::Parse("apply-rules", extensions.AllPasses())).Run(model, context);
}

TEST(PatternTest, CommutativeOperandsMatchInEitherOrder) {
  const Capture x;
  const auto gated = [&](const char* op) { return Op(op, x, Op("Sigmoid", x)); };
  EXPECT_EQ(WhyNot(gated("Mul"), "s = Sigmoid(a) y = Mul(s, a)"), "");
  EXPECT_EQ(WhyNot(gated("Div"), "s = Sigmoid(a) y = Div(s, a)"),
            "'a' is not the result of Sigmoid");
  EXPECT_EQ(WhyNot(gated("Mul"), "s = Sigmoid(b) y = Mul(s, a)"), "'b' is not 'a'");
  EXPECT_EQ(WhyNot(gated("Mul"), "s = Relu(a) y = Mul(s, a)"),
            "'s' is written by Relu, not Sigmoid");
}

TEST(PatternTest, ALaterFailureReopensAnEarlierChoice) {
  const Capture x, other;
  EXPECT_EQ(WhyNot(Op("Sub", Op("Add", x, other), x), "s = Add(a, b) y = Sub(s, b)"), "");
  EXPECT_EQ(WhyNot(Op("Sub", AnyOf({Op("Neg", x), x}), x), "n = Neg(a) y = Sub(n, n)"), "");
}

TEST(PatternTest, InputsThatAreNotListedMustBeAbsent) {
  const Capture x, z;
  EXPECT_THAT(WhyNot(Op("Sum", x, z), "y = Sum(a, b, a)"), testing::HasSubstr("has an input 2"));
  EXPECT_EQ(WhyNot(Op("Sum", x, Rest()), "y = Sum(a, b, a)"), "");
  EXPECT_EQ(WhyNot(Op("Clip", x, z), "y = Clip(a)"), "a slot is omitted");
  EXPECT_EQ(WhyNot(Op("Clip", x, Optional(z)), "y = Clip(a)"), "");
}

TEST(PatternTest, AttributesConstantsUsesAndOutputs) {
  const Capture x, z;
  EXPECT_EQ(WhyNot(Op("Softmax").With("axis", -1), "y = Softmax(a)"), "");
  EXPECT_NE(WhyNot(Op("Elu").With("alpha", 1.0F), "y = Elu<alpha = 2.0>(a)"), "");
  EXPECT_EQ(WhyNot(Op("Mul", x, Scalar(1.0 / 3)), "y = Mul(third, a)"), "");
  EXPECT_EQ(WhyNot(Op("Neg", Scalar()), "y = Neg(pair)"), "'pair' is not a constant number");
  EXPECT_EQ(WhyNot(Op("Neg", Constant()), "y = Neg(pair)"), "");
  EXPECT_EQ(WhyNot(Op("Sub", OneUse(Op("Neg")), z), "n = Neg(a) y = Sub(n, n)"),
            "'n' is not read just once, in its own graph");
  constexpr char kSecond[] = "p, q = Split<num_outputs = 2>(a) y = Neg(q)";
  EXPECT_EQ(WhyNot(Op("Neg", Op("Split", x).Output(1)), kSecond), "");
  EXPECT_NE(WhyNot(Op("Neg", Op("Split", x)), kSecond), "");
  EXPECT_EQ(WhyNot(Op("Split", x).Output(1), "p, y = Split<num_outputs = 2>(a)"), "");
  EXPECT_EQ(WhyNot(Op("Split").With("num_outputs", 2), "\"\", y = Split<num_outputs = 2>(a)"), "");
}

TEST(RewriterTest, RulesBuildOnEachOtherAtAnyDepthAndLeaveNothingUnread) {
  const auto model = ModelFromGraph(R"(g (float[4] x, bool c) => (float[4] y) {
    y = If(c) <then_branch = t () => (float[4] p) { a = Neg(x) b = Relu(a) d = Neg(b) p = Abs(d) },
               else_branch = e () => (float[4] q) { q = Sin(x) }> })");
  const Capture x;
  const Action to_abs = [=](Match& m, Rewriter& r) {
    return r.Replace(m.root(), r.Add("Abs", {m[x]}));
  };
  ASSERT_OK(ApplyRules(*model, {{"abs-of-neg", Op("Abs", Op("Neg", x)), to_abs},
                                {"abs-of-relu", Op("Abs", Op("Relu", x)), to_abs}}));
  EXPECT_EQ(OpsOf(*model), "If Abs Sin");
  EXPECT_TRUE(ValueNamed(*model, "p").is_output());
}

TEST(RewriterTest, ARuleMayEraseALaterNode) {
  const auto model = ModelFromGraph("g (float[4] x) => (y) { a = Relu(x) b = Relu(a) y = Neg(b) }");
  const Action take_reader = [](Match& m, Rewriter& r) {
    Node& reader = *m.root().output()->uses()[0].node;
    return reader.Is("Relu") && r.Replace(reader, m.root().output());
  };
  ASSERT_OK(ApplyRules(*model, {{"merge", Op("Relu"), take_reader}}));
  EXPECT_EQ(OpsOf(*model), "Relu Neg");
}

TEST(RewriterTest, WhatARuleBuildsBeforeItDeclinesGoes) {
  const auto model = ModelFromGraph("g (float[4] x) => (y) { y = Relu(x) }");
  const Action dither = [](Match& m, Rewriter& r) {
    r.Add("Neg", {r.Add("Mul", {m.root().input(0), r.Scalar(DType::kFloat32, 2)})});
    return r.Decline("never mind");
  };
  ASSERT_OK(ApplyRules(*model, {{"dither", Op("Relu"), dither}}));
  EXPECT_EQ(OpsOf(*model), "Relu");
  EXPECT_TRUE(model->graph().initializers().empty());
}

TEST(RewriterTest, RulesThatNeverRestAreNamed) {
  const auto turn = [](const char* name, const char* from, const char* to) {
    return Rule{name, Op(from),
                [=](Match& m, Rewriter& r) { return r.Become(m.root(), to, m.root().inputs()); }};
  };
  const auto model = ModelFromGraph("g (float[4] x) => (y) { a = Abs(x) y = Sin(a) }");
  EXPECT_ERROR(ApplyRules(*model, {turn("once", "Abs", "Neg"), turn("ping", "Sin", "Cos"),
                                   turn("pong", "Cos", "Sin")}),
               "still apply: ping, pong");
  const Action grow = [](Match& m, Rewriter& r) {
    return r.Replace(m.root(), r.Add("Relu", {r.Add("Relu", m.root().inputs())}));
  };
  EXPECT_ERROR(ApplyRules(*ModelFromGraph("g (float[4] x) => (y) { y = Relu(x) }"),
                          {{"grow", Op("Relu"), grow}}),
               "still apply: grow");
}

TEST(RewriterTest, AWrongRuleIsNamedWithItsNode) {
  const auto fault = [](const std::function<Value*(Rewriter&, Node&)>& build) {
    const auto model = ModelFromGraph("g (float[4] x) => (y) { [n] a = Relu(x) y = Neg(a) }");
    const Action action = [&](Match& m, Rewriter& r) {
      return r.Replace(m.root(), build(r, m.root()));
    };
    const absl::Status status = ApplyRules(*model, {{"wrong", Op("Relu"), action}});
    EXPECT_ERROR(status, "rule 'wrong' at node 'n' (Relu)");
    return status;
  };
  EXPECT_ERROR(fault([](Rewriter& r, Node& n) { return r.Add("Add", {n.input(0), r.Ints({1})}); }),
               "inputs mix float and int64");
  EXPECT_ERROR(fault([](Rewriter& r, Node& n) { return r.Cast(n.input(0), DType::kInt8); }),
               "'a' is float[4], but its replacement is int8[4]");
  EXPECT_ERROR(
      fault([](Rewriter& r, Node& n) { return r.Add("Elu", n.inputs(), {{"beta", 1.0F}}); }),
      "beta");
  EXPECT_ERROR(fault([](Rewriter& r, Node& n) { return r.Add("Sigmod", n.inputs()); }),
               "does not define Sigmod");
  EXPECT_ERROR(fault([](Rewriter& r, Node& n) {
                 return r.Add("Clip", {n.input(0), r.Scalar(DType::kUndefined, 0)});
               }),
               "a constant needs an element type");
  EXPECT_ERROR(fault([](Rewriter& r, Node&) { return r.Constant(DType::kFloat32, {4}, {1, 2}); }),
               "2 numbers make no float[4]");
  EXPECT_ERROR(
      fault([](Rewriter& r, Node& n) { return r.Outline({&n}, n.outputs(), "Block").output(); }),
      "needs a domain");
  EXPECT_ERROR(fault([](Rewriter&, Node&) { return nullptr; }), "has no replacement");
  EXPECT_ERROR(fault([](Rewriter&, Node& n) { return n.output(); }), "from itself");
  EXPECT_ERROR(fault([](Rewriter& r, Node& n) { return r.Add("Abs", n.outputs()); }),
               "from itself");
}

TEST(RewriterTest, OutliningKeepsWhatOthersReadAndTellsBodiesApart) {
  const auto model = ModelFromGraph(R"(g (float[n] x) => (a, z) {
    a = Sin(x) y = Neg(a) b = Cos(y) c = Neg(b) d = Sin(c) z = Neg(d) })");
  const Action outline = [](Match& m, Rewriter& r) {
    const Node& call = r.Outline(m.nodes(), m.root().outputs(), "my:Pair");
    EXPECT_EQ(r.fact(*call.output()).ToString(), "float[n]");
    return true;
  };
  ASSERT_OK(ApplyRules(*model, {{"pair", Op("Neg", Op("Sin Cos")), outline}}));
  EXPECT_EQ(OpsOf(*model), "Sin Pair Pair_1 Pair");
  EXPECT_EQ(model->functions().size(), 2);
  PassContext context;
  ASSERT_OK(Must(Pipeline::Parse("inline-functions")).Run(*model, context));
  EXPECT_EQ(OpsOf(*model), "Sin Sin Neg Cos Neg Sin Neg");
}

TEST(RewriterTest, ANodeThatBecomesAnotherKeepsItsResultsInARuleAndMayChangeOutside) {
  constexpr char kGraph[] = "g (float[4] x) => (y) { [n] a = Relu(x) y = Neg(a) }";
  const Action to_shape = [](Match& m, Rewriter& r) {
    return r.Become(m.root(), "Shape", m.root().inputs());
  };
  EXPECT_ERROR(ApplyRules(*ModelFromGraph(kGraph), {{"wrong", Op("Relu"), to_shape}}),
               "rule 'wrong' at node 'n' (Relu): the edited node 'n' (Shape): it wrote float[4]");
  const auto model = ModelFromGraph(kGraph);
  PassContext context;
  Rewriter r(*model, context);
  const Value& y = ValueNamed(*model, "y");
  EXPECT_EQ(r.fact(y).ToString(), "float[4]");
  r.Become(NodeNamed(*model, "n"), "Shape", model->graph().inputs());
  EXPECT_EQ(r.fact(y).ToString(), "int64[1]");
  model->graph().inputs()[0]->type.shape->emplace_back();
  ASSERT_OK(r.Refresh());
  EXPECT_EQ(r.fact(y).ToString(), "int64[2]");
}

TEST(RewriterTest, EveryNodeMayBeReplacedByItsLikeWhileItIsVisited) {
  const auto model = ModelFromGraph(R"(g (float[4] x, bool c) => (y) { a = Neg(x)
    y = If(c) <then_branch = t () => (p) { p = Abs(a) }, else_branch = e () => (q) { q = Sin(x) }> })");
  PassContext context;
  Rewriter r(*model, context);
  ForEachNode(model->graph(), [&](Node& node) {
    r.InsertBefore(node);
    EXPECT_TRUE(r.Replace(node, r.AddLike(node, node.inputs()).outputs()));
  });
  EXPECT_OK(VerifyModel(*model));
  EXPECT_EQ(OpsOf(*model), "Neg If Abs Sin");
}

TEST(RewriterTest, AnEditThatKeepsItsFactsInfersNothingElse) {
  int inferences = 0;
  OpRegistry ops;
  ops.Add(
      {.name = "my:Counted", .infer = [&](Site& site) { return ++inferences, SameAs(0)(site); }});
  const auto model = ModelFromGraph(R"(g (float[4] x, int64 n, bool c) => (y) {
    y = Loop(n, c, x) <body = l (int64 i, bool go, v) => (bool on, w) {
      on = Identity(go) [first] u = Neg(v) w = my.Counted(u) }> })");
  model->ops = std::make_shared<OpRegistry>(ops);
  PassContext context;
  Rewriter r(*model, context);
  ASSERT_OK(r.Refresh());
  inferences = 0;
  Node& first = NodeNamed(*model, "first");
  r.InsertBefore(first);
  first.SetInput(0, r.Add("Abs", first.inputs()));
  EXPECT_EQ(r.fact(ValueNamed(*model, "y")).ToString(), "float[4]");
  EXPECT_EQ(inferences, 0);
}

// Random edits, direct and through the rewriter, against inference from scratch.
TEST(RewriterTest, FactsFollowEveryEdit) {
  constexpr char kGraph[] = R"(g (float[n,6] x, int64 trips, bool c) => (y) <int64[1] times = {2}> {
    a = Neg(x) b = Abs(a) s = Shape(b) t = Mul(s, times) d = Tile(b, t)
    e = If(c) <then_branch = p () => (p1) { p0 = Neg(d) p1 = Abs(p0) },
               else_branch = q () => (q1) { q1 = Abs(d) }>
    f = Loop(trips, c, e) <body = l (int64 i, bool go, v) => (bool on, w) {
      on = Identity(go) u = Neg(v) w = Abs(u) }>
    h = Neg(f) y = Abs(h) })";
  for (int seed = 0; seed < 500; ++seed) {
    std::mt19937 random(seed);
    const auto model = ModelFromGraph(kGraph);
    PassContext context;
    ASSERT_OK(Normalize(*model, context));
    Rewriter r(*model, context);
    for (int edit = 0; edit < 12; ++edit) {
      std::vector<Node*> unary;
      std::vector<const Value*> values;
      ForEachNode(model->graph(), [&](Node& node) {
        if (node.Is("Neg") || node.Is("Abs")) unary.push_back(&node);
        values.push_back(node.output());
      });
      for (int question = random() % 3; question > 0; --question)
        r.fact(*values[random() % values.size()]);
      Node& node = *unary[random() % unary.size()];
      r.InsertBefore(node);
      switch (random() % 5) {
        case 0:
          node.SetInput(0, r.Add("Transpose", node.inputs()));
          break;
        case 1:
          node.SetInput(0, r.Add("Concat", {node.input(0), node.input(0)}, {{"axis", int64_t{1}}}));
          break;
        case 2:
          ValueNamed(*model, "times")
              .set_initializer(Tensor::Of<int64_t>(DType::kInt64, {1}, {edit}));
          break;
        case 3:
          r.Become(node, node.op, {r.Add("Identity", node.inputs())});
          break;
        default:
          r.Replace(node, r.Add(node.op, node.inputs()));
      }
    }
    ASSERT_OK(r.status());
    const Shapes fresh = Must(InferShapes(*model));
    ForEachNode(model->graph(), [&](const Node& node) {
      EXPECT_EQ(r.fact(*node.output()).ToString(), fresh[*node.output()].ToString())
          << "seed " << seed << ", " << node.Describe();
    });
  }
}

}  // namespace
}  // namespace onnxopt
