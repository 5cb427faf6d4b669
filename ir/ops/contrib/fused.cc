// Activations, and products and convolutions with what ONNX Runtime's optimisers join to them.
#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>
#include <numeric>

#include "ir/ops/contrib/contrib.h"

namespace onnxopt::contrib {
namespace {

Value* Gelu(Expansion& b, Value* x, bool by_tanh) {
  if (b.opset() >= 20) return b.Add("Gelu", {x}, {Text("approximate", by_tanh ? "tanh" : "none")});
  Value* curve = nullptr;
  if (by_tanh) {
    Value* cubic = b.Op("Add", x, b.Op("Mul", b.Op("Mul", b.Op("Mul", x, x), x), 0.044715));
    curve = b.Op("Tanh", b.Op("Mul", cubic, std::sqrt(2 / std::numbers::pi)));
  } else {
    curve = b.Op("Erf", b.Op("Div", x, std::numbers::sqrt2));
  }
  return b.Add("Mul", {b.Op("Mul", x, 0.5), b.Op("Add", curve, 1.0)});
}

absl::Status InferBiased(Site& site) {
  for (int slot = 1; site.shape(0) != nullptr && slot < site.size(); ++slot) {
    RETURN_IF_ERROR(site.CheckBroadcastsTo(slot, *site.shape(0)));
  }
  return site.Set(site[0].shape);
}

Value* ExpandGelu(Expansion& b) {
  NeedOpset(b, 9);
  return Gelu(b, Plus(b, b.input(0), b.input(1)), b.node().op == "FastGelu");
}

absl::Status InferSplitGelu(Site& site) {
  RETURN_IF_ERROR(site.CheckRank(0, 3));
  RETURN_IF_ERROR(site.CheckShape(1, {site.dim(0, 2)}));
  if (Differ(FloorMod(site.dim(0, 2), 2), 0)) return Invalid("its last axis must be of even size");
  return site.Set(Shape{site.dim(0, 0), site.dim(0, 1), FloorDiv(site.dim(0, 2), 2)});
}

Value* ExpandSplitGelu(Expansion& b) {
  NeedOpset(b, 9);
  const int64_t half = std::max(KnownSize(b, 0, 2), KnownSize(b, 1, 0)) / 2;
  if (half < 1) return Refuse(b, "a last axis of unknown size");
  const auto halves = Split(b, b.Op("Add", b.input(0), b.input(1)), 2, {half, half});
  return b.Op("Mul", halves[0], Gelu(b, halves[1], false));
}

Value* ExpandTransposedProduct(Expansion& b) {
  std::array<Value*, 2> operands = {b.input(0), b.input(1)};
  for (const int slot : {0, 1}) {
    const std::string letter = slot == 0 ? "A" : "B";
    const bool batch = b.node().GetInt("transBatch" + letter, 0) != 0;
    const bool matrix = b.node().GetInt("trans" + letter, 0) != 0;
    const int rank = b.in()[slot].rank();
    if ((!batch && !matrix) || rank == 0 || rank == 1) continue;
    if (rank < 0) return Refuse(b, "transposing an operand of unknown rank");
    std::vector<int64_t> order(rank);
    std::iota(order.begin(), order.end(), 0);
    if (batch) std::rotate(order.begin(), order.begin() + 1, order.end() - 1);
    if (matrix) std::swap(order[rank - 2], order[rank - 1]);
    operands[slot] = Permute(b, operands[slot], order);
  }
  return b.Scale(b.Add("MatMul", operands), b.node().GetFloat("alpha", 1));
}

// The attribute `activation` names an operator, of which these are the attributes.
Value* Activated(Expansion& b, Value* x, std::vector<Attribute> parameters) {
  constexpr std::string_view kKnown[] = {"Clip",        "Elu",
                                         "HardSigmoid", "HardSwish",
                                         "LeakyRelu",   "ParametricSoftplus",
                                         "Relu",        "ScaledTanh",
                                         "Selu",        "Sigmoid",
                                         "Softplus",    "Softsign",
                                         "Tanh",        "ThresholdedRelu"};
  const std::string_view op = b.node().GetString("activation", "");
  if (op.empty()) return x;
  if (std::ranges::count(kKnown, op) == 0) return Refuse(b, "the activation '", op, "'");
  if (op == "HardSwish") {
    return b.Op("Mul", x, b.Add("HardSigmoid", {x}, {{"alpha", 1.0F / 6}, {"beta", 0.5F}}));
  }
  if (op != "Clip" || b.opset() < 11) return b.Add(op, {x}, std::move(parameters));
  std::vector<Value*> inputs = {x};
  for (const Attribute& bound : parameters) inputs.push_back(b.Number(std::get<float>(bound.data)));
  return b.Add(op, inputs);
}

Value* ExpandFusedGemm(Expansion& b) {
  constexpr std::string_view kPrefix = "activation";
  if (!b.in().has(2)) NeedOpset(b, 11);
  std::vector<Attribute> own, parameters;
  for (const Attribute& attribute : b.node().attributes()) {
    if (!attribute.name.starts_with(kPrefix)) own.push_back(attribute);
    if (attribute.name.starts_with("activation_")) {
      parameters.push_back({attribute.name.substr(kPrefix.size() + 1), attribute.data});
    }
  }
  return Activated(b, b.Add("Gemm", b.inputs(), std::move(own)), std::move(parameters));
}

Value* ExpandFusedConv(Expansion& b) {
  const bool clips = b.node().GetString("activation", "") == "Clip";
  std::vector<Attribute> parameters;
  if (const auto* given = b.node().Get<std::vector<float>>("activation_params")) {
    if (given->size() > 2) return Refuse(b, "more than two activation_params");
    if (!given->empty()) parameters.push_back({clips ? "min" : "alpha", given->front()});
    if (given->size() == 2) parameters.push_back({clips ? "max" : "beta", given->back()});
  }
  Value* y = b.Add("Conv", {b.input(0), b.input(1), b.input(2)},
                   AttributesBut(b.node(), {"activation", "activation_params"}));
  return Activated(b, Plus(b, y, b.input(3)), std::move(parameters));
}

// Its filters are channels-last too.
Value* ExpandNhwcConv(Expansion& b) {
  const int64_t rank = ImageRank(b, 1);
  if (rank < 0) return Refuse(b, "an input of unknown rank");
  Value* y = b.Add(
      "Conv", {ChannelsFirst(b, b.input(0), rank), ChannelsFirst(b, b.input(1), rank), b.input(2)},
      AttributesBut(b.node(), {}));
  return ChannelsLast(b, y, rank);
}

Value* ExpandNhwcMaxPool(Expansion& b) {
  NeedOpset(b, 12);
  const int64_t rank = ImageRank(b, 0);
  if (rank < 0) return Refuse(b, "an input of unknown rank");
  Value* y = b.Add("MaxPool", {ChannelsFirst(b, b.input(0), rank)}, AttributesBut(b.node(), {}));
  return ChannelsLast(b, y, rank);
}

}  // namespace

void AddFusedOps(OpRegistry& ops) {
  // clang-format off
  const auto alike = [](int required, int most) {
    return OpInputs{.required = required, .same_type = kEverySlot, .most = most};
  };
  for (const auto& [name, inputs] : {std::pair("com.microsoft:Gelu", alike(1, 1)),
                                     {"com.microsoft:BiasGelu", alike(2, 2)},
                                     {"com.microsoft:FastGelu", alike(1, 2)}}) {
    Define(ops, {.name = name, .inputs = inputs, .infer = InferBiased, .cost = {8}, .expand = ExpandGelu});
  }
  ops.Add({.name = "com.microsoft:QuickGelu", .inputs = alike(1, 1), .attributes = {{"alpha", 1.702F}},
           .traits = kElementwise | kForeign, .cost = {8},
           .expand = [](Expansion& b) {
             Value* gate = b.Op("Sigmoid", b.Op("Mul", b.input(0), b.Parameter("alpha")));
             return b.Op("Mul", b.input(0), gate);
           },
           .expands = Expands::kWideFloats, .expression = "$0 * Sigmoid($alpha * $0)"});
  Define(ops, {.name = "com.microsoft:BiasSplitGelu", .inputs = alike(2, 2), .infer = InferSplitGelu,
               .cost = {8}, .expand = ExpandSplitGelu});
  Define(ops, {.name = "com.microsoft:BiasAdd", .inputs = alike(3, 3), .infer = InferBiased,
               .expand = [](Expansion& b) { return Plus(b, Plus(b, b.input(0), b.input(1)), b.input(2)); }});

  const Cost product = {.work = ProductWork};
  for (const char* name : {"com.microsoft:FusedMatMul", "com.microsoft:TransposeMatMul"}) {
    Define(ops, {.name = name, .inputs = alike(2, 2),
                 .attributes = {{"alpha", 1.0F}, Integer("transA"), Integer("transB"),
                                Integer("transBatchA"), Integer("transBatchB")},
                 .infer = ByExpansion, .cost = product, .expand = ExpandTransposedProduct});
  }
  Define(ops, {.name = "com.microsoft:FusedGemm", .inputs = alike(2, 3),
               .attributes = {{"alpha", 1.0F}, {"beta", 1.0F}, Integer("transA"), Integer("transB"),
                              Text("activation"), {"activation_alpha", 0.0F}, {"activation_beta", 0.0F},
                              {"activation_gamma", 0.0F}},
               .infer = ByExpansion, .cost = product, .expand = ExpandFusedGemm});
  Define(ops, {.name = "com.microsoft:FusedConv", .inputs = alike(2, 4),
               .attributes = WindowAttributes({Integer("group", 1), Text("activation"), Reals("activation_params")}),
               .infer = ByExpansion, .cost = {.work = FilterWork<1>}, .expand = ExpandFusedConv});
  Define(ops, {.name = "com.microsoft:NhwcConv", .inputs = alike(2, 3),
               .attributes = WindowAttributes({Integer("group", 1)}), .infer = ByExpansion,
               .cost = {.work = FilterWork<1>}, .expand = ExpandNhwcConv});
  Define(ops, {.name = "com.microsoft:NhwcMaxPool", .inputs = alike(1, 1),
               .attributes = WindowAttributes({Integer("ceil_mode"), Integer("storage_order")}),
               .infer = ByExpansion, .expand = ExpandNhwcMaxPool});
  // clang-format on
}

}  // namespace onnxopt::contrib
