#include "passes/fusion/match_util.h"

namespace onnxopt {
namespace {

constexpr size_t kMaxAddends = 2;

Pattern RowMean(const Pattern& of) {
  const auto is_over_last_axis = [](const Value& value, const Match& m) {
    const Node& mean = *value.producer();
    const Dims axes = Operands(mean, m.shapes()).Ints(1, "axes").constants().value_or(Dims());
    const int rank = RankOf(*mean.input(0), m);
    return mean.GetInt("keepdims", 1) == 1 && rank > 0 && axes.size() == 1 &&
           (axes[0] == -1 || axes[0] == rank - 1);
  };
  return OneUse(Op("ReduceMean", of, Rest())).If("a mean over the last axis", is_over_last_axis);
}

struct NormPatterns {
  const Capture x, epsilon, so_far, other;
  const Pattern square = AnyOf({OneUse(Op("Pow", x, Scalar(2))), OneUse(Op("Mul", x, x))});
  const Pattern root = OneUse(Op("Sqrt", OneUse(Op("Add", RowMean(square), Scalar().As(epsilon)))));
  const Pattern inverse = OneUse(AnyOf({Op("Reciprocal", root), Op("Div", Scalar(1), root)}));
  const Pattern core = AnyOf({Op("LayerNormalization RMSNormalization", x, Rest()),
                              Op("Div", x, root), Op("Mul", x, inverse)});
  const Pattern centering = Op("Sub", x, RowMean(x));
  const Pattern widening = Op("Cast", x).With("to", static_cast<int64_t>(DType::kFloat32));
  const Pattern narrowing = Op("Cast", so_far);
  const Pattern scaling = Op("Mul", so_far, other);
  const Pattern shifting = Op("Add", so_far, other);
  const Pattern sum = Op("Add", x, other);
};

const NormPatterns& Norms() {
  static const auto* const kPatterns = new NormPatterns;
  return *kPatterns;
}

// Whether `operand` has the shape of the normalised axes.
bool Covers(const Value* operand, const NormMatch& norm, const Match& m) {
  if (operand == nullptr || InBody(m)) return true;
  const std::optional<Shape>& shape = m.fact(*operand).shape;
  const std::optional<Shape>& whole = m.fact(*norm.x).shape;
  return shape && whole && std::ssize(*shape) == -norm.axis && shape->size() <= whole->size() &&
         std::equal(shape->rbegin(), shape->rend(), whole->rbegin());
}

bool ReadOperator(NormMatch& norm, const Match& m) {
  const Node& node = m.root();
  const int rank = RankOf(*norm.x, m);
  const int64_t axis = node.GetInt("axis", -1);
  if (rank < 1 || axis < -rank || axis >= rank || node.output(1) || node.output(2)) return false;
  norm.scale = node.input(1);
  norm.bias = node.input(2);
  norm.centers = node.Is("LayerNormalization");
  norm.axis = static_cast<int>(axis < 0 ? axis : axis - rank);
  norm.epsilon = node.GetFloat("epsilon", 1e-5F);
  return Covers(norm.scale, norm, m) && Covers(norm.bias, norm, m);
}

void GrowSpelledOut(NormMatch& norm, Match& m) {
  const NormPatterns& p = Norms();
  norm.epsilon = static_cast<float>(*ScalarOf(m.fact(p.epsilon)));
  norm.centers = m.Encloses(*norm.x) && m.Take(p.centering, *norm.x);
  norm.x = m[p.x];

  // Half-precision models widen before and narrow after.
  Match cast = m;
  Value* narrow = m.Encloses(*norm.x) && cast.Take(p.widening, *norm.x)
                      ? cast.TakeReader(p.narrowing, p.so_far, *norm.result)
                      : nullptr;
  if (narrow != nullptr && (InBody(m) || (IsFusableFloat(m.fact(*narrow).dtype) &&
                                          m.fact(*narrow).dtype == cast.fact(p.x).dtype))) {
    m = cast;
    norm.x = m[p.x];
    norm.result = narrow;
    norm.rounds = true;
  }

  for (const auto& [step, operand] :
       {std::pair(&p.scaling, &norm.scale), {&p.shifting, &norm.bias}}) {
    Match longer = m;
    Value* result = longer.TakeReader(*step, p.so_far, *norm.result);
    if (result == nullptr || !Covers(longer[p.other], norm, m)) continue;
    m = longer;
    *operand = m[p.other];
    norm.result = result;
  }
}

bool TakeAddend(NormMatch& norm, Match& m) {
  const NormPatterns& p = Norms();
  Match longer = m;
  if (!m.Encloses(*norm.x) || norm.x == norm.scale || norm.x == norm.bias ||
      std::ranges::count(norm.addends, norm.x) != 0 || !longer.Take(p.sum, *norm.x)) {
    return false;
  }
  // The sum goes on along the operand that is not a vector; in a body, along the inner one.
  const auto is_whole = [&](const Value* operand) {
    return RankOf(*operand, m) == RankOf(*norm.x, m) && SameShape(*operand, *norm.x, m);
  };
  Value* x = longer[p.x];
  Value* addend = longer[p.other];
  if (!is_whole(x) || (InBody(m) && addend->producer() != nullptr)) std::swap(x, addend);
  if (!is_whole(x) || !(is_whole(addend) || (norm.axis == -1 && Covers(addend, norm, m))))
    return false;
  m = longer;
  norm.x = x;
  norm.addends.insert(norm.addends.begin(), addend);
  return true;
}

}  // namespace

const Pattern& NormCore() { return Norms().core; }

absl::StatusOr<NormMatch> GrowNorm(Match& m) {
  NormMatch norm = {.x = m[Norms().x], .result = m.root().output()};
  if (m[Norms().epsilon] != nullptr) {
    GrowSpelledOut(norm, m);
  } else if (!ReadOperator(norm, m)) {
    return Unsupported("it returns its statistics, or its scale or bias is broadcast");
  }
  const DType dtype = m.fact(*norm.x).dtype;
  for (const Value* value : {norm.result, norm.scale, norm.bias}) {
    if (InBody(m) || value == nullptr || (IsFusableFloat(dtype) && m.fact(*value).dtype == dtype))
      continue;
    return Unsupported("its operands are not all of float, of float16 or of bfloat16");
  }
  while (norm.addends.size() < kMaxAddends && TakeAddend(norm, m)) {
  }
  return norm;
}

absl::StatusOr<NormMatch> ReadNormCall(const FusedCall& call, const Shapes& shapes) {
  ASSIGN_OR_RETURN(auto norms, MatchBody(call, call.OperandFacts(shapes), NormCore(), GrowNorm));
  const NormMatch& norm = norms[0];
  if (norms.size() > 1 || !AreOperands(call, norm.addends) ||
      !AreOperands(call, {norm.x, norm.scale, norm.bias})) {
    return UnknownBody(call);
  }
  return norm;
}

}  // namespace onnxopt
