#include <cmath>
#include <numeric>

#include "onnxopt/axes.h"
#include "onnxopt/elements.h"
#include "passes/fusion/match_util.h"

namespace onnxopt {
namespace {

constexpr int kMaxSteps = 6;  // Of scalings and transpositions in a row.

// `source` after as many of those steps as there are.
Pattern After(const Pattern& source, bool scalings, bool transpositions) {
  Pattern pattern = source;
  for (int step = 0; step < kMaxSteps; ++step) {
    std::vector<Pattern> choices;
    if (scalings) choices = {Op("Mul", Scalar(), pattern), Op("Div", pattern, Scalar())};
    if (transpositions) choices.push_back(Op("Transpose", pattern));
    pattern = AnyOf({OneUse(AnyOf(std::move(choices))), source});
  }
  return pattern;
}

Pattern FloatCast(const Pattern& of) {
  return Op("Cast", of).If("a cast to a float", [](const Value& value, const Match& /*m*/) {
    return IsFusableFloat(static_cast<DType>(value.producer()->GetInt("to", 0)));
  });
}

Pattern MayRepeat(const Pattern& source) {
  const auto repeats = [](const Value& value, const Match& m) {
    return HeadRepeats(value, m.shapes()) > 1;
  };
  return AnyOf(
      {OneUse(Op("Gather", source, Constant()).If("a repetition of heads", repeats)), source});
}

struct AttentionPatterns {
  const Capture q, k, v, scores, condition, fill, bias, so_far;
  const Pattern product =
      OneUse(Op("MatMul", After(q, true, true), After(MayRepeat(k), true, true))).As(scores);
  const Pattern scaled = After(product, true, false);
  const Pattern selected =
      AnyOf({OneUse(Op("Where", condition, scaled, Scalar().As(fill))),
             OneUse(Op("Where", condition, Scalar().As(fill), scaled)), scaled});
  const Pattern masked = AnyOf({OneUse(Op("Add", selected, bias)), selected});
  const Pattern core = Op("Softmax", AnyOf({OneUse(FloatCast(masked)), masked}));

