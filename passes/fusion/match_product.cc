#include <algorithm>

#include "passes/fusion/match_util.h"

namespace onnxopt {
namespace {

// Whether the operand `vector` has rank one and the length of the last axis of the right operand.
bool FitsAsBias(const Value& vector, const Match& m) {
  const std::optional<Shape>& shape = m.fact(vector).shape;
  const std::optional<Shape>& whole = m.fact(*m.root().input(1)).shape;
  return shape && shape->size() == 1 && whole && !whole->empty() && shape->back() == whole->back();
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
  const Capture left, right, so_far, addend;
  const Pattern core = Op("MatMul Gemm Conv", left, right, Rest());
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

}  // namespace

const Pattern& ProductCore() { return Products().core; }

absl::StatusOr<ProductMatch> GrowProduct(Match& m) {
  const ProductPatterns& p = Products();
  const DType dtype = m.fact(p.left).dtype;
  if (!IsFusableFloat(dtype)) return Unsupported("it is not of float, float16 or bfloat16");
  ProductMatch match = {.product = &m.root(), .result = m.root().output()};
  if (RankOf(*m[p.left], m) < 2 || RankOf(*m[p.right], m) < 2) return match;

  const auto take_addend = [&](const Pattern& add) -> Value* {
    Value* sum = m.TakeReader(add, p.so_far, *match.result);
    if (sum == nullptr) return nullptr;
    match.result = sum;
    return m[p.addend];
  };
  if (m.root().Is("MatMul")) match.bias = take_addend(p.bias);
  match.residual = take_addend(p.residual);
  if (const std::optional<Activation> activation = TakeActivation(match.result, dtype, m)) {
    match.activation = *activation;
    if (match.residual == nullptr) {
      match.residual = take_addend(p.residual);
      match.residual_last = match.residual != nullptr;
    }
  }
  return match;
}

absl::StatusOr<std::vector<ProductMatch>> ReadProductCall(const FusedCall& call,
                                                          const Shapes& shapes) {
  const Shapes facts = call.OperandFacts(shapes);
  ASSIGN_OR_RETURN(auto matches, MatchBody(call, facts, ProductCore(), GrowProduct));
  for (const ProductMatch& match : matches) {
    const Node& product = *match.product;
    const bool shares =
        MayShareLaunch(match, facts, &call) && product.input(0) == matches[0].product->input(0);
    if ((matches.size() > 1 && !shares) ||
        !AreOperands(call, {product.input(1), product.input(2), match.bias, match.residual})) {
      return UnknownBody(call);
    }
  }
  return matches;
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
