#include <cmath>
#include <numeric>

#include "onnxopt/axes.h"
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

// The GPU's leave the operands to GrowGpuAttention, and may have a second bias.
struct AttentionPatterns {
  const bool on_gpu;
  const Capture q{}, k{}, v{}, scores{}, condition{}, fill{}, bias{}, second_bias{}, windows{};
  const Capture so_far{};
  const Pattern product =
      OneUse(on_gpu ? Op("MatMul", q, k)
                    : Op("MatMul", After(q, true, true), After(MayRepeat(k), true, true)))
          .As(scores);
  const Pattern scaled = After(product, true, false);
  const Pattern selected =
      AnyOf({OneUse(Op("Where", condition, scaled, Scalar().As(fill))),
             OneUse(Op("Where", condition, Scalar().As(fill), scaled)), scaled});
  const Pattern biased = AnyOf({OneUse(Op("Add", selected, bias)), selected});
  const Pattern by_window =
      OneUse(Op("Add", OneUse(Op("Reshape", biased, Rest())).As(windows), second_bias));
  const Pattern masked = on_gpu ? AnyOf({biased, OneUse(Op("Add", biased, second_bias)),
                                         OneUse(Op("Reshape", by_window, Rest()))})
                                : biased;
  const Pattern core = Op("Softmax", AnyOf({OneUse(FloatCast(masked)), masked}));

  const Pattern cast = FloatCast(so_far);
  // PyTorch writes this so that a row with no key gives zeros.
  const Pattern nan_guard = Op("Where", OneUse(Op("IsNaN", so_far)), Scalar(0), so_far);
  const Pattern weighted_sum =
      Op("MatMul", so_far, on_gpu ? Pattern(v) : After(MayRepeat(v), false, true));
  const Pattern transposed =
      Op("Transpose", so_far)
          .If("one that keeps rows whole", [this](const Value& t, const Match& m) {
            const absl::Span<const int64_t> order = t.producer()->GetInts("perm");
            return !on_gpu || InBody(m) ||
                   (!order.empty() && order.back() + 1 == std::ssize(order));
          });
};

const AttentionPatterns& Attentions(bool on_gpu) {
  static const auto* const kPatterns = new AttentionPatterns[2]{{false}, {true}};
  return kPatterns[on_gpu ? 1 : 0];
}

// The match reaches `source` from `seen` step by step.
absl::StatusOr<AttentionMatch::Operand> Trace(Value* seen, Value* source, int rank, const Match& m,
                                              int64_t* group = nullptr) {
  std::vector<int> axes(rank);
  std::iota(axes.begin(), axes.end(), 0);
  for (const Value* from = seen; from != source; from = Upstream(*from, m.shapes())) {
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
  }
  return AttentionMatch::Operand{source, std::move(axes), seen};
}

// The kernels compute in float between operands of one type, and round to no third.
absl::Status CheckOperands(const AttentionMatch& match, int rank, const Match& m) {
  const DType dtype = m.fact(*match.q.value).dtype;
  bool one_type = IsFusableFloat(dtype);
  for (const Value* bias : {match.bias.value, match.second_bias.value}) {
    one_type &= bias == nullptr || m.fact(*bias).dtype == dtype;
  }
  for (const Node* node : m.nodes()) {
    const auto to = static_cast<DType>(node->GetInt("to", 0));
    one_type &= !node->Is("Cast") || to == dtype || to == DType::kFloat32;
  }
  for (const Value* operand : {match.q.value, match.k.value, match.v.value}) {
    if (m.fact(*operand).rank() != rank) return Unsupported("its operands differ in rank");
    one_type &= m.fact(*operand).dtype == dtype;
  }
  for (const Value* mask : {match.bias.value, match.condition.value, match.second_bias.value}) {
    const int most = match.windows && mask == match.second_bias.value ? rank + 1 : rank;
    if (mask == nullptr || (m.fact(*mask).shape && m.fact(*mask).rank() <= most)) continue;
    return Unsupported("its mask may have more axes than its scores");
  }
  if (!std::isnormal(match.scale)) return Unsupported("its scale is no normal number");
  return one_type ? absl::OkStatus() : Unsupported("it is not all of float, float16 or bfloat16");
}

