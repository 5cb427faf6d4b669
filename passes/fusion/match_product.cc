#include <algorithm>

#include "passes/fusion/match_util.h"

namespace onnxopt {
namespace {

// A broadcast that may enlarge the product is right too, since the kernels then repeat it. One
// that is known to do so would only waste work.
bool FitsAsResidual(const Value& residual, const ProductMatch& match, const MatchScope& scope) {
  if (scope.SameShape(residual, *match.result)) return true;
  const std::optional<Shape>& added = scope.fact(residual).shape;
  const std::optional<Shape>& product = scope.fact(*match.result).shape;
  if (match.product->Is("Conv") || !added || !product || added->empty() ||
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

// Takes the Add that alone reads the result so far, if `fits` its other operand, and returns that.
template <typename Fits>
Value* TakeAddend(ProductMatch& match, const MatchScope& scope, const Fits& fits) {
  Node* add = scope.SoleReader(*match.result);
  if (!IsOp(add, "Add")) return nullptr;
  Value* addend = OtherInput(*add, *match.result);
  if (addend == nullptr || !fits(*addend)) return nullptr;
  match.nodes.push_back(add);
  match.result = add->output();
  return addend;
}

}  // namespace

std::optional<ProductMatch> MatchProduct(Node& product, const MatchScope& scope) {
  if (!(product.Is("MatMul") || product.Is("Gemm") || product.Is("Conv")) ||
      !scope.Takes(product) || product.input(0) == nullptr || product.input(1) == nullptr) {
    return std::nullopt;
  }
  const Value& right = *product.input(1);
  const DType dtype = scope.fact(*product.input(0)).dtype;
  if (!IsFusableFloat(dtype)) return std::nullopt;

  ProductMatch match;
  match.product = &product;
  match.result = product.output();
  match.nodes = {&product};
  if (scope.Rank(*product.input(0)) < 2 || scope.Rank(right) < 2) return match;

  if (product.Is("MatMul")) {
    match.bias = TakeAddend(
        match, scope, [&](const Value& addend) { return IsVectorAlong(addend, right, scope); });
  }
  const auto fits = [&](const Value& addend) {
    return !scope.Scalar(&addend) && FitsAsResidual(addend, match, scope);
  };
  match.residual = TakeAddend(match, scope, fits);
  if (const auto activation = MatchActivation(*match.result, dtype, scope, match.nodes)) {
    match.activation = *activation;
    match.result = match.nodes.back()->output();
    if (match.residual == nullptr) {
      match.residual = TakeAddend(match, scope, fits);
      match.residual_last = match.residual != nullptr;
    }
  }
  return match;
}

absl::StatusOr<std::vector<ProductMatch>> ReadProductCall(const FusedCall& call,
                                                          const Shapes& shapes) {
  const MatchScope scope(call, shapes);
  std::vector<ProductMatch> matches(call.body().outputs().size());
  size_t matched = 0;
  for (Node& node : call.body().nodes()) {
    std::optional<ProductMatch> match = MatchProduct(node, scope);
    if (!match) continue;
    const int slot = call.OutputSlot(match->result);
    if (slot < 0) return UnknownBody(call);
    for (const Value* operand : {node.input(1), node.input(2), match->bias, match->residual}) {
      if (operand != nullptr && call.InputSlot(operand) < 0) return UnknownBody(call);
    }
    matched += match->nodes.size();
    matches[slot] = *std::move(match);
  }
  if (matches.empty() || matched != static_cast<size_t>(call.body().num_nodes())) {
    return UnknownBody(call);
  }
  for (const ProductMatch& match : matches) {
    if (match.product == nullptr) return UnknownBody(call);
    if (matches.size() > 1 && (!MayShareLaunch(match, scope) ||
                               match.product->input(0) != matches[0].product->input(0))) {
      return UnknownBody(call);
    }
  }
  return matches;
}

bool MayShareLaunch(const ProductMatch& match, const MatchScope& scope) {
  const auto is_fixed = [&](const Value& value) {
    const Value* outer = scope.Outer(value);
    return outer != nullptr && outer->initializer() != nullptr && !outer->is_input();
  };
  const Value& right = *match.product->input(1);
  if (!match.product->Is("MatMul") || match.residual != nullptr ||
      match.activation.kind != Activation::Kind::kNone || !is_fixed(right) ||
      (match.bias != nullptr && !is_fixed(*match.bias)) ||
      scope.Rank(*match.product->input(0)) < 2) {
    return false;
  }
  const std::optional<Dims> dims = scope.fact(right).dims();
  const auto packs = [](int64_t size) { return size > 0 && size <= kMaxPackedAxis; };
  // Kernels store eight columns at a time.
  return dims && dims->size() == 2 && std::ranges::all_of(*dims, packs) &&
         (*dims)[0] * (*dims)[1] < kMaxPackedWeights && (*dims)[1] % 8 == 0 &&
         match.product->input(0) != &right;
}

}  // namespace onnxopt