  const Pattern cast = FloatCast(so_far);
  // PyTorch writes this so that a row with no key gives zeros.
  const Pattern nan_guard = Op("Where", OneUse(Op("IsNaN", so_far)), Scalar(0), so_far);
  const Pattern weighted_sum = Op("MatMul", so_far, After(MayRepeat(v), false, true));
  const Pattern transposed = Op("Transpose", so_far);
};

const AttentionPatterns& Attentions() {
  static const auto* const kPatterns = new AttentionPatterns;
  return *kPatterns;
}

// The slot of a scaling that holds its factor.
int FactorSlot(const Node& node, const Match& m) {
  return node.Is("Mul") && ScalarOf(m.fact(*node.input(0))) ? 0 : 1;
}

// Axis i of `from` is axis result[i] of `source`, which the match reaches from it step by step.
absl::StatusOr<AttentionMatch::Operand> Trace(const Value* from, Value* source, int rank,
                                              const Match& m, int64_t* group = nullptr) {
  std::vector<int> axes(rank);
  std::iota(axes.begin(), axes.end(), 0);
  while (from != source) {
    const Node& step = *from->producer();
    if (step.Is("Transpose")) {
      ASSIGN_OR_RETURN(const Axes order, ReadPermutation(step, rank));
      for (int& axis : axes) axis = order[axis];
    }
    if (step.Is("Gather")) {
      ASSIGN_OR_RETURN(const int axis, ReadAxis(step, rank, 0));
      if (axis != axes[rank - 3]) return Unsupported("it repeats something other than heads");
      *group = HeadRepeats(*from, m.shapes());
    }
    from = step.input(step.Is("Transpose") || step.Is("Gather") ? 0 : 1 - FactorSlot(step, m));
  }
  return AttentionMatch::Operand{source, std::move(axes)};
}

// The kernels compute in float between operands of one type, and round to no third.
absl::Status CheckOperands(const AttentionMatch& match, int rank, const Match& m) {
  const DType dtype = m.fact(*match.q.value).dtype;
  bool one_type = IsFusableFloat(dtype) && (!match.bias || m.fact(*match.bias).dtype == dtype);
  for (const Node* node : m.nodes()) {
    const auto to = static_cast<DType>(node->GetInt("to", 0));
    one_type &= !node->Is("Cast") || to == dtype || to == DType::kFloat32;
  }
  for (const Value* operand : {match.q.value, match.k.value, match.v.value}) {
    if (m.fact(*operand).rank() != rank) return Unsupported("its operands differ in rank");
    one_type &= m.fact(*operand).dtype == dtype;
  }
  for (const Value* mask : {match.bias, match.condition}) {
    if (mask == nullptr || (m.fact(*mask).shape && m.fact(*mask).rank() <= rank)) continue;
    return Unsupported("its mask may have more axes than its scores");
  }
  if (!std::isnormal(match.scale)) return Unsupported("its scale is no normal number");
  return one_type ? absl::OkStatus() : Unsupported("it is not all of float, float16 or bfloat16");
}

}  // namespace

int64_t HeadRepeats(const Value& value, const Shapes& shapes) {
  const Node* node = value.producer();
  if (node == nullptr || !node->Is("Gather")) return 0;
  const Fact& source = shapes[*node->input(0)];
  const std::optional<Tensor>& owners = shapes[*node->input(1)].constant;
  const absl::StatusOr<int> axis = ReadAxis(*node, std::max(source.rank(), 0), 0);
  if (!axis.ok() || !owners || !owners->has_data() || owners->rank() != 1) return 0;
  const int64_t heads = (*source.shape)[*axis].constant().value_or(0);
  if (heads == 0 || owners->size() % heads != 0) return 0;
  const int64_t repeats = owners->size() / heads;
  for (int64_t i = 0; i < owners->size(); ++i) {
    if (LoadInt64(owners->dtype(), owners->data(), i) != i / repeats) return 0;
  }
  return repeats;
}

const Pattern& AttentionCore() { return Attentions().core; }

absl::StatusOr<AttentionMatch> GrowAttention(Match& m) {
  const AttentionPatterns& p = Attentions();
  const Node& softmax = m.root();
  const int rank = RankOf(*softmax.input(0), m);
  const int64_t axis = softmax.GetInt("axis", softmax.opset() < 13 ? 1 : -1);
  if (rank < 3 || rank > 4 || (axis != -1 && axis != rank - 1)) {
    return Unsupported("it is not over the last of three or four axes");
  }
  AttentionMatch match = {
      .bias = m[p.bias], .condition = m[p.condition], .result = softmax.output()};
  for (const Node* node : m.nodes()) {
    if (node->Is("Where")) {
      match.keeps = node->input(2) == m[p.fill];
      match.fill = static_cast<float>(*ScalarOf(m.fact(p.fill)));
    } else if (node->Is("Mul") || node->Is("Div")) {
      const double factor = *ScalarOf(m.fact(*node->input(FactorSlot(*node, m))));
      match.scale = static_cast<float>(match.scale * (node->Is("Mul") ? factor : 1 / factor));
    }
  }
  const Node& product = *m[p.scores]->producer();
  ASSIGN_OR_RETURN(match.q, Trace(product.input(0), m[p.q], rank, m));
  ASSIGN_OR_RETURN(match.k, Trace(product.input(1), m[p.k], rank, m, &match.group));

  const auto take = [&](const Pattern& reader, size_t uses = 1) {
    Value* result = m.TakeReader(reader, p.so_far, *match.result, uses);
    if (result != nullptr) match.result = result;
    return result != nullptr;
  };
  if (take(p.cast)) take(p.cast);
  match.zeroes_nan = take(p.nan_guard, 2);
  if (take(p.cast)) take(p.cast);
  if (!take(p.weighted_sum)) return Unsupported("no MatMul alone reads its result");
  Value* sum = match.result;
  int64_t group = 1;
  ASSIGN_OR_RETURN(match.v, Trace(sum->producer()->input(1), m[p.v], rank, m, &group));
  if (group != match.group) return Unsupported("its keys and its values are not repeated alike");
  take(p.transposed);
  ASSIGN_OR_RETURN(const AttentionMatch::Operand result, Trace(match.result, sum, rank, m));
  match.result_axes = result.axes;
  RETURN_IF_ERROR(CheckOperands(match, rank, m));
  return match;
}

absl::StatusOr<AttentionMatch> ReadAttentionCall(const FusedCall& call, const Shapes& shapes) {
  ASSIGN_OR_RETURN(auto found,
                   MatchBody(call, call.OperandFacts(shapes), AttentionCore(), GrowAttention));
  if (found.size() > 1) return UnknownBody(call);
  return found[0];
}

}  // namespace onnxopt
