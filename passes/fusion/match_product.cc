#include <algorithm>

#include "passes/fusion/chains.h"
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
  const Pattern reshaping = Op("Reshape Flatten Squeeze Unsqueeze", so_far, Rest());
  const Pattern bias = Op("Add", so_far, addend.If("a bias", FitsAsBias));
  const Pattern quantizing = Op("QuantizeLinear", so_far, Rest());
  const Pattern dequantizing = Op("DequantizeLinear", so_far, Rest());
  const Pattern sum = Op("Add", so_far, addend);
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
void TakeEpilogue(ProductMatch& match, DType dtype, bool has_bias, const Pattern& residual,
                  Match& m) {
  const ProductPatterns& p = Products();
  const auto take_addend = [&](const Pattern& add) -> Value* {
    Value* sum = m.TakeReader(add, p.so_far, *match.result);
    if (sum == nullptr) return nullptr;
    match.result = sum;
    return m[p.addend];
  };
  if (!has_bias) match.bias = take_addend(p.bias);
  match.residual = take_addend(residual);
  if (const std::optional<Activation> activation = TakeActivation(match.result, dtype, m)) {
    match.activation = *activation;
    if (match.residual == nullptr) {
      match.residual = take_addend(residual);
      match.residual_last = match.residual != nullptr;
    }
  }
}

void TakeEpilogueAfterView(ProductMatch& match, Match& m, const Claims* claims) {
  const ProductPatterns& p = Products();
  Match longer = m;
  ProductMatch viewed = match;
  Value* view = viewed.result = longer.TakeReader(p.reshaping, p.so_far, *match.result);
  if (view == nullptr || (claims != nullptr && !claims->Moves(*view, m))) return;
  const Pattern residual = p.sum.If("a residual", [&](const Value& /*sum*/, const Match& sum) {
    const Value& addend = *sum[p.addend];
    return claims == nullptr || (claims->shapes[addend].shape == claims->shapes[*view].shape &&
                                 !FloatScalar(&addend, sum));
  });
  TakeEpilogue(viewed, m.fact(*view).dtype, /*has_bias=*/true, residual, longer);
  if (viewed.result == view) return;
  m = longer;
  match = viewed;
  match.reshapes = true;
}

void TakeLevels(ProductMatch& match, Match& m) {
  const ProductPatterns& p = Products();
  Match longer = m;
  Value* levels = longer.TakeReader(p.quantizing, p.so_far, *match.result);
  Value* real = levels != nullptr ? longer.TakeReader(p.dequantizing, p.so_far, *levels) : nullptr;
  if (real == nullptr || match.activation.kind != Activation::Kind::kNone) return;
  const auto operand = [&](const Value* result, int slot) {
    const Value* input = result->producer()->input(slot);
    return input != nullptr ? ScalarOf(m.fact(*input)) : 0;
  };
  const DType dtype = m.fact(*levels).dtype;
  const std::optional<double> step = operand(levels, 1);
  const std::optional<double> zero = operand(levels, 2);
  const auto is_float = [&](const Value* v) { return m.fact(*v).dtype == DType::kFloat32; };
  if ((dtype != DType::kInt8 && dtype != DType::kUint8) || !zero || !step || !(*step > 0) ||
      step != operand(real, 1) || zero != operand(real, 2) || !is_float(match.result) ||
      !is_float(real) || !IsPointwise(*levels->producer(), m.shapes()) ||
      !IsPointwise(*real->producer(), m.shapes())) {
    return;
  }
  m = longer;
  match.result = real;
  match.step = static_cast<float>(*step);
  match.lowest = static_cast<float>((dtype == DType::kInt8 ? INT8_MIN : 0) - *zero);
}

// Constant folding leaves such a Transpose where the matrix has other readers.
void TakeTransposedWeights(ProductMatch& match, Match& m) {
  Node* transpose = match.right->producer();
  if (transpose == nullptr || !transpose->Is("Transpose") || !m.MayAdd(*transpose)) return;
  const Fact& matrix = m.fact(*transpose->input(0));
  if (!matrix.constant || matrix.rank() != 2 ||
      ReadPermutation(*transpose, 2).value_or(Axes()) != Axes{1, 0}) {
    return;
  }
  m.Add(*transpose);
  match.right = transpose->input(0);
  match.transposed = true;
}

// The kernel computes these as it packs them.
void TakeDequantizedFilter(Match& m) {
  const auto may_take = [&](const Value* operand) {
    const Node* node = operand != nullptr ? operand->producer() : nullptr;
    return node != nullptr && node->Is("DequantizeLinear") && m.MayAdd(*node) &&
           operand->uses().size() == 1 && IsInteger(m.fact(*node->input(0)).dtype) &&
           EstimateElements(m.fact(*operand)) < kMaxPackedWeights &&
           std::ranges::all_of(
               node->inputs(),
               [&](const Value* input) {
                 return input == nullptr ||
                        (m.fact(*input).constant && m.fact(*input).constant->size() > 0);
               });
  };
  for (const int slot : {1, 2}) {
    if (may_take(m.root().input(slot))) m.Add(*m.root().input(slot)->producer());
  }
}

