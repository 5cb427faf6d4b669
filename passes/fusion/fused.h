// Fused calls: how `fuse` writes a group of nodes, and how a kernel reads one.
//
// A fused node is in the domain "onnxopt". Its operator is its kind and a number, as in
// "FusedConv_3", and names a model-local function that holds the original nodes under their
// original names, at the model's opset. Every operand, constants too, is an input of the call, and
// the call has no attributes. So the body is the only statement of what the node computes: whoever
// has no kernel for it runs the body, and strip-lowering inlines it.
#ifndef ONNXOPT_PASSES_FUSION_FUSED_H_
#define ONNXOPT_PASSES_FUSION_FUSED_H_

#include <optional>
#include <string_view>

#include "onnxopt/graph.h"

namespace onnxopt {

enum class FusedKind : uint8_t {
  // Nodes for which IsFusableElementwise holds, with one result, and Transpose nodes that read an
  // input of the call directly. Operands broadcast as the nodes say.
  kElementwise,
  kNorm,       // See ReadNormCall in patterns.h.
  kMatMul,     // See ReadProductCall.
  kConv,       // Likewise.
  kAttention,  // See ReadAttentionCall.
};

// "FusedElementwise", "FusedNorm", "FusedMatMul", "FusedConv", "FusedAttention".
std::string_view FusedKindName(FusedKind kind);
// Empty unless `node` is a fused call whose function exists.
std::optional<FusedKind> FusedKindOf(const Node& node);

// Whether each element of the one output follows from the same element of the broadcast inputs.
bool IsFusableElementwise(const Node& node);

// The body of a fused call, and how its values relate to the call's slots.
class FusedCall {
 public:
  // FusedKindOf(call) must not be empty.
  explicit FusedCall(const Node& call);

  const Node& call() const { return *call_; }
  const Graph& body() const { return *body_; }

  // These take a value of the body, or null, and give -1 when it is no such slot.
  int InputSlot(const Value* inner) const;
  int OutputSlot(const Value* inner) const;
  // The call's operand that `inner` stands for; null for a value that the body computes.
  const Value* Operand(const Value& inner) const;

 private:
  const Node* call_;
  const Graph* body_;
};

// What a GPU kernel of this project must accept of Layout::kChannelsLast, in which axis 1 of a
// tensor of rank 3 to 5 varies fastest. Weights and the inputs and outputs of graphs are row-major.
enum class LayoutRule : uint8_t {
  kRowMajorOnly,
  // Each operand and the result have any layout: Relayout, elementwise nodes, FusedElementwise,
  // and Conv and FusedConv but for their weights.
  kAny,
  // The result has the layout of the first operand: MaxPool without indices, AveragePool.
  kSame,
  // The first operand has any layout, and the result is row-major: GlobalAveragePool and
  // GlobalMaxPool, whose results have the same bytes in both.
  kReadsAny,
};
LayoutRule LayoutRuleOf(const Node& node);

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_FUSION_FUSED_H_
