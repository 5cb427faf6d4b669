#include "onnxopt/elements.h"
#include "passes/fusion/match_util.h"

namespace onnxopt {
namespace {

constexpr size_t kMaxAddends = 2;

// The one axis of a ReduceMean that keeps it, counted from the end; else zero.
int64_t AxisOfMean(const Node& mean, const Match& m) {
  const Dims axes = Operands(mean, m.shapes()).Ints(1, "axes").constants().value_or(Dims());
  const int rank = RankOf(*mean.input(0), m);
  if (mean.GetInt("keepdims", 1) != 1 || rank <= 0 || axes.size() != 1) return 0;
  return axes[0] < 0 ? axes[0] : std::min<int64_t>(axes[0] - rank, 0);
}

Pattern RowMean(const Pattern& of) {
  return OneUse(Op("ReduceMean", of, Rest()))
      .If("a mean over one axis",
          [](const Value& value, const Match& m) { return AxisOfMean(*value.producer(), m) < 0; });
}

Pattern Filled(double number) {
  return Constant().If("all of one number", [number](const Value& value, const Match& m) {
    const absl::StatusOr<std::vector<double>> all = ReadDoubles(*m.fact(value).constant);
    return all.ok() && std::ranges::count(*all, number) == std::ssize(*all);
  });
}

struct NormPatterns {
  const Capture x, epsilon, so_far, other, spread, mean, grouped;
  const Pattern square = AnyOf({OneUse(Op("Pow", x, Scalar(2))), OneUse(Op("Mul", x, x))});
  const Pattern root =
      OneUse(Op("Sqrt", OneUse(Op("Add", RowMean(square).As(spread), Scalar().As(epsilon)))));
  const Pattern inverse = OneUse(AnyOf({Op("Reciprocal", root), Op("Div", Scalar(1), root)}));
  const Pattern core = AnyOf({Op("LayerNormalization RMSNormalization", x, Rest()),
                              Op("Div", x, root), Op("Mul", x, inverse)});
  const Pattern by_group = Op("InstanceNormalization", OneUse(Op("Reshape", x, Rest())).As(grouped),
                              Filled(1), Filled(0));
  const Pattern operators =
      Op("Softmax LogSoftmax LayerNormalization RMSNormalization GroupNormalization "
         "InstanceNormalization");
  const Pattern rows = AnyOf({core, operators});
  const Pattern ungrouping = Op("Reshape", so_far, Rest());
  const Pattern centering = Op("Sub", x, RowMean(x).As(mean));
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

RowsMatch GrowDivision(Match& m) {
  const NormPatterns& p = Norms();
  RowsMatch rows = {.x = m[p.x],
                    .result = m.root().output(),
                    .axis = AxisOfMean(*m[p.spread]->producer(), m),
                    .epsilon = static_cast<float>(*ScalarOf(m.fact(p.epsilon)))};
  if (Match centered = m; m.Encloses(*rows.x) && centered.Take(p.centering, *rows.x) &&
                          AxisOfMean(*centered[p.mean]->producer(), m) == rows.axis) {
    m = centered;
    rows.kind = RowsMatch::Kind::kCenterAndNormalize;
    rows.x = m[p.x];
  }
  return rows;
}

// PyTorch exports GroupNormalization as InstanceNormalization between two Reshapes.
void TakeGrouping(RowsMatch& rows, Match& m, const Claims* claims) {
  const NormPatterns& p = Norms();
  Match longer = m;
  Value* result = longer.Start(p.by_group, m.root())
                      ? longer.TakeReader(p.ungrouping, p.so_far, *rows.result)
                      : nullptr;
  if (result == nullptr) return;
  const int64_t groups = m.fact(*m.root().input(1)).constant->size();
  if (claims != nullptr) {
    const std::optional<Shape>& image = claims->shapes[*longer[p.x]].shape;
    const std::optional<Shape>& grouped = claims->shapes[*longer[p.grouped]].shape;
    if (!image || image->size() < 2 || claims->shapes[*result].shape != image || !grouped ||
        grouped->size() < 3 || grouped->front() != image->front() || groups == 0 ||
        FloorMod((*image)[1], groups) != 0 || !claims->Moves(*result, m) ||
        !claims->Moves(*longer[p.grouped], m)) {
      return;
    }
  }
  m = longer;
  rows.x = m[p.x];
  rows.result = result;
  rows.affine = nullptr;
  rows.groups = groups;
}

bool GrowSpelledOut(NormMatch& norm, Match& m) {
  const NormPatterns& p = Norms();
  const RowsMatch rows = GrowDivision(m);
  norm.x = rows.x;
  norm.epsilon = rows.epsilon;
  norm.centers = rows.kind == RowsMatch::Kind::kCenterAndNormalize;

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
  return rows.axis == -1;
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

bool IsRowsOperator(const Node& node) { return Norms().operators.MayStartAt(node); }

RowsMatch ReadRowsOperator(const Node& node) {
  using Kind = RowsMatch::Kind;
  RowsMatch rows = {.x = node.input(0), .result = node.output()};
  if (node.op.ends_with("Softmax")) {
    rows.kind = node.Is("Softmax") ? Kind::kSoftmax : Kind::kLogSoftmax;
    rows.to_last = node.opset() < 13;
    rows.axis = node.GetInt("axis", rows.to_last ? 1 : -1);
    return rows;
  }
  rows.kind = node.Is("RMSNormalization") ? Kind::kNormalize : Kind::kCenterAndNormalize;
  rows.affine = &node;
  rows.axis = node.GetInt("axis", -1);
  rows.to_last = true;
  rows.epsilon = node.GetFloat("epsilon", 1e-5F);
  if (ParameterAxis(node)) rows.groups = node.GetInt("num_groups", 0);
  return rows;
}

const Pattern& RowsCore() { return Norms().rows; }

absl::StatusOr<RowsMatch> GrowRows(Match& m, const Claims* claims) {
  const Node& root = m.root();
  if (root.output(1) || root.output(2)) return Unsupported("it returns its statistics");
  if (root.Is("GroupNormalization") && root.opset() < 21)
    return Unsupported("its scale is by group");
  RowsMatch rows = m[Norms().epsilon] != nullptr ? GrowDivision(m) : ReadRowsOperator(root);
  if (root.Is("InstanceNormalization")) TakeGrouping(rows, m, claims);
  const int rank = RankOf(*rows.x, m);
  if (rank < 1 || rank > kMostIndexedAxes) return Unsupported("its rank is unknown or too high");
  if (!IsFusableFloat(m.fact(*rows.x).dtype))
    return Unsupported("it is not of float, float16 or bfloat16");
  return rows;
}

absl::StatusOr<RowsMatch> ReadRowsCall(const FusedCall& call, const Shapes& shapes) {
  const Shapes facts = call.Facts(shapes);
  for (Node& node : call.body().nodes()) {
    Match m(facts);
    if (node.output() != nullptr && m.Start(RowsCore(), node)) return GrowRows(m, nullptr);
  }
  return UnknownBody(call);
}

const Pattern& NormCore() { return Norms().core; }

absl::StatusOr<NormMatch> GrowNorm(Match& m) {
  NormMatch norm = {.x = m[Norms().x], .result = m.root().output()};
  if (m[Norms().epsilon] != nullptr) {
    if (!GrowSpelledOut(norm, m)) return Unsupported("it is not over the last axis");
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
  ASSIGN_OR_RETURN(auto norms, MatchBody(call, call.Facts(shapes), NormCore(), GrowNorm));
  const NormMatch& norm = norms[0];
  if (norms.size() > 1 || !AreOperands(call, norm.addends) ||
      !AreOperands(call, {norm.x, norm.scale, norm.bias})) {
    return UnknownBody(call);
  }
  return norm;
}

}  // namespace onnxopt
