#include "ir/ops/traits.h"

#include <algorithm>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "ir/onnx/schemas.h"

namespace onnxopt {
namespace {

// Sets of slots, one bit each. The last bit stands for all further slots too.
using Slots = uint8_t;
constexpr Slots k0 = 1;
constexpr Slots k1 = 2;
constexpr Slots k2 = 4;
constexpr Slots k3 = 8;
constexpr Slots k4 = 16;
constexpr Slots kAll = 255;

bool Has(Slots slots, int slot) { return ((slots >> std::min(slot, 7)) & 1) != 0; }

struct Traits {
  int since = 1;  // The first opset that has the operator.
  Slots host = 0;
  Slots shape_only = 0;
  Slots in_place = 0;
  bool view = false;
  bool random = false;
};

struct Entry {
  std::string_view op;
  Traits traits = {};
};

constexpr Traits Unary(int since = 1) { return {.since = since, .in_place = k0}; }
constexpr Traits Binary(int since = 1) { return {.since = since, .in_place = k0 | k1}; }
constexpr Traits Host(Slots slots, int since = 1) { return {.since = since, .host = slots}; }
constexpr Traits View(Slots host = 0) { return {.host = host, .view = true}; }
constexpr Traits Random(Slots shape_only = 0, int since = 1) {
  return {.since = since, .shape_only = shape_only, .random = true};
}

// clang-format off
constexpr Entry kOnnxOps[] = {
    // Elementwise. A kernel may fold many inputs into its output in turn, so Sum and its like can
    // overwrite only the first two.
    {"Abs", Unary()}, {"Acos", Unary(7)}, {"Acosh", Unary(9)}, {"Asin", Unary(7)},
    {"Asinh", Unary(9)}, {"Atan", Unary(7)}, {"Atanh", Unary(9)}, {"BitCast", Unary(26)},
    {"BitwiseNot", Unary(18)}, {"Cast", Unary()}, {"Ceil", Unary()}, {"Celu", Unary(12)},
    {"Clip", Unary()}, {"Cos", Unary(7)}, {"Cosh", Unary(9)}, {"Elu", Unary()}, {"Erf", Unary(9)},
    {"Exp", Unary()}, {"Floor", Unary()}, {"Gelu", Unary(20)}, {"HardSigmoid", Unary()},
    {"HardSwish", Unary(14)}, {"IsInf", Unary(10)}, {"IsNaN", Unary(9)}, {"LeakyRelu", Unary()},
    {"Log", Unary()}, {"Mish", Unary(18)}, {"Neg", Unary()}, {"Not", Unary()}, {"PRelu", Unary()},
    {"Reciprocal", Unary()}, {"Relu", Unary()}, {"Round", Unary(11)}, {"Selu", Unary()},
    {"Shrink", Unary(9)}, {"Sigmoid", Unary()}, {"Sign", Unary(9)}, {"Sin", Unary(7)},
    {"Sinh", Unary(9)}, {"Softplus", Unary()}, {"Softsign", Unary()}, {"Sqrt", Unary()},
    {"Swish", Unary(24)}, {"Tan", Unary(7)}, {"Tanh", Unary()}, {"ThresholdedRelu", Unary(10)},
    {"Add", Binary()}, {"And", Binary()}, {"BitShift", Binary(11)}, {"BitwiseAnd", Binary(18)},
    {"BitwiseOr", Binary(18)}, {"BitwiseXor", Binary(18)}, {"Div", Binary()}, {"Equal", Binary()},
    {"Greater", Binary()}, {"GreaterOrEqual", Binary(12)}, {"Less", Binary()},
    {"LessOrEqual", Binary(12)}, {"Max", Binary()}, {"Mean", Binary()}, {"Min", Binary()},
    {"Mod", Binary(10)}, {"Mul", Binary()}, {"Or", Binary()}, {"Pow", Binary()}, {"Sub", Binary()},
    {"Sum", Binary()}, {"Xor", Binary()},
    {"Where", {.since = 9, .in_place = k0 | k1 | k2}},
    {"CastLike", {.since = 15, .shape_only = k1, .in_place = k0}},
    {"DequantizeLinear", {10}}, {"DynamicQuantizeLinear", {11}}, {"QuantizeLinear", {10}},
    {"Dropout", Host(k1 | k2)},

    // Shapes and data movement.
    {"Flatten", View()}, {"Identity", View()}, {"Reshape", View(k1)}, {"Squeeze", View(k1)},
    {"Unsqueeze", View(k1)},
    {"Shape", {.shape_only = k0}}, {"Size", {.shape_only = k0}},
    {"EyeLike", {.since = 9, .shape_only = k0}},
    {"CenterCropPad", Host(k1, 18)}, {"Col2Im", Host(k1 | k2, 18)}, {"Compress", {9}}, {"Concat"},
    {"Constant"}, {"ConstantOfShape", Host(k0, 9)}, {"DepthToSpace"}, {"Expand", Host(k1, 8)},
    {"Gather"}, {"GatherElements", {11}}, {"GatherND", {11}}, {"NonZero", {9}},
    {"OneHot", Host(k1, 9)}, {"Pad", Host(k1 | k3)}, {"Range", Host(k0 | k1 | k2, 11)},
    {"ReverseSequence", {10}}, {"Scatter", {9}}, {"ScatterElements", {11}}, {"ScatterND", {11}},
    {"Slice", Host(k1 | k2 | k3 | k4)}, {"SpaceToDepth"}, {"Split", Host(k1)},
    {"TensorScatter", {24}}, {"Tile", Host(k1)}, {"Transpose"}, {"Trilu", Host(k1, 14)},
    {"Unique", {11}},

    // Along axes.
    {"ArgMax"}, {"ArgMin"}, {"CumProd", Host(k1, 26)}, {"CumSum", Host(k1, 11)}, {"Hardmax"},
    {"LogSoftmax"}, {"ReduceL1", Host(k1)}, {"ReduceL2", Host(k1)}, {"ReduceLogSum", Host(k1)},
    {"ReduceLogSumExp", Host(k1)}, {"ReduceMax", Host(k1)}, {"ReduceMean", Host(k1)},
    {"ReduceMin", Host(k1)}, {"ReduceProd", Host(k1)}, {"ReduceSum", Host(k1)},
    {"ReduceSumSquare", Host(k1)}, {"Softmax"}, {"TopK", Host(k1)},

    // Networks.
    {"Attention", {23}}, {"AveragePool"}, {"BatchNormalization"}, {"CausalConvWithState", {27}},
    {"Conv"}, {"ConvInteger", {10}}, {"ConvTranspose"}, {"DeformConv", {19}}, {"Det", {11}},
    {"Einsum", {12}}, {"GRU"}, {"Gemm"}, {"GlobalAveragePool"}, {"GlobalLpPool"}, {"GlobalMaxPool"},
    {"GroupNormalization", {18}}, {"InstanceNormalization"}, {"LRN"}, {"LSTM"},
    {"LayerNormalization", {17}}, {"LinearAttention", {27}}, {"LpNormalization"}, {"LpPool"},
    {"MatMul"}, {"MatMulInteger", {10}}, {"MaxPool"}, {"MaxUnpool", Host(k2, 9)},
    {"MeanVarianceNormalization", {9}}, {"NegativeLogLikelihoodLoss", {12}}, {"QLinearConv", {10}},
    {"QLinearMatMul", {10}}, {"RMSNormalization", {23}}, {"RNN"}, {"RotaryEmbedding", {23}},
    {"SoftmaxCrossEntropyLoss", {12}},

    // Images, signals and text.
    {"AffineGrid", Host(k1, 20)}, {"GridSample", {16}}, {"ImageDecoder", {20}}, {"MaxRoiPool"},
    {"NonMaxSuppression", Host(k2 | k3 | k4, 10)}, {"Resize", Host(k1 | k2 | k3, 10)},
    {"RoiAlign", {10}}, {"Upsample", Host(k1)},
    {"BlackmanWindow", Host(k0, 17)}, {"DFT", Host(k1 | k2, 17)}, {"HammingWindow", Host(k0, 17)},
    {"HannWindow", Host(k0, 17)}, {"MelWeightMatrix", Host(kAll, 17)}, {"STFT", Host(k1 | k3, 17)},
    {"RegexFullMatch", {20}}, {"StringConcat", {20}}, {"StringNormalizer", {10}},
    {"StringSplit", {20}}, {"TfIdfVectorizer", {9}},

    {"Bernoulli", Random(0, 15)}, {"Multinomial", Random(0, 7)}, {"RandomNormal", Random()},
    {"RandomNormalLike", Random(k0)}, {"RandomUniform", Random()},
    {"RandomUniformLike", Random(k0)},

    // Control flow and containers.
    {"If", Host(k0)}, {"Loop", Host(k0 | k1)}, {"Scan", {8}},
    {"ConcatFromSequence", {11}}, {"Optional", {15}}, {"OptionalGetElement", {15}},
    {"OptionalHasElement", {15}}, {"SequenceAt", Host(k1, 11)}, {"SequenceConstruct", {11}},
    {"SequenceEmpty", {11}}, {"SequenceErase", Host(k1, 11)}, {"SequenceInsert", Host(k2, 11)},
    {"SequenceLength", {11}}, {"SequenceMap", {17}}, {"SplitToSequence", Host(k1, 11)},
};
// clang-format on

// Null outside ONNX's own domain.
const Traits* FindTraits(const Node& node) {
  static const auto* const kTable = [] {
    auto* table = new absl::flat_hash_map<std::string_view, Traits>;
    for (const Entry& entry : kOnnxOps) table->emplace(entry.op, entry.traits);
    return table;
  }();
  if (!node.domain.empty()) return nullptr;
  const auto found = kTable->find(node.op);
  return found != kTable->end() ? &found->second : nullptr;
}

// The input that `slot` of a fused node feeds. Fused bodies are flat, so no question recurses far.
const Value* FusedParameter(const Node& node, int slot) {
  if (node.domain != kPlanDomain || node.graph().function() != nullptr || IsCopy(node) ||
      IsHostWait(node) || node.op == kRelayoutOp) {
    return nullptr;
  }
  const Function* function = node.graph().model().FindFunction(node);
  if (function == nullptr || slot >= std::ssize(function->body.inputs())) return nullptr;
  return function->body.inputs()[slot];
}

// Every path from the parameter is elementwise, so element i of it reaches only element i of the
// one output.
bool FlowsElementwise(const Value& parameter) {
  const Graph& body = parameter.graph();
  if (body.outputs().size() != 1) return false;
  absl::flat_hash_set<const Value*> reached = {&parameter};
  for (const Node& node : body.nodes()) {
    const Traits* traits = FindTraits(node);
    // The kernel of a fused product or normalisation writes in an order of its own.
    if (traits == nullptr || (traits->in_place == 0 && !node.Is("Transpose"))) return false;
    for (int slot = 0; slot < node.num_inputs(); ++slot) {
      if (!reached.contains(node.input(slot))) continue;
      if (!Has(traits->in_place, slot)) return false;
      reached.insert(node.output());
    }
  }
  return true;
}

bool IsTrainingDropout(const Node& node) {
  if (!node.Is("Dropout") || node.input(2) == nullptr) return false;
  const Value& mode = *node.input(2);
  const Tensor* flag = mode.constant();
  if (mode.producer() != nullptr && mode.producer()->Is("Constant")) {
    flag = mode.producer()->Get<Tensor>("value");
  }
  return flag == nullptr || flag->byte_size() != 1 || !flag->has_data() || *flag->data<char>() != 0;
}

}  // namespace

bool IsKnownOp(const Node& node) {
  const Traits* traits = FindTraits(node);
  if (traits != nullptr && node.opset() >= traits->since) return true;
  if (node.graph().model().FindFunction(node) != nullptr) return true;
  if (node.domain == kPlanDomain) return IsCopy(node) || IsHostWait(node) || node.op == kRelayoutOp;
  return node.domain.starts_with("ai.onnx.") &&
         SinceVersion(node.domain, node.op, node.opset()).has_value();
}

bool IsControlFlow(const Node& node) { return node.Is("If") || node.Is("Loop") || node.Is("Scan"); }

bool IsRandom(const Node& node) {
  std::vector<const Graph*> pending;
  absl::flat_hash_set<const Function*> seen;
  const auto check = [&](const Node& inner) {
    pending.insert(pending.end(), inner.subgraphs().begin(), inner.subgraphs().end());
    if (const Traits* traits = FindTraits(inner)) return traits->random || IsTrainingDropout(inner);
    const Function* function = inner.graph().model().FindFunction(inner);
    if (function != nullptr && seen.insert(function).second) pending.push_back(&function->body);
    return false;
  };
  if (check(node)) return true;
  while (!pending.empty()) {
    const Graph* graph = pending.back();
    pending.pop_back();
    for (const Node& inner : graph->nodes()) {
      if (check(inner)) return true;
    }
  }
  return false;
}

bool IsHostSlot(const Node& node, int slot) {
  if (const Traits* traits = FindTraits(node)) return Has(traits->host, slot);
  const Value* parameter = FusedParameter(node, slot);
  return parameter != nullptr && std::ranges::any_of(parameter->uses(), [](const Use& use) {
           return IsHostSlot(*use.node, use.slot);
         });
}

bool IsShapeOnlySlot(const Node& node, int slot) {
  if (const Traits* traits = FindTraits(node)) return Has(traits->shape_only, slot);
  return IsHostWait(node);
}

bool IsView(const Node& node) {
  const Traits* traits = FindTraits(node);
  return traits != nullptr && traits->view;
}

bool MayWorkInPlace(const Node& node, int slot) {
  // The same value in another slot must be read elementwise too.
  const auto elementwise = [&](int candidate) {
    if (const Traits* traits = FindTraits(node)) return Has(traits->in_place, candidate);
    const Value* parameter = FusedParameter(node, candidate);
    return parameter != nullptr && FlowsElementwise(*parameter);
  };
  if (!elementwise(slot)) return false;
  for (int other = 0; other < node.num_inputs(); ++other) {
    if (other != slot && node.input(other) == node.input(slot) && !elementwise(other)) return false;
  }
  return true;
}

}  // namespace onnxopt
