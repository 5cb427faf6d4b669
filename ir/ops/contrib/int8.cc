// What the 8-bit quantisers write. Products stay exact integer products; the rest is computed in
// float, between a DequantizeLinear and a QuantizeLinear.
#include <algorithm>
#include <climits>
#include <numeric>

#include "ir/ops/contrib/contrib.h"
#include "onnxopt/axes.h"

namespace onnxopt::contrib {
namespace {

constexpr DType kFloat = DType::kFloat32;

// The input `slot`, which its scale and its zero point follow.
Value* Real(Expansion& b, int slot) {
  NeedOpset(b, 11);
  return b.Add("DequantizeLinear", {b.input(slot), b.input(slot + 1), b.input(slot + 2)});
}

// By the scale in `slot` and the zero point after it. Without that, the type is the first input's.
Value* Levels(Expansion& b, Value* x, int slot) {
  if (!b.in().has(slot)) return Refuse(b, "a result without a scale");
  Value* zero = b.in().has(slot + 1) ? b.input(slot + 1) : b.Number(0);
  return b.Add("QuantizeLinear", {x, b.input(slot), zero});
}

// "QLinearAdd" is Add.
std::string_view PlainName(const Expansion& b) {
  return std::string_view(b.node().op).substr(std::string_view("QLinear").size());
}

Value* ExpandUnary(Expansion& b) {
  return Levels(b, b.Add(PlainName(b), {Real(b, 0)}, AttributesBut(b.node(), {})), 3);
}

Value* ExpandBinary(Expansion& b) {
  if (!b.in().has(3) || !b.in().has(4)) return Refuse(b, "an omitted operand");
  return Levels(b, b.Add(PlainName(b), {Real(b, 0), Real(b, 3)}), 6);
}

Value* ExpandQuantizedWhere(Expansion& b) {
  return Levels(b, b.Add("Where", {b.input(0), Real(b, 1), Real(b, 4)}), 7);
}

Value* ExpandQuantizedConcat(Expansion& b) {
  if (b.in().size() % 3 != 2) return Refuse(b, "an operand without its scale and zero point");
  std::vector<Value*> parts;
  for (int slot = 2; slot < b.in().size(); slot += 3) parts.push_back(Real(b, slot));
  return Levels(b, Concat(b, parts, b.node().GetInt("axis", 0)), 0);
}

Value* ExpandQuantizedPool(Expansion& b) {
  const bool last = b.node().GetInt("channels_last", 0) != 0;
  const int64_t rank = ImageRank(b, 0);
  if (last && rank < 0) return Refuse(b, "an input of unknown rank");
  Value* x = last ? ChannelsFirst(b, Real(b, 0), rank) : Real(b, 0);
  Value* y = b.Add(PlainName(b), {x}, AttributesBut(b.node(), {"channels_last"}));
  return Levels(b, last ? ChannelsLast(b, y, rank) : y, 3);
}

Value* ExpandQuantizedMean(Expansion& b) {
  Value* y = b.AlongAxes("ReduceMean", Real(b, 0), b.node().GetInts("axes"));
  y->producer()->SetAttribute({"keepdims", b.node().GetInt("keepdims", 1)});
  return Levels(b, y, 3);
}

// Its attribute says which Softmax it was. Before opset 13, that took all axes from `axis` on.
Value* ExpandQuantizedSoftmax(Expansion& b) {
  Value* x = Real(b, 0);
  const bool joins = b.node().GetInt("opset", 13) < 13;
  const int64_t axis = b.node().GetInt("axis", -1);
  const auto softmax = [&](Value* of, int64_t along) {
    return b.Add("Softmax", {of}, {{"axis", along}});
  };
  if (joins == (b.opset() < 13) || axis == -1) return Levels(b, softmax(x, axis), 3);
  if (joins) {
    Value* rows = softmax(b.Add("Flatten", {x}, {{"axis", axis}}), 1);
    return Levels(b, b.Op("Reshape", rows, b.Op("Shape", x)), 3);
  }
  const absl::StatusOr<int> along = NormalizeAxis(axis, b.rank());
  if (!along.ok()) return Refuse(b, "axis=", axis, " of ", b.in()[0].ToString());
  std::vector<int64_t> order(b.rank());
  std::iota(order.begin(), order.end(), 0);
  std::swap(order[*along], order.back());
  return Levels(b, Permute(b, softmax(Permute(b, x, order), -1), order), 3);
}

Value* ExpandQuantizedConv(Expansion& b) {
  NeedOpset(b, 10);
  const bool last = b.node().GetInt("channels_last", 0) != 0;
  const int64_t rank = ImageRank(b, 3);
  if (last && rank < 0) return Refuse(b, "an input of unknown rank");
  std::vector<Value*> inputs = b.inputs();
  if (last) inputs[0] = ChannelsFirst(b, inputs[0], rank);
  Value* y = b.Add("QLinearConv", inputs, AttributesBut(b.node(), {"channels_last"}));
  return last ? ChannelsLast(b, y, rank) : y;
}

Value* ExpandDynamicProduct(Expansion& b) {
  NeedOpset(b, 11);
  const Node& a = b.AddNode("DynamicQuantizeLinear", {b.input(0)}, 3);
  Value* y = MultiplyLevels(b, {a.output(0), a.output(1), a.output(2)},
                            {b.input(1), b.input(2), b.input(3)});
  return Plus(b, y, b.input(4));
}

Value* ExpandProductToFloat(Expansion& b) {
  NeedOpset(b, 10);
  Value* y =
      MultiplyLevels(b, {b.input(0), b.input(2), b.input(4)}, {b.input(1), b.input(3), b.input(5)});
  return Plus(b, b.in().dtype(2) == kFloat ? y : b.Cast(y, b.in().dtype(2)), b.input(6));
}

Value* ExpandQuantizedGemm(Expansion& b) {
  NeedOpset(b, 10);
  const auto operand = [&](int slot, const char* flag) {
    return b.node().GetInt(flag, 0) != 0 ? Permute(b, b.input(slot), {1, 0}) : b.input(slot);
  };
  Value* sums =
      b.Add("MatMulInteger", {operand(0, "transA"), operand(3, "transB"), b.input(2), b.input(5)});
  sums = Plus(b, sums, b.input(6));
  Value* factor = b.Op("Mul", b.input(1), b.Scalar(kFloat, b.node().GetFloat("alpha", 1)));
  factor = b.Op("Mul", factor, b.input(4));
  if (b.in().has(7) != b.in().has(8)) return Refuse(b, "only one of y_scale and y_zero_point");
  if (!b.in().has(7)) return b.Op("Mul", b.Cast(sums, kFloat), factor);
  return Requantize(b, sums, b.Op("Div", factor, b.input(7)), b.input(8));
}

// ONNX Runtime also rounds the state to 8 bits at each step, over as many samples as a thread
// happens to have. Here the state stays in float.
Value* ExpandQuantizedLstm(Expansion& b) {
  NeedOpset(b, 11);
  std::vector<Value*> inputs = b.inputs();
  if (inputs.size() < 12 || std::count(inputs.begin() + 8, inputs.end(), nullptr) > 0) {
    return Refuse(b, "an omitted scale or zero point");
  }
  for (const int slot : {1, 2}) {
    const auto by_gate = [&](Value* x) { return Reshape(b, x, {0, -1, 1}); };
    Value* levels = b.Cast(Permute(b, inputs[slot], {0, 2, 1}), kFloat);
    levels = b.Op("Sub", levels, by_gate(b.Cast(inputs[7 + 2 * slot], kFloat)));
    inputs[slot] = b.Op("Mul", levels, by_gate(inputs[6 + 2 * slot]));
  }
  inputs.resize(8);
  inputs[0] =
      b.Add("DequantizeLinear", b.AddNode("DynamicQuantizeLinear", {inputs[0]}, 3).outputs());
  const Node& lstm = b.AddNode("LSTM", inputs, 3, AttributesBut(b.node(), {}));
  for (const int slot : {1, 2}) b.SetResult(slot, lstm.output(slot));
  return lstm.output(0);
}

Work QuantizedLstmWork(const Operands& in, double /*results*/) {
  const double steps = EstimateAxis(in[0], 0);
  Work work =
      Dense(steps * EstimateAxis(in[0], 1) * (EstimateElements(in[1]) + EstimateElements(in[2])));
  work.steps = static_cast<int>(std::clamp(steps, 1.0, 1e9));
  return work;
}

// They had more types than ONNX's operators of the same names, until opset 21.
Value* ExpandConversion(Expansion& b) {
  const bool quantizes = b.node().op == "QuantizeLinear";
  const DType levels = !quantizes ? b.dtype() : b.in().has(2) ? b.in().dtype(2) : DType::kUint8;
  const std::optional<Dims> scale = b.in()[1].dims();
  const bool by_axis = !scale || ElementCount(*scale) != 1;
  NeedOpset(b, BitWidth(levels) != 8 && levels != DType::kInt32 ? 21
               : b.in().dtype(1) != kFloat                      ? 19
               : by_axis                                        ? 13
                                                                : 10);
  return b.Add(b.node().op, b.inputs(),
               by_axis ? AttributesBut(b.node(), {}) : std::vector<Attribute>());
}

}  // namespace

Value* MultiplyLevels(Expansion& b, const Factor& left, const Factor& right) {
  Value* sums = b.Add("MatMulInteger", {left.levels, right.levels, left.zero, right.zero});
  Value* scale = b.Add("Mul", {b.Cast(left.scale, kFloat), b.Cast(right.scale, kFloat)});
  return b.Op("Mul", b.Cast(sums, kFloat), scale);
}

void AddInt8Ops(OpRegistry& ops) {
  // clang-format off
  const auto add = [&](const char* op, int required, int most, Value* (*expand)(Expansion&),
                       std::vector<Attribute> attributes = {}, Cost cost = {}, uint32_t traits = 0) {
    Define(ops, {.name = absl::StrCat("com.microsoft:", op), .inputs = {.required = required, .most = most},
                 .attributes = std::move(attributes), .infer = ByExpansion, .traits = kTypeBound | traits,
                 .cost = std::move(cost), .expand = expand});
  };
  add("QuantizeLinear", 2, 3, ExpandConversion, {Integer("axis", 1)}, {}, kHostKernel);
  add("DequantizeLinear", 2, 3, ExpandConversion, {Integer("axis", 1)}, {}, kHostKernel);

  add("QLinearAdd", 2, 8, ExpandBinary);
  add("QLinearMul", 2, 8, ExpandBinary);
  add("QLinearLeakyRelu", 2, 5, ExpandUnary, {{"alpha", 0.01F}});
  add("QLinearSigmoid", 2, 5, ExpandUnary);
  add("QLinearSoftmax", 2, 5, ExpandQuantizedSoftmax, {Required("opset"), Integer("axis", -1)});
  add("QLinearWhere", 9, 9, ExpandQuantizedWhere);
  add("QLinearConcat", -1, INT_MAX, ExpandQuantizedConcat, {Required("axis")});
  add("QLinearReduceMean", 2, 5, ExpandQuantizedMean, {Required("axes"), Required("keepdims")});
  add("QLinearGlobalAveragePool", 5, 5, ExpandQuantizedPool, {Integer("channels_last")});
  add("QLinearAveragePool", 2, 5, ExpandQuantizedPool,
      WindowAttributes({Integer("ceil_mode"), Integer("channels_last"), Integer("count_include_pad")}));
  add("QLinearConv", 8, 9, ExpandQuantizedConv,
      WindowAttributes({Integer("channels_last"), Integer("group", 1)}), {.work = FilterWork<3>});

  const Cost product = {.work = ProductWork};
  add("DynamicQuantizeMatMul", 3, 5, ExpandDynamicProduct, {}, product);
  add("MatMulIntegerToFloat", 4, 7, ExpandProductToFloat, {}, product);
  add("QGemm", 6, 9, ExpandQuantizedGemm, {{"alpha", 1.0F}, Integer("transA"), Integer("transB")}, product);
  add("DynamicQuantizeLSTM", 3, 12, ExpandQuantizedLstm,
      {Reals("activation_alpha"), Reals("activation_beta"), {"activations", std::vector<std::string>()},
       {"clip", 0.0F}, Text("direction", "forward"), Integer("hidden_size"), Integer("input_forget")},
      {.work = QuantizedLstmWork});
  // clang-format on
}

}  // namespace onnxopt::contrib
