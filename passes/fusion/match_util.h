// What the matchers share.
#ifndef ONNXOPT_PASSES_FUSION_MATCH_UTIL_H_
#define ONNXOPT_PASSES_FUSION_MATCH_UTIL_H_

#include <algorithm>
#include <optional>
#include <vector>

#include "onnxopt/status.h"
#include "passes/fusion/patterns.h"
#include "passes/fusion/views.h"

namespace onnxopt {

inline bool IsFusableFloat(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

inline std::optional<double> FloatScalar(const Value* value, const Match& m) {
  return value != nullptr && IsFusableFloat(m.fact(*value).dtype) ? ScalarOf(m.fact(*value))
                                                                  : std::nullopt;
}

// In a fused call's body, `fuse` has proved what the facts may not show.
inline bool InBody(const Match& m) { return m.root().graph().function() != nullptr; }

inline bool SameShape(const Value& a, const Value& b, const Match& m) {
  return InBody(m) || (m.fact(a).shape && m.fact(a).shape == m.fact(b).shape);
}

// -1 when unknown.
inline int RankOf(const Value& value, const Match& m) { return m.fact(value).rank(); }

// The activation that is applied to `result`, however it is spelled, if nothing else reads that.
// Adds its nodes to the match, and moves `result` on to theirs.
std::optional<Activation> TakeActivation(Value*& result, DType dtype, Match& m);

// The factor, if the node multiplies or divides by a constant number.
inline std::optional<double> ScalingOf(const Node& node, const Match& m) {
  if (!node.Is("Mul") && !node.Is("Div")) return std::nullopt;
  const bool first = node.Is("Mul") && ScalarOf(m.fact(*node.input(0)));
  const std::optional<double> number = ScalarOf(m.fact(*node.input(first ? 0 : 1)));
  return number && node.Is("Div") ? 1 / *number : number;
}

// Adds the nodes between `value` and `source`, which is upstream of it.
inline void TakeUpTo(const Value& value, const Value& source, Match& m) {
  for (const Value* at = &value; at != &source; at = Upstream(*at, m.shapes()))
    m.Add(*at->producer());
}

inline absl::Status UnknownBody(const FusedCall& call) {
  return Unsupported("the function ", call.call().op,
                     " is not one that fuse writes; lower the original model again");
}

// The matches in a call's body, one for each of its outputs, if they cover it.
template <typename Grow, typename Found = std::invoke_result_t<Grow, Match&>::value_type>
absl::StatusOr<std::vector<Found>> MatchBody(const FusedCall& call, const Shapes& facts,
                                             const Pattern& core, const Grow& grow) {
  for (const Node& node : call.body().nodes()) {
    if (node.output() == nullptr || (node.domain.empty() && node.opset() < 7))
      return UnknownBody(call);
  }
  std::vector<Found> matches(call.body().outputs().size());
  int64_t covered = 0;
  for (Node& node : call.body().nodes()) {
    Match m(facts);
    absl::StatusOr<Found> found = m.Start(core, node) ? grow(m) : Unsupported();
    const int slot = found.ok() ? call.OutputSlot(found->result) : -1;
    if (slot < 0) continue;
    matches[slot] = *std::move(found);
    covered += std::ssize(m.nodes());
  }
  const bool whole = covered == call.body().num_nodes() && !matches.empty() &&
                     std::ranges::count(matches, nullptr, &Found::result) == 0;
  if (!whole) return UnknownBody(call);
  return matches;
}

inline bool AreOperands(const FusedCall& call, absl::Span<const Value* const> values) {
  return std::ranges::all_of(values, [&](const Value* v) { return !v || call.InputSlot(v) >= 0; });
}

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_FUSION_MATCH_UTIL_H_
