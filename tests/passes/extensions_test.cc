// A user's passes and operators in a pipeline.
#include "onnxopt/extensions.h"

#include "onnxopt/io.h"
#include "onnxopt/rewrite.h"
#include "tests/support/support.h"

namespace onnxopt {
namespace {

using Edit = std::function<void(Model&, PassContext&)>;

struct EditPass : Pass {
  explicit EditPass(Edit edit) : edit(std::move(edit)) {}
  Info info() const override { return {"mine", "For tests"}; }
  absl::Status Run(Model& model, PassContext& context) const override {
    edit(model, context);
    return absl::OkStatus();
  }

  Edit edit;
};

absl::Status RunEdit(Model& model, const Edit& edit, Extensions extensions = {}) {
  PassContext context({}, std::move(extensions));
  Pipeline pipeline;
  pipeline.Add(std::make_unique<EditPass>(edit));
  return pipeline.Run(model, context);
}

constexpr char kSum[] = R"(g (float[4] x, int64[4] i, float[3] short) => (float[4] y) <float[4] a> {
  [sum] a = Add(x, x) [last] y = Elu(a) })";

absl::Status EditNode(const char* name, const std::function<void(Node&, Model&)>& edit) {
  return RunEdit(*ModelFromGraph(kSum), [&](Model& model, PassContext& context) {
    EXPECT_OK(context.analyses().Symbolic(model));
    edit(NodeNamed(model, name), model);
  });
}

TEST(PassCheckTest, NamesThePassAndTheNode) {
  EXPECT_ERROR(EditNode("sum", [](Node& n, Model& m) { n.SetInput(1, &ValueNamed(m, "i")); }),
               "mine left the model malformed: node 'sum' (Add): inputs mix float and int64");
  EXPECT_ERROR(EditNode("sum", [](Node& n, Model& m) { n.SetInput(1, &ValueNamed(m, "short")); }),
               "node 'sum' (Add)");
  EXPECT_ERROR(EditNode("sum", [](Node& n, Model&) { n.op = "And"; }), "node 'sum' (And)");
  EXPECT_ERROR(EditNode("sum", [](Node& n, Model&) { n.op = "BitwiseOr"; }),
               "node 'sum' (BitwiseOr)");
  EXPECT_ERROR(EditNode("sum", [](Node& n, Model&) { n.SetAttribute({"axis", int64_t{0}}); }),
               "axis");
  EXPECT_ERROR(EditNode("last", [](Node& n, Model&) { n.SetAttribute({"alpha", int64_t{1}}); }),
               "alpha");
  EXPECT_ERROR(EditNode("last", [](Node& n, Model&) { n.op = "Gelu"; }),
               "does not define Gelu at opset 18");
  EXPECT_ERROR(EditNode("last", [](Node& n, Model&) { n.domain = "other"; }), "node 'last' (");
  EXPECT_ERROR(EditNode("last", [](Node& n, Model& m) { n.SetInput(0, &ValueNamed(m, "short")); }),
               "it writes float[3], but 'y' is declared as float[4]");
}

TEST(PassCheckTest, ABranchThatInferenceForgivesIsCheckedToo) {
  const auto model = ModelFromGraph(R"(g (float[4] x, int64[4] i, bool c) => (y) {
    y = If(c) <then_branch = t () => (p) { [inner] p = Add(x, x) }, else_branch = e () => (q) { q = Neg(x) }> })");
  EXPECT_ERROR(
      RunEdit(*model, [](Model& m,
                         PassContext&) { NodeNamed(m, "inner").SetInput(1, &ValueNamed(m, "i")); }),
      "node 'inner' (Add)");
}

TEST(PassCheckTest, APassIsNotBlamedForWhatItWasGiven) {
  const auto model = ModelFromGraph(
      "g (float[4] x) => (float[5] y) { a = Relu<odd = 1>(x) b = Unheard(a) y = Neg(a) }");
  EXPECT_OK(RunEdit(*model, [](Model& m, PassContext&) { m.Touch(); }));
}

TEST(PassCheckTest, AnInnerDeclarationThatNoLongerHoldsGoes) {
  const auto model = ModelFromGraph(
      "g (float[4] x, float[3] z) => (y) <float[4] a> { [n] a = Neg(x) y = Abs(a) }");
  EXPECT_OK(RunEdit(
      *model, [](Model& m, PassContext&) { NodeNamed(m, "n").SetInput(0, &ValueNamed(m, "z")); }));
  EXPECT_FALSE(ValueNamed(*model, "a").type.shape.has_value());
}

TEST(PassCheckTest, TheInterfaceAndTheIrVersionFollowAPass) {
  const auto model =
      ModelFromGraph("g (float[4] x) => (float[4] y) { a = Neg(x) [n] y = Add(a, a) }", 8);
  model->ir_version = 3;
  EXPECT_OK(RunEdit(*model, [](Model& m, PassContext& context) {
    NodeNamed(m, "n").SetInput(1, Rewriter(m, context).Constant(DType::kFloat32, {4}, {2}));
    m.graph().AddOutput(ValueNamed(m, "a"));
  }));
  EXPECT_EQ(model->ir_version, 4);
  EXPECT_EQ(ValueNamed(*model, "a").type.ToString(), "float[4]");
  EXPECT_EQ(NodeNamed(*model, "n").input(1)->constant()->data<float>()[3], 2);
  EXPECT_ERROR(RunEdit(*model, [](Model& m, PassContext&) { m.graph().AddInput("z"); }),
               "'z' needs a declared type");
}

