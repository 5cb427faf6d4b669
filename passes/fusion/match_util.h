// What the matchers share.
#ifndef ONNXOPT_PASSES_FUSION_MATCH_UTIL_H_
#define ONNXOPT_PASSES_FUSION_MATCH_UTIL_H_

#include <algorithm>
#include <optional>
#include <vector>

#include "onnxopt/status.h"
#include "passes/fusion/patterns.h"

namespace onnxopt {

inline bool IsFusableFloat(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

inline std::optional<double> FloatScalar(const Value* value, const Match& m) {
  return value != nullptr && IsFusableFloat(m.fact(*value).dtype) ? ScalarOf(m.fact(*value))
                                                                  : std::nullopt;
}

// In a fused call's body only the operands have facts, and `fuse` has proved the rest.
inline bool InBody(const Match& m) { return m.root().graph().function() != nullptr; }

inline bool SameShape(const Value& a, const Value& b, const Match& m) {
  return InBody(m) || (m.fact(a).shape && m.fact(a).shape == m.fact(b).shape);
}

// -1 when unknown.
inline int RankOf(const Value& value, const Match& m) {
  int rank = m.fact(value).rank();
  if (!InBody(m) || value.producer() == nullptr) return rank;
  // No node that a match holds gives a rank above that of the largest operand.
  for (const Value* input : value.graph().inputs()) rank = std::max(rank, m.fact(*input).rank());
  return rank;
}

// The activation that is applied to `result`, however it is spelled, if nothing else reads that.
// Adds its nodes to the match, and moves `result` on to theirs.
std::optional<Activation> TakeActivation(Value*& result, DType dtype, Match& m);

inline absl::Status UnknownBody(const FusedCall& call) {
  return Unsupported("the function ", call.call().op,
                     " is not one that fuse writes; lower the original model again");
}

// The matches in a call's body, one for each of its outputs, if they cover it.
template <typename Found>
absl::StatusOr<std::vector<Found>> MatchBody(const FusedCall& call, const Shapes& facts,
                                             const Pattern& core,
                                             absl::StatusOr<Found> (*grow)(Match&)) {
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
