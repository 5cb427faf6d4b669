#include <algorithm>

#include "passes/fusion/match_util.h"

namespace onnxopt {
namespace {

// The length of the last axis of the right operand.
std::optional<Dim> ColumnsOf(const Match& m) {
  if (IsQuantizedProduct(m.root())) return m.root().GetInt("N", 0);
  const std::optional<Shape>& whole = m.fact(*m.root().input(1)).shape;
  return whole && !whole->empty() ? std::optional(whole->back()) : std::nullopt;
}

bool FitsAsBias(const Value& vector, const Match& m) {
  const std::optional<Shape>& shape = m.fact(vector).shape;
  return shape && shape->size() == 1 && shape->back() == ColumnsOf(m);
}

bool FitsAsScale(const Value& scale, const Match& m) {
  const std::optional<Dims> dims = m.fact(scale).dims();
  return FitsAsBias(scale, m) || (dims && dims->size() <= 1 && ElementCount(*dims) == 1);
}

// A broadcast that may enlarge the product is right too, since the kernels then repeat it. One
// that is known to do so would only waste work.
bool FitsAsResidual(const Value& residual, const Value& so_far, const Match& m) {
  if (FloatScalar(&residual, m)) return false;
  if (SameShape(residual, so_far, m)) return true;
  const std::optional<Shape>& added = m.fact(residual).shape;
  const std::optional<Shape>& product = m.fact(so_far).shape;
  if (m.root().Is("Conv") || !added || !product || added->empty() ||
      added->size() > product->size() || !(added->back() == product->back())) {
    return false;
  }
  for (size_t i = 1; i <= added->size(); ++i) {
    if ((*product)[product->size() - i] == Dim(1) && !((*added)[added->size() - i] == Dim(1))) {
      return false;
    }
  }
  return true;
}

struct ProductPatterns {
  const Capture left, right, so_far, addend, unpacked;
  const Pattern core = Op("MatMul Gemm Conv com.microsoft:MatMulNBits com.microsoft:MatMulBnb4",
                          left, right, Rest());
  const Pattern host_core = AnyOf({core, Op("MatMulInteger", left, right, Rest())});
  const Pattern to_float = Op("Cast", so_far).With("to", static_cast<int64_t>(DType::kFloat32));
  const Pattern scaling = Op("Mul", so_far, addend.If("a scale", FitsAsScale));
  const Pattern dequantized =
      OneUse(Op("DequantizeLinear com.microsoft:DequantizeLinear")).As(unpacked);
  const Pattern weights = AnyOf({dequantized, OneUse(Op("Transpose", dequantized))});
  const Pattern bias = Op("Add", so_far, addend.If("a bias", FitsAsBias));
  const Pattern residual =
      Op("Add", so_far, addend.If("a residual", [this](const Value& v, const Match& m) {
        return FitsAsResidual(v, *m[so_far], m);
      }));
};

const ProductPatterns& Products() {
  static const auto* const kPatterns = new ProductPatterns;
  return *kPatterns;
}

void TakePackedWeights(ProductMatch& match, Match& m) {
  const ProductPatterns& p = Products();
  Value& right = *m.root().input(1);
  Match longer = m;
  if ((!m.root().Is("MatMul") && !m.root().Is("Gemm")) || !longer.Take(p.weights, right)) return;
  bool transposed = m.root().GetInt("transB", 0) != 0;
  if (&right != longer[p.unpacked]) {
    const absl::Span<const int64_t> order = right.producer()->GetInts("perm");
    transposed ^= order.empty() || order[0] == 1;
  }
  Node& dequantize = *longer[p.unpacked]->producer();
  if (!ReadDequantizedMatrix({dequantize, m.shapes()}, transposed).ok()) return;
  m = longer;
  match.dequantize = &dequantize;
  match.transposed = transposed;
}

// `has_bias` says that the operator has a place of its own for that.
void TakeEpilogue(ProductMatch& match, DType dtype, bool has_bias, Match& m) {
  const ProductPatterns& p = Products();
  const auto take_addend = [&](const Pattern& add) -> Value* {
    Value* sum = m.TakeReader(add, p.so_far, *match.result);
    if (sum == nullptr) return nullptr;
    match.result = sum;
    return m[p.addend];
  };
  if (!has_bias) match.bias = take_addend(p.bias);
  match.residual = take_addend(p.residual);
  if (const std::optional<Activation> activation = TakeActivation(match.result, dtype, m)) {
    match.activation = *activation;
    if (match.residual == nullptr) {
      match.residual = take_addend(p.residual);
      match.residual_last = match.residual != nullptr;
    }
  }
}

bool ReadsOperands(const FusedCall& call, const ProductMatch& match) {
  const absl::Span<Value* const> inputs = match.product->inputs();
  return AreOperands(call, match.dequantize ? match.dequantize->inputs() : inputs.subspan(1, 1)) &&
         AreOperands(call, inputs.subspan(2)) &&
         AreOperands(call, {inputs[0], match.scale, match.bias, match.residual});
}

// A body's own values have no facts, but those of packed weights follow from the call's operands.
Shapes ProductFacts(const FusedCall& call, const Shapes& shapes) {
  Shapes facts = call.OperandFacts(shapes);
  for (const Node& node : call.body().nodes()) {
    if (node.op != "DequantizeLinear" && !node.Is("Transpose")) continue;
    std::vector<const Fact*> inputs;
    for (const Value* input : node.inputs()) inputs.push_back(input ? &facts[*input] : nullptr);
    const absl::StatusOr<std::vector<Fact>> results = InferOutputs(node, inputs);
    if (results.ok() && node.output() != nullptr) facts.Mutable(*node.output()) = results->front();
  }
  return facts;
}

}  // namespace

const Pattern& ProductCore() { return Products().core; }

absl::StatusOr<ProductMatch> GrowProduct(Match& m) {
  const ProductPatterns& p = Products();
  const DType dtype = m.fact(p.left).dtype;
  if (!IsFusableFloat(dtype)) return Unsupported("it is not of float, float16 or bfloat16");
  ProductMatch match = {.product = &m.root(), .result = m.root().output()};
  const bool is_quantized = IsQuantizedProduct(m.root());
  TakePackedWeights(match, m);
  if (RankOf(*m[p.left], m) < 2 || (!is_quantized && RankOf(*m[p.right], m) < 2)) return match;

  TakeEpilogue(match, dtype, is_quantized ? m.root().input(5) != nullptr : !m.root().Is("MatMul"),
               m);
  return match;
}

const Pattern& HostProductCore() { return Products().host_core; }

absl::StatusOr<ProductMatch> GrowHostProduct(Match& m) {
  const ProductPatterns& p = Products();
  const Node& root = m.root();
  const bool has_matrix = m.fact(p.right).source == Source::kWeights && m.fact(p.right).rank() == 2;
  if (root.Is("MatMulInteger")) {
    ProductMatch match = {.product = &m.root()};
    Value* real = has_matrix && RankOf(*m[p.left], m) >= 2
                      ? m.TakeReader(p.to_float, p.so_far, *root.output())
                      : nullptr;
    if (real != nullptr) match.result = m.TakeReader(p.scaling, p.so_far, *real);
    if (match.result == nullptr)
      return Unsupported("it has no constant matrix, or its sums are not scaled");
    match.scale = m[p.addend];
    TakeEpilogue(match, DType::kFloat32, /*has_bias=*/false, m);
    return match;
  }
  RETURN_IF_ERROR(CheckVariant(root));
  ASSIGN_OR_RETURN(const ProductMatch match, GrowProduct(m));
  const bool is_plain = root.GetInt("transA", 0) == 0 && root.GetFloat("alpha", 1) == 1 &&
                        root.GetFloat("beta", 1) == 1;
  if (match.dequantize != nullptr ? is_plain : IsQuantizedProduct(root)) return match;
  if (root.Is("MatMul") && has_matrix && match.result != root.output()) return match;
  return Unsupported("it has no packed weights, and no constant ones with an epilogue");
}

absl::StatusOr<ProductMatch> ReadHostProductCall(const FusedCall& call, const Shapes& shapes) {
  ASSIGN_OR_RETURN(const auto matches,
                   MatchBody(call, ProductFacts(call, shapes), HostProductCore(), GrowHostProduct));
  if (matches.size() > 1 || !ReadsOperands(call, matches[0])) return UnknownBody(call);
  return matches[0];
}

absl::StatusOr<std::vector<ProductMatch>> ReadProductCall(const FusedCall& call,
                                                          const Shapes& shapes) {
  const Shapes facts = ProductFacts(call, shapes);
  ASSIGN_OR_RETURN(auto matches, MatchBody(call, facts, ProductCore(), GrowProduct));
  for (const ProductMatch& match : matches) {
    const Node& product = *match.product;
    const bool shares =
        MayShareLaunch(match, facts, &call) && product.input(0) == matches[0].product->input(0);
    if ((matches.size() > 1 && !shares) || !ReadsOperands(call, match)) {
      return UnknownBody(call);
    }
  }
  return matches;
}

absl::StatusOr<std::optional<QuantizedMatrix>> ReadPackedWeights(const ProductMatch& match,
                                                                 const Node& node,
                                                                 const Shapes& shapes) {
  const Node& source = match.dequantize != nullptr ? *match.dequantize : *match.product;
  if (match.dequantize == nullptr && !IsQuantizedProduct(source)) return std::nullopt;
  RETURN_IF_ERROR(CheckVariant(source));
  if (&source == &node) return ReadQuantizedProduct({node, shapes});
  const FusedCall call(node);
  const Shapes facts = call.OperandFacts(shapes);
  const Operands in(source, facts);
  ASSIGN_OR_RETURN(QuantizedMatrix m, match.dequantize ? ReadDequantizedMatrix(in, match.transposed)
                                                       : ReadQuantizedProduct(in));
  for (int* slot : {&m.levels.slot, &m.scales.slot, &m.zeros.slot, &m.groups_slot, &m.bias_slot}) {
    if (*slot >= 0) *slot = call.InputSlot(source.input(*slot));
  }
  return m;
}

bool MayShareLaunch(const ProductMatch& match, const Shapes& shapes, const FusedCall* call) {
  const auto is_fixed = [&](const Value& value) {
    const Value* outer = call != nullptr ? call->Operand(value) : &value;
    return outer != nullptr && outer->initializer() != nullptr && !outer->is_input();
  };
  const Value& right = *match.product->input(1);
  if (!match.product->Is("MatMul") || match.residual != nullptr ||
      match.activation.kind != Activation::Kind::kNone || !is_fixed(right) ||
      (match.bias != nullptr && !is_fixed(*match.bias)) ||
      shapes[*match.product->input(0)].rank() < 2) {
    return false;
  }
  const std::optional<Dims> dims = shapes[right].dims();
  const auto packs = [](int64_t size) { return size > 0 && size <= kMaxPackedAxis; };
  // Kernels store eight columns at a time.
  return dims && dims->size() == 2 && std::ranges::all_of(*dims, packs) &&
         (*dims)[0] * (*dims)[1] < kMaxPackedWeights && (*dims)[1] % 8 == 0 &&
         match.product->input(0) != &right;
}

}  // namespace onnxopt