TEST(PassCheckTest, NeitherAFunctionNorAGraphHidesAWrongAttribute) {
  for (const char* name : {"relu", "if"}) {
    const auto model =
        ModelFromGraph(R"(g (float[4] x, bool c) => (y) { [relu] a = Relu(x) b = my.F(a)
      [if] y = If(c) <then_branch = t () => (p) { p = Abs(b) }, else_branch = e () => (q) { q = Sin(b) }> }
      <domain: "my", opset_import: ["" : 18]> F (v) => (w) { w = Relu(v) })");
    EXPECT_ERROR(
        RunEdit(*model,
                [&](Model& m, PassContext&) { NodeNamed(m, name).SetAttribute({"odd", 1.0F}); }),
        "odd");
  }
}

TEST(PassCheckTest, ADefinitionChecksItsNodes) {
  Extensions extensions;
  extensions.ops.Add({.name = "my:Scale", .attributes = {{"by", 1.0F}}, .traits = kElementwise});
  const auto set = [&](Attribute attribute) {
    return RunEdit(
        *ModelFromGraph("g (float[4] x) => (y) { [n] y = my.Scale(x) }"),
        [&](Model& m, PassContext&) { NodeNamed(m, "n").SetAttribute(attribute); }, extensions);
  };
  EXPECT_OK(set({"by", 2.0F}));
  EXPECT_ERROR(set({"bi", 2.0F}), "lists no attribute 'bi'");
  EXPECT_ERROR(set({"by", int64_t{2}}), "must have the type of its default");
}

struct NodeCount {
  static absl::StatusOr<NodeCount> Of(const Model& model, Analyses& /*analyses*/) {
    return NodeCount{model.graph().num_nodes()};
  }
  int nodes;
};

TEST(AnalysesTest, AUsersOwnIsKeptUntilTheModelChanges) {
  const auto model = ModelFromGraph(kSum);
  PassContext context;
  const auto first = Must(context.analyses().Get<NodeCount>(*model));
  EXPECT_EQ(Must(context.analyses().Get<NodeCount>(*model)), first);
  model->graph().AddNode("Neg", {model->graph().inputs()[0]}, {"more"});
  EXPECT_EQ(Must(context.analyses().Get<NodeCount>(*model))->nodes, first->nodes + 1);
}

TEST(ExtensionsTest, AMemoryLimitCountsAPassThatFollowsPlacement) {
  // Keeps the input alive, so that nothing works in place.
  const Edit add_reader = [](Model& model, PassContext& /*context*/) {
    Node& last = NodeNamed(model, "last");
    if (last.plan.side != Side::kGpu) return;
    last.op = "Max";
    last.AddInput(NodeNamed(model, "first").input(0));
    last.plan.reads.push_back(Access::kGpu);
  };
  const auto gpu_nodes = [&](bool extended) {
    Extensions extensions;
    extensions.passes.Add([&] { return std::make_unique<EditPass>(add_reader); });
    if (extended) extensions.insert_before = {{"mine", "fuse"}};
    const auto model =
        ModelFromGraph("g (float[1024] x) => (y) { [first] a = Neg(x) [last] y = Abs(a) }");
    PassContext context({.placement = Placement::kGpuFirst, .optimize = false, .gpu_memory = 4096},
                        extensions);
    EXPECT_OK(Lower(*model, context));
    return context.statistics().at("assign-devices.gpu-nodes");
  };
  EXPECT_EQ(gpu_nodes(false), 2);
  EXPECT_LT(gpu_nodes(true), 2);
}

// The model of one node of `def` between two others, of the first element type that ONNX admits.
std::unique_ptr<Model> ChainAround(const OpDef& def) {
  for (const DType dtype : {DType::kFloat32, DType::kUint32, DType::kBool}) {
    auto model = ModelFromGraph("g (double[8] x) => () { }", NewestOpset());
    PassContext context;
    Rewriter r(*model, context);
    Value* x = model->graph().inputs()[0];
    std::vector<Value*> inputs;
    for (int slot = 0; slot < (def.inputs.required < 0 ? 2 : def.inputs.required); ++slot) {
      inputs.push_back(r.Cast(x, HasSlot(def.inputs.conditions, slot) ? DType::kBool : dtype));
    }
    Node& node = r.AddNode(def.name, inputs, 1);
    if (node.Is("Cast")) node.SetAttribute({"to", int64_t{1}});
    if (node.Is("BitShift")) node.SetAttribute({"direction", "LEFT"});
    model->graph().AddOutput(*r.Cast(node.output(), DType::kFloat64));
    if (CheckNode(node, r.shapes()).ok() && r.status().ok()) return model;
  }
  return nullptr;
}

TEST(RegistryTest, EveryElementwiseOperatorWithAnExpressionFuses) {
  Extensions extensions;
  extensions.ops.Add({.name = "my:Twice", .traits = kElementwise, .expression = "2 * $0"});
  int checked = 0;
  for (const OpDef* def : extensions.ops.all()) {
    if ((def->traits & kElementwise) == 0 || !def->expression) continue;
    const auto model = ChainAround(*def);
    ASSERT_NE(model, nullptr) << def->name;
    PassContext context({.placement = Placement::kGpuFirst}, extensions);
    // An operand that gives only its type is gone once simplify has run.
    const char* first = def->inputs.shape_only != 0 ? "name-idioms,remove-dead," : "";
    const Pipeline pipeline =
        Must(Pipeline::Parse(absl::StrCat(first, "assign-devices,insert-copies,fuse")));
    ASSERT_OK(pipeline.Run(*model, context)) << def->name;
    std::vector<std::string> kernels;
    ForEachNode(model->graph(), [&](const Node& node) {
      if (!IsCopy(node)) kernels.push_back(node.op);
    });
    EXPECT_THAT(kernels, testing::ElementsAre("FusedElementwise_1")) << def->name;
    ++checked;
  }
  EXPECT_GT(checked, 65);
}

}  // namespace
}  // namespace onnxopt
