// What the matchers share.
#ifndef ONNXOPT_PASSES_FUSION_MATCH_UTIL_H_
#define ONNXOPT_PASSES_FUSION_MATCH_UTIL_H_

#include <optional>
#include <vector>

#include "onnxopt/status.h"
#include "passes/fusion/patterns.h"

namespace onnxopt {

inline bool IsFusableFloat(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

// Whether `node` exists and is an `op`.
inline bool IsOp(const Node* node, std::string_view op) { return node != nullptr && node->Is(op); }

// The input of a binary node that is not `known`.
inline Value* OtherInput(const Node& node, const Value& known) {
  return node.input(node.input(0) == &known ? 1 : 0);
}

// Whether the operand `vector` has rank one and the length of the last axis of the operand `like`.
inline bool IsVectorAlong(const Value& vector, const Value& like, const MatchScope& scope) {
  const std::optional<Shape>& shape = scope.fact(vector).shape;
  const std::optional<Shape>& whole = scope.fact(like).shape;
  return shape && shape->size() == 1 && whole && !whole->empty() && shape->back() == whole->back();
}

// The activation that is applied to `x`, however it is spelled, if nothing else reads `x`. Appends
// its nodes, of which the last writes its result.
std::optional<Activation> MatchActivation(Value& x, DType dtype, const MatchScope& scope,
                                          std::vector<Node*>& nodes);

inline absl::Status UnknownBody(const FusedCall& call) {
  return Unsupported("the function ", call.call().op,
                     " is not one that fuse writes; lower the original model again");
}

// The match of a call's whole body, tried from each of its nodes.
template <typename Match>
absl::StatusOr<Match> MatchWholeBody(const FusedCall& call, const Shapes& shapes,
                                     std::optional<Match> (*match)(Node&, const MatchScope&)) {
  const MatchScope scope(call, shapes);
  for (Node& node : call.body().nodes()) {
    std::optional<Match> found = match(node, scope);
    if (found && static_cast<int>(found->nodes.size()) == call.body().num_nodes() &&
        call.body().outputs().size() == 1 && call.OutputSlot(found->result) == 0) {
      return *std::move(found);
    }
  }
  return UnknownBody(call);
}

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_FUSION_MATCH_UTIL_H_
