// What tests/python/shapes_test.py cannot see in a run: nested graphs, errors, traits and costs.
#include "onnxopt/shapes.h"

#include <random>

#include "onnxopt/cost.h"
#include "onnxopt/io.h"
#include "onnxopt/op.h"
#include "tests/support/support.h"

namespace onnxopt {
namespace {

// The facts of the named values, separated by spaces.
std::string Facts(const Model& model, std::initializer_list<std::string_view> names,
                  const InputShapes& inputs = {}) {
  const Shapes shapes = Must(InferShapes(model, inputs));
  std::string text;
  for (const std::string_view name : names) {
    text += (text.empty() ? "" : " ") + shapes[ValueNamed(model, name)].ToString();
  }
  return text;
}

TEST(Shapes, FollowsShapeArithmeticAndIgnoresDeclarations) {
  const auto model = ModelFromGraph(R"(g (float[n,m,8] x) => (float[7,7] y)
      <int64[1] first = {0}, int64[1] rest = {-1}> {
    s = Shape(x)
    n = Gather(s, first)
    t = Concat<axis=0>(n, rest)
    y = Reshape(x, t)
    z = NonZero(y)
    u = Shape(z)
  })");
  EXPECT_EQ(Facts(*model, {"y", "z"}), "float[n,8*m] int64[2,?]");
  EXPECT_EQ(Facts(*model, {"y"}, {{"x", {2, -1, 8}}}), "float[2,8*m]");
  const Shapes shapes = Must(InferShapes(*model));
  EXPECT_EQ(shapes[ValueNamed(*model, "t")].source, Source::kSizes);
  EXPECT_EQ(shapes[ValueNamed(*model, "u")].source, Source::kData);
  EXPECT_ERROR(InferShapes(*model, {{"x", {2, 2, 9}}}), "input 'x': it is declared as");
}

TEST(Shapes, AnOverridableInitializerIsNoConstant) {
  const auto model = ModelFromGraph(
      "g (float[6] x, int64[2] s) => (float[?,?] y) <int64[2] s = {2, 3}> { y = Reshape(x, s) }");
  EXPECT_EQ(Facts(*model, {"y"}), "float[?,?]");
}

TEST(Shapes, BodyFactsHoldInEveryIteration) {
  const auto model = ModelFromGraph(R"(g (float[n,4] x, float[1,4] w) => (float[?,?] grown)
      <int64 three = {3}, bool yes = {1}> {
    kept, grown, late, rows = Loop(three, yes, x, x, x) <body = b (int64 i, bool c,
        float[?,?] p, float[?,?] q, float[?,?] r) =>
        (bool d, float[?,?] p2, float[?,?] q2, float[?,?] r2, float[?,?] row) {
      d = Identity(c)
      p2 = Relu(p)
      q2 = Concat<axis=0>(q, w)
      r2 = Identity(q)
      row = Neg(p)
    }>
  })");
  EXPECT_EQ(Facts(*model, {"kept", "grown", "late", "rows", "q", "r"}, {{"x", {2, 4}}}),
            "float[2,4] float[?,4] float[?,4] float[3,2,4] float[?,4] float[?,4]");
}

TEST(Shapes, SizesChooseABranchAndOnlyThatOneMustFit) {
  const auto model = ModelFromGraph(R"(g (float[n,m] x) => (float[?] y)
      <int64[1] zero = {0}, int64[1] one = {1}> {
    n = Shape<end=1>(x)
    c = Equal(n, one)
    y = If(c) <then_branch = t () => (float[?] a) { a = Squeeze(x, zero) },
               else_branch = e () => (float[?] b) { b = Squeeze(x, one) }>
  })");
  EXPECT_EQ(Facts(*model, {"y"}), "float[?]");
  EXPECT_FALSE(Must(InferShapes(*model))[ValueNamed(*model, "y")].size_depends_on_data());
  EXPECT_EQ(Facts(*model, {"y", "b"}, {{"x", {1, 5}}}), "float[5] float[*]");
  EXPECT_ERROR(InferShapes(*model, {{"x", {2, 5}}}), "does not have size 1");
}

TEST(Shapes, ItemsOfASequenceShareNoUnknownSize) {
  const auto model = ModelFromGraph(R"(g (float[2,4] a, float[3,4] b, int64 i, int64 j) =>
      (float[?,?] x) {
    s = SequenceConstruct(a, b)
    x = SequenceAt(s, i)
    y = SequenceAt(s, j)
  })");
  EXPECT_EQ(Facts(*model, {"s", "x"}), "seq(float[?,4]) float[?,4]");
  const Shapes shapes = Must(InferShapes(*model));
  EXPECT_NE(shapes[ValueNamed(*model, "x")].shape, shapes[ValueNamed(*model, "y")].shape);
}

TEST(Shapes, EachCallHasItsOwnAttributes) {
  const auto model = Must(ParseModel(R"(<ir_version: 10, opset_import: ["": 18, "f": 1]>
    g (float[n,3] x) => (float[?,?] a, float[?,?] b, int32[9] c) {
      a = f.Outer<along=1>(x)
      b = f.Twice(x)
      c = f.Undefined(x)
    }
    <domain: "f", opset_import: ["": 18, "f": 1]>
    Outer <along> (x) => (y) { y = f.Twice<side: int = @along>(x) }
    <domain: "f", opset_import: ["": 18]>
    Twice <side: int = 0> (x) => (y) { y = Concat<axis: int = @side>(x, x) })"));
  EXPECT_EQ(Facts(*model, {"a", "b", "c"}), "float[n,6] float[2*n,3] int32[*]");
}

TEST(Shapes, ErrorsNameTheNodeAndTheCause) {
  const std::pair<const char*, const char*> cases[] = {
      {"Add(a, b)", "shapes [2,3] and [4,5] do not broadcast"},
      {"MatMul(a, b)", "cannot multiply [2,3] by [4,5]"},
      {"Concat<axis=0>(a, b)", "cannot join"},
      {"Add(a, huge)", "inputs mix float and int64"},
      {"Softmax<axis=2>(a)", "axis 2 is out of range"},
      {"Reshape(a, huge)", "cannot reshape"},
      {"ConstantOfShape(huge)", "overflow"},
      {"Tile(a, huge)", "overflow"},
  };
  for (const auto& [call, cause] : cases) {
    const auto model = ModelFromGraph(absl::StrCat(
        "g (float[2,3] a, float[4,5] b) => (float[?] y) <int64[2] huge = {4611686018427387904, 4}> "
        "{ [bad] y = ",
        call, " }"));
    EXPECT_ERROR(InferShapes(*model), "node 'bad'");
    EXPECT_ERROR(InferShapes(*model), cause);
  }
}

class RandomNode {
 public:
  RandomNode(const OpDef& def, std::mt19937& random) : random_(random) {
    model_.SetOpset("", 7 + Below(21));
    std::vector<Value*> inputs;
    for (int count = std::max(def.inputs.required, 0) + Below(3); count > 0; --count) {
      const bool integers = (def.inputs.integers >> inputs.size() & 1) != 0 || Below(8) == 0;
      inputs.push_back(Below(12) == 0 ? nullptr : AddOperand(integers));
    }
    node_ = &model_.graph().AddNode("", inputs);
    std::tie(node_->domain, node_->op) = SplitOpName(def.name);
    for (int count = 1 + Below(5) / 3; count > 0; --count)
      node_->AddOutput(absl::StrCat("y", count));
    for (const char* name : {"axis", "keepdims", "group", "blocksize", "to", "ceil_mode", "k",
                             "batch_dims", "start", "allowzero", "onesided", "hidden_size"}) {
      if (Below(3) == 0) node_->SetAttribute({name, Number()});
    }
    for (const char* name : {"axes", "kernel_shape", "pads", "strides", "dilations", "perm"}) {
      if (Below(4) == 0) node_->SetAttribute({name, Numbers(Below(3))});
    }
  }

  // If inference passes at concrete sizes, it passes with symbols too, and says nothing else.
  bool Check() const {
    const absl::StatusOr<Shapes> symbolic = InferShapes(model_);
    const absl::StatusOr<Shapes> bound = InferShapes(model_, sizes_);
    if (!bound.ok()) return false;
    EXPECT_OK(symbolic) << Describe();
    if (!symbolic.ok()) return false;
    const std::optional<Shape>& said = (*symbolic)[*node_->output()].shape;
    const std::optional<Dims> dims = (*bound)[*node_->output()].dims();
    for (size_t axis = 0; said && dims && axis < dims->size(); ++axis) {
      const Dim& size = said->at(axis);
      const int64_t actual = (*dims)[axis];
      const std::optional<int64_t> value =
          size.Evaluate([&](const Dim& leaf) -> std::optional<int64_t> {
            const std::optional<InputAxis> symbol = leaf.input_axis();
            if (!symbol) return std::nullopt;
            return sizes_.at(model_.graph().inputs()[symbol->input]->name)[symbol->axis];
          });
      EXPECT_TRUE(value.value_or(actual) == actual && size.lower_bound() <= actual &&
                  actual <= size.upper_bound())
          << size.ToString() << " is not " << actual << " in " << Describe();
    }
    return true;
  }

 private:
  int Below(int limit) { return static_cast<int>(random_() % limit); }
  int64_t Number() {
    constexpr int64_t kExtremes[] = {Dim::kNoLower, Dim::kNoUpper, int64_t{1} << 31, -5};
    return Below(10) == 0 ? kExtremes[Below(4)] : Below(5) - 1;
  }
  std::vector<int64_t> Numbers(int count) {
    std::vector<int64_t> numbers(count);
    for (int64_t& number : numbers) number = Number();
    return numbers;
  }
  Value* AddOperand(bool integers) {
    const std::string name = absl::StrCat("x", model_.value_id_limit());
    if (integers) {
      const int count = Below(2) == 0 ? 1 : Below(5);
      return &model_.graph().AddInitializer(name,
                                            Tensor::Of(DType::kInt64, {count}, Numbers(count)));
    }
    Dims& dims = sizes_[name];
    dims.resize(Below(5));
    for (int64_t& size : dims) size = Below(4);
    return &model_.graph().AddInput(name, Type::TensorOf(DType::kFloat32, Dims(dims.size(), -1)));
  }
  std::string Describe() const {
    std::string text = PrintModel(model_);
    for (const auto& [name, dims] : sizes_) text += name + FormatShape(ToShape(dims));
    return text;
  }

  std::mt19937& random_;
  Model model_;
  Node* node_ = nullptr;
  InputShapes sizes_;
};

TEST(Shapes, MalformedNodesAreRefusedOrInferredConsistently) {
  std::mt19937 random(1);
  int accepted = 0;
  const OpRegistry registry;
  for (const OpDef* def : registry.all()) {
    for (int trial = 0; def->infer && trial < 150 && !HasFailure(); ++trial) {
      accepted += RandomNode(*def, random).Check() ? 1 : 0;
    }
  }
  EXPECT_GT(accepted, 5000);
}

TEST(Traits, FusedNodesTakeTheirsFromTheirBodies) {
  const auto model = Must(ParseModel(R"(<ir_version: 10, opset_import: ["": 18, "onnxopt": 1]>
    g (float[4,4] a, float[4,4] b, int64[2] s) => (float[4,4] x) {
      [apart] x = onnxopt.FusedElementwise_0(a, b)
      [same] y = onnxopt.FusedElementwise_0(a, a)
      [product] z = onnxopt.FusedMatMul_0(a, b, s)
    }
    <domain: "onnxopt", opset_import: ["": 18]>
    FusedElementwise_0 (p, q) => (r) { t = Transpose(q) r = Add(p, t) }
    <domain: "onnxopt", opset_import: ["": 18]>
    FusedMatMul_0 (p, q, s) => (r) { t = MatMul(p, q) r = Reshape(t, s) })"));
  EXPECT_TRUE(MayWorkInPlace(NodeNamed(*model, "apart"), 0));
  EXPECT_FALSE(MayWorkInPlace(NodeNamed(*model, "apart"), 1));
  EXPECT_FALSE(MayWorkInPlace(NodeNamed(*model, "same"), 0));
  const Node& product = NodeNamed(*model, "product");
  EXPECT_FALSE(MayWorkInPlace(product, 0));
  EXPECT_FALSE(IsHostSlot(product, 1));
  EXPECT_TRUE(IsHostSlot(product, 2));
  const Work work = EstimateWork(product, Must(InferShapes(*model)));
  EXPECT_TRUE(work.dense && work.flops > 0);
}

TEST(Cost, CountsAConvolutionAtGuessedSizes) {
  const auto model = ModelFromGraph(R"(g (float[n,4,10,10] x, float[6,2,3,3] w) => (float[?] y) {
    [conv] y = Conv<group=2>(x, w)
  })");
  const Work work = EstimateWork(NodeNamed(*model, "conv"), Must(InferShapes(*model)));
  EXPECT_EQ(work.flops, 2 * (6 * 8 * 8) * (2 * 3 * 3));
  EXPECT_EQ(work.bytes, 4 * (4 * 10 * 10 + 6 * 2 * 3 * 3 + 6 * 8 * 8));
}

}  // namespace
}  // namespace onnxopt