// Takes slices, which keep whichever layout their source gets, and whatever shows that a row-major
// value is a channels-last image.
void TakeImage(ProductMatch& match, Match& m, const Claims* claims) {
  constexpr int kMostSteps = 8;
  Value& image = *match.left;
  bool only_slices = true;
  Value* at = &image;
  for (int step = 0; step < kMostSteps && at->producer() != nullptr; ++step) {
    const Node& node = *at->producer();
    if (claims ? !claims->Moves(*at, m) : !IsView(node) && !HasTrait(node, kOnlyMoves)) break;
    at = node.input(0);
    only_slices &= KeepsLayout(node);
    const auto as_image = [&](Layout layout) {
      return AsImage(ViewOf(image, *at, layout, claims->shapes), *claims->shapes[image].shape);
    };
    if (claims != nullptr) {
      if (IsView(node) || !claims->shapes[image].shape) continue;
      const std::optional<View> view = as_image(Layout::kRowMajor);
      if (!view || (only_slices ? !as_image(Layout::kChannelsLast) : view->step(1) != 1)) continue;
    }
    match.left = at;
  }
  TakeUpTo(image, *match.left, m);
}

bool ReadsOperands(const FusedCall& call, const ProductMatch& match) {
  const Node& product = *match.product;
  const auto is_given = [&](const Value* input) {
    const Node* writer = input != nullptr ? input->producer() : nullptr;
    return writer == nullptr || (product.Is("Conv") && writer->Is("DequantizeLinear") &&
                                 AreOperands(call, writer->inputs()));
  };
  return (match.dequantize ? AreOperands(call, match.dequantize->inputs())
                           : is_given(match.right)) &&
         std::ranges::all_of(product.inputs().subspan(2), is_given) &&
         AreOperands(call, {match.left, match.scale, match.bias, match.residual});
}

}  // namespace

const Pattern& ProductCore() { return Products().core; }

absl::StatusOr<ProductMatch> GrowProduct(Match& m) {
  const ProductPatterns& p = Products();
  const DType dtype = m.fact(p.left).dtype;
  if (!IsFusableFloat(dtype)) return Unsupported("it is not of float, float16 or bfloat16");
  ProductMatch match = {
      .product = &m.root(), .result = m.root().output(), .left = m[p.left], .right = m[p.right]};
  const bool is_quantized = IsQuantizedProduct(m.root());
  TakePackedWeights(match, m);
  if (RankOf(*m[p.left], m) < 2 || (!is_quantized && RankOf(*m[p.right], m) < 2)) return match;

  TakeEpilogue(match, dtype, is_quantized ? m.root().input(5) != nullptr : !m.root().Is("MatMul"),
               p.residual, m);
  return match;
}

absl::StatusOr<ProductMatch> GrowGpuProduct(Match& m, const Claims* claims) {
  ASSIGN_OR_RETURN(ProductMatch match, GrowProduct(m));
  if (m.root().Is("Conv")) {
    TakeDequantizedFilter(m);
    TakeImage(match, m, claims);
    TakeLevels(match, m);
    return match;
  }
  if (RankOf(*match.left, m) < 2 || (RankOf(*match.right, m) < 2 && !IsQuantizedProduct(m.root())))
    return match;
  if (m.root().Is("MatMul") && match.dequantize == nullptr) TakeTransposedWeights(match, m);
  if (match.residual == nullptr && match.activation.kind == Activation::Kind::kNone)
    TakeEpilogueAfterView(match, m, claims);
  return match;
}

std::optional<View> AsImage(const std::optional<View>& view, const Shape& shape) {
  if (!view || shape.size() < 3) return std::nullopt;
  std::optional<View> image =
      view->Reshaped({shape[0], shape[1], Product(absl::MakeSpan(shape).subspan(2))});
  const auto is_run = [](const View::Runs& runs) { return runs.size() <= 1; };
  return image && std::ranges::all_of(image->axes, is_run) ? image : std::nullopt;
}

const Pattern& HostProductCore() { return Products().host_core; }

absl::StatusOr<ProductMatch> GrowHostProduct(Match& m) {
  const ProductPatterns& p = Products();
  const Node& root = m.root();
  const bool has_matrix = m.fact(p.right).source == Source::kWeights && m.fact(p.right).rank() == 2;
  if (root.Is("MatMulInteger")) {
    ProductMatch match = {.product = &m.root(), .left = m[p.left], .right = m[p.right]};
    Value* real = has_matrix && RankOf(*m[p.left], m) >= 2
                      ? m.TakeReader(p.to_float, p.so_far, *root.output())
                      : nullptr;
    if (real != nullptr) match.result = m.TakeReader(p.scaling, p.so_far, *real);
    if (match.result == nullptr)
      return Unsupported("it has no constant matrix, or its sums are not scaled");
    match.scale = m[p.addend];
    TakeEpilogue(match, DType::kFloat32, /*has_bias=*/false, p.residual, m);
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
                   MatchBody(call, call.Facts(shapes), HostProductCore(), GrowHostProduct));
  if (matches.size() > 1 || !ReadsOperands(call, matches[0])) return UnknownBody(call);
  return matches[0];
}

absl::StatusOr<std::vector<ProductMatch>> ReadProductCall(const FusedCall& call,
                                                          const Shapes& shapes) {
  const Shapes facts = call.Facts(shapes);
  ASSIGN_OR_RETURN(auto matches, MatchBody(call, facts, ProductCore(),
                                           [](Match& m) { return GrowGpuProduct(m, nullptr); }));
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
    return outer != nullptr && ((outer->initializer() != nullptr && !outer->is_input()) ||
                                StreamedWeight(*outer) != nullptr);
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
