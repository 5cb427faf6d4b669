// A level less its zero point lies within 255 of zero, so it survives the 11 bits to which TF32
// rounds the operands of a product, and a float adds such products exactly up to 2^24. That is why
// the scales stay outside the product.
#include "passes/legalize/integers.h"

#include <algorithm>
#include <cmath>

#include "onnxopt/elements.h"
#include "onnxopt/op.h"
#include "onnxopt/status.h"
#include "passes/legalize/cure.h"

namespace onnxopt {
namespace {

constexpr double kWrapsAt = 0x1p31;

bool CastsToFloats(const Use& use) {
  const auto to = static_cast<DType>(use.node->GetInt("to", 0));
  return use.node->Is("Cast") && (to == DType::kFloat32 || IsHalf(to));
}

bool IsOnlyReadAsFloats(const Value& value) {
  return std::ranges::all_of(value.uses(), [](const Use& use) {
    return CastsToFloats(use) || (use.node->Is("DequantizeLinear") && use.slot == 0);
  });
}

// The Add that alone reads `sums`, if any, with the slot of its other operand.
std::optional<Use> FindBias(const Value& sums) {
  if (sums.uses().size() != 1 || !sums.uses()[0].node->Is("Add")) return std::nullopt;
  return Use{sums.uses()[0].node, 1 - sums.uses()[0].slot};
}

// Empty unless the value is a constant, perhaps under another shape.
std::optional<std::vector<double>> ConstantsOf(const Value* value) {
  value = Unviewed(value);
  if (value->constant() == nullptr) return std::nullopt;
  absl::StatusOr<std::vector<double>> elements = ReadDoubles(*value->constant());
  return elements.ok() ? std::optional(*std::move(elements)) : std::nullopt;
}

// How far a level of the input `slot` can be from its zero point.
double Reach(const Operands& in, int slot) {
  const std::optional<std::vector<double>> zeros =
      in.has(slot + 2) ? in.Reals(slot + 2) : std::vector<double>{0};
  if (!zeros || zeros->empty()) return 255;
  const double least = in.dtype(slot) == DType::kInt8 ? -128 : 0;
  return std::max(std::ranges::max(*zeros) - least, least + 255 - std::ranges::min(*zeros));
}

// The most that the magnitude of a sum can be. Infinite where the number of its terms is unknown.
double BoundSums(const Operands& in) {
  const Shape* left = in.shape(0);
  const Shape* right = in.shape(1);
  std::optional<int64_t> terms;
  if (right != nullptr && !right->empty()) {
    terms = in.node().Is("ConvInteger") ? Product(absl::MakeSpan(*right).subspan(1)).constant()
                                        : right->end()[right->size() > 1 ? -2 : -1].constant();
  }
  if (!terms && in.node().Is("MatMulInteger") && left != nullptr && !left->empty()) {
    terms = left->back().constant();
  }
  return terms ? static_cast<double>(*terms) * Reach(in, 0) * Reach(in, 1) : INFINITY;
}

bool IsOneNumber(const Fact& fact) { return fact.rank() <= 1 && fact.byte_size() == 1; }

// The input `slot` less its zero point. A weight stays in 8 bits in the file, and ONNX Runtime
// folds these nodes as it loads.
Value* Centred(Expansion& b, int slot, DType dtype, bool may_dequantize) {
  const std::optional<std::vector<double>> zeros = b.in().Reals(slot + 2);
  const bool is_centred =
      !b.in().has(slot + 2) || (zeros && std::ranges::count(*zeros, 0) == std::ssize(*zeros));
  const bool is_one = IsOneNumber(b.in()[slot + 2]);
  if (!is_centred && is_one && may_dequantize && b.in()[slot].source != Source::kWeights) {
    return b.Add("DequantizeLinear", {b.input(slot), b.Scalar(dtype, 1), b.input(slot + 2)});
  }
  Value* levels = b.Add("Cast", {b.input(slot)}, {{"to", static_cast<int64_t>(dtype)}});
  if (is_centred) return levels;
  Value* zero = b.Cast(b.input(slot + 2), dtype);
  if (!is_one && b.node().Is("ConvInteger")) {
    Dims by_filter(b.in()[1].rank(), 1);
    by_filter[0] = -1;
    zero = b.Op("Reshape", zero, b.Ints(by_filter));
  }
  return b.Op("Sub", levels, zero);
}

// ONNX Runtime folds the second operand of a Mul or an Add into the weights of the Conv before it.
// They would then be whole no more.
void PutSecond(const Value& value) {
  for (const Use use : std::vector(value.uses().begin(), value.uses().end())) {
    if ((!use.node->Is("Mul") && !use.node->Is("Add")) || use.slot != 0) continue;
    Value* first = use.node->input(0);
    use.node->SetInput(0, use.node->input(1));
    use.node->SetInput(1, first);
  }
}

}  // namespace

absl::StatusOr<Body> MultiplyInFloats(const Node& node, const Shapes& shapes, Whole& whole) {
  Expansion b(node, shapes, node.graph().model().opset());
  if (const std::optional<Dispute> dispute = FindDispute(b.in())) {
    return Unsupported("runtimes disagree on ", dispute->subject);
  }
  if (!b.in().has(0) || !b.in().has(1) || node.output() == nullptr ||
      (b.in().has(2) && !IsOneNumber(b.in()[2]))) {
    return Unsupported("its first operand needs a single zero point");
  }
  const double bound = BoundSums(b.in());
  const std::optional<Use> bias = FindBias(*node.output());
  const bool may_round =
      bound < kWrapsAt && IsOnlyReadAsFloats(*(bias ? bias->node : &node)->output());
  const bool convolves = node.Is("ConvInteger");
  if (convolves && !may_round) {
    return Unsupported("its sums must be exact, and those of a Conv need not be");
  }
  // ONNX Runtime quantises the weights of a Conv, or of a MatMul with a bias, that follows a
  // DequantizeLinear.
  const bool may_dequantize = may_round && !convolves && !bias;
  const DType dtype = may_round ? DType::kFloat32 : DType::kFloat64;
  Value* left = Centred(b, 0, dtype, may_dequantize);
  Value* right = Centred(b, 1, dtype, may_dequantize);
  Value* sums = b.Add(convolves ? "Conv" : "MatMul", {left, right},
                      {node.attributes().begin(), node.attributes().end()});
  // Winograd's method and Fourier's give no whole numbers.
  if (convolves && b.opset() >= 11) sums = b.Op("Round", sums);
  if (bound >= kWrapsAt) {
    // Only a cast from an integer wraps. The Add, which leaves the low half as it is, keeps ONNX
    // Runtime from making one cast of the two.
    sums = b.Op("Add", b.Cast(sums, DType::kInt64), b.Scalar(DType::kInt64, 0x1p32));
  }
  b.SetResult(0, b.Cast(sums, DType::kInt32));

  const auto biases = bias ? ConstantsOf(bias->node->input(bias->slot)) : std::nullopt;
  const auto is_safe = [&](double addend) { return bound + std::abs(addend) < kWrapsAt; };
  whole = biases && std::ranges::all_of(*biases, is_safe) ? Whole::kSumsBeforeBias : Whole::kSums;
  if (!may_round) whole = Whole::kNo;
  return std::move(b).Finish();
}

void SkipIntegers(Node& cast, Whole whole, Namer& namer) {
  Graph& graph = cast.graph();
  Value* floats = cast.input(0);
  Node* rounding = floats->producer();
  const bool follows_conv = whole != Whole::kLevels && !rounding->Is("MatMul");
  if (whole != Whole::kLevels && rounding->Is("Round")) floats = rounding->input(0);

  Value& integers = *cast.output();
  const std::optional<Use> bias = FindBias(integers);
  if (whole == Whole::kSumsBeforeBias && bias &&
      std::ranges::all_of(bias->node->output()->uses(), CastsToFloats)) {
    Node& add = *bias->node;
    Node& widen = add.graph().AddNode("Cast", {add.input(bias->slot)},
                                      {namer.ValueName(integers.name + "_bias")}, &add);
    widen.name = namer.NodeName(cast.name + "_bias");
    widen.SetAttribute({"to", static_cast<int64_t>(DType::kFloat32)});
    add.SetInput(0, widen.output());
    add.SetInput(1, floats);
    add.output()->type = {};
  }
  // The casts that are left have nothing to do, and simplify removes them.
  for (const Use use : std::vector(integers.uses().begin(), integers.uses().end())) {
    if (!CastsToFloats(use)) continue;
    use.Set(floats);
    if (follows_conv) PutSecond(*use.node->output());
  }
  if (!IsUnread(cast)) return;
  graph.EraseNode(cast);
  if (IsUnread(*rounding)) graph.EraseNode(*rounding);
}

}  // namespace onnxopt