absl::StatusOr<AttentionMatch> GrowCore(const AttentionPatterns& p, Match& m) {
  const Node& softmax = m.root();
  const int rank = RankOf(*softmax.input(0), m);
  const int64_t axis = softmax.GetInt("axis", softmax.opset() < 13 ? 1 : -1);
  if (rank < 3 || rank > 4 || (axis != -1 && axis != rank - 1)) {
    return Unsupported("it is not over the last of three or four axes");
  }
  const auto mask = [&](const Capture& it) { return AttentionMatch::Operand{m[it], {}, m[it]}; };
  AttentionMatch match = {.condition = mask(p.condition),
                          .bias = mask(p.bias),
                          .second_bias = mask(p.second_bias),
                          .windows = m[p.windows] != nullptr,
                          .result = softmax.output()};
  for (const Node* node : m.nodes()) {
    if (node->Is("Where")) {
      match.keeps = node->input(2) == m[p.fill];
      match.fill = static_cast<float>(*ScalarOf(m.fact(p.fill)));
    }
    match.scale = static_cast<float>(match.scale * ScalingOf(*node, m).value_or(1));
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

// The scores' batch is [images, windows] for the second bias, which has at most the latter.
bool SplitsIntoWindows(const AttentionMatch& match, const Value& split, const Value& merged,
                       const Shapes& shapes) {
  const std::optional<Shape>& whole = shapes[*split.producer()->input(0)].shape;
  const std::optional<Shape>& parts = shapes[split].shape;
  const std::optional<Shape>& bias = shapes[*match.second_bias.seen].shape;
  return whole && whole->size() == 4 && parts && parts->size() == 5 && bias &&
         shapes[merged].shape == whole && shapes[*split.uses()[0].node->output()].shape == parts &&
         absl::MakeSpan(*whole).last(3) == absl::MakeSpan(*parts).last(3) &&
         (bias->size() < 5 || bias->front() == 1);
}

struct Reading {
  int contiguous = -1;  // The axis, from the end.
  bool scales = false;
  bool repeats = false;
  bool is_mask = false;  // Then it may be broadcast along that axis.
};

// How many heads share each of those that the view stores; empty unless the kernels can read it so.
std::optional<Dim> GroupOf(const std::optional<View>& view, const Reading& reading) {
  if (!view) return std::nullopt;
  Dim group = 1;
  for (int axis = 0; axis < view->rank(); ++axis) {
    const View::Runs& runs = view->axes[axis];
    if (runs.size() < 2) continue;
    if (!reading.repeats || axis != view->rank() - 3 || runs.size() > 2 || runs[1].step != 0)
      return std::nullopt;
    group = runs[1].size;
  }
  const bool is_contiguous = view->rank() == 0 ||
                             view->axes[view->rank() + reading.contiguous].empty() ||
                             view->step(reading.contiguous) == 1 ||
                             (reading.is_mask && view->step(reading.contiguous) == 0);
  return is_contiguous ? std::optional(group) : std::nullopt;
}

struct Origin {
  Value* value = nullptr;
  Dim group = 1;
};

// The furthest value upstream from which the kernels can read `seen`; null if there is none.
Origin FindOrigin(Value& seen, const Reading& reading, const Match& m, const Claims& claims) {
  constexpr int kMostSteps = 16;
  constexpr double kLargestFactor = 0x1p16;
  Origin best;
  bool is_owned = true;
  bool gains = true;  // A view of an operand is free where it stands.
  Value* at = &seen;
  for (int step = 0; step < kMostSteps; ++step, at = Upstream(*at, m.shapes())) {
    const std::optional<Dim> group =
        gains ? GroupOf(ViewOf(seen, *at, Layout::kRowMajor, claims.shapes), reading)
              : std::nullopt;
    if (group) best = {at, *group};
    const Node* node = at->producer();
    if (node == nullptr || !m.MayAdd(*node)) break;
    is_owned &= at->uses().size() == 1 && node->num_outputs() == 1;
    const double factor = std::abs(ScalingOf(*node, m).value_or(0));
    const bool scales =
        reading.scales && is_owned && factor <= kLargestFactor && factor >= 1 / kLargestFactor;
    if (!scales && !claims.Moves(*at, m) && !(reading.repeats && HeadRepeats(*at, m.shapes()) > 1))
      break;
    gains = !IsView(*node);
  }
  return best;
}

constexpr Reading kQueries = {.scales = true};
constexpr Reading kKeys = {.contiguous = -2, .scales = true, .repeats = true};

}  // namespace

const Pattern& AttentionCore() { return Attentions(false).core; }
const Pattern& GpuAttentionCore() { return Attentions(true).core; }

absl::StatusOr<AttentionMatch> GrowAttention(Match& m) { return GrowCore(Attentions(false), m); }

absl::StatusOr<AttentionMatch> GrowGpuAttention(Match& m, const Claims* claims) {
  // Beyond this, the sums of a query do not fit in registers, and two products are quicker.
  // Aligned halves take half the room.
  constexpr double kLargestHead = 128;
  const AttentionPatterns& p = Attentions(true);
  ASSIGN_OR_RETURN(AttentionMatch match, GrowCore(p, m));
  if (claims != nullptr) {
    if (match.windows &&
        !SplitsIntoWindows(match, *m[p.windows], *m.root().input(0), claims->shapes)) {
      return Unsupported("its scores are reshaped into more than windows");
    }
    const double depth = EstimateAxis(m.fact(*match.q.seen), -1);
    const double width = EstimateAxis(m.fact(*match.v.seen), -1);
    const bool is_compact = BitWidth(m.fact(*match.q.seen).dtype) == 16 &&
                            std::fmod(depth, 8) == 0 && std::fmod(width, 8) == 0;
    if (std::max(depth, width) > (is_compact ? 2 : 1) * kLargestHead)
      return Unsupported("its heads are too large");
  }
  Reading keys = kKeys;
  Reading values = {.repeats = true};
  if (claims != nullptr && FindOrigin(*match.k.seen, keys, m, *claims).group !=
                               FindOrigin(*match.v.seen, values, m, *claims).group) {
    keys.repeats = values.repeats = false;
  }
  const Reading mask = {.is_mask = true};
  for (const auto& [operand, reading] : {std::pair(&match.q, kQueries),
                                         {&match.k, keys},
                                         {&match.v, values},
                                         {&match.condition, mask},
                                         {&match.bias, mask},
                                         {&match.second_bias, mask}}) {
    if (operand->seen == nullptr) continue;
    const Value* end = claims ? FindOrigin(*operand->seen, reading, m, *claims).value : nullptr;
    if (claims != nullptr && end == nullptr) continue;
    for (Value*& at = operand->value; at != end && at->producer() != nullptr;) {
      Node& node = *at->producer();
      const std::optional<double> factor = reading.scales ? ScalingOf(node, m) : std::nullopt;
      if (!factor && !IsView(node) && !HasTrait(node, kOnlyMoves))
        return Unsupported("an operand is computed");
      match.scale = static_cast<float>(match.scale * factor.value_or(1));
      m.Add(node);
      at = Upstream(*at, m.shapes());
    }
  }
  if (!std::isnormal(match.scale)) return Unsupported("its scale is no normal number");
  return match;
}

Node* ScoresOfTurnedKeys(const Match& m, const Claims& claims) {
  const AttentionPatterns& p = Attentions(true);
  Match whole = m;
  return GrowGpuAttention(whole, &claims).ok() && !FindOrigin(*m[p.k], kKeys, m, claims).value
             ? m[p.scores]->producer()
             : nullptr;
}

absl::StatusOr<AttentionMatch> ReadAttentionCall(const FusedCall& call, const Shapes& shapes) {
  ASSIGN_OR_RETURN(auto found, MatchBody(call, call.Facts(shapes), AttentionCore(), GrowAttention));
  if (found.size() > 1) return UnknownBody(call);
  return found[0];
}

absl::StatusOr<AttentionMatch> ReadGpuAttentionCall(const FusedCall& call, const Shapes& shapes) {
  ASSIGN_OR_RETURN(auto found, MatchBody(call, call.Facts(shapes), GpuAttentionCore(),
                                         [](Match& m) { return GrowGpuAttention(m, nullptr); }));
  if (found.size() > 1) return UnknownBody(call);
  return found[0];
}

}  // namespace onnxopt
