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

#include "onnxopt/op.h"

namespace onnxopt {

enum class FusedKind : uint8_t {
  kElementwise,  // See chains.h. Its results have one shape.
  kNorm,         // See ReadRowsCall in patterns.h, and ReadNormCall for the CPU's.
  kMatMul,       // See ReadProductCall.
  kConv,         // Likewise.
  kAttention,    // See ReadAttentionCall.
};

// "FusedElementwise", "FusedNorm", "FusedMatMul", "FusedConv", "FusedAttention".
std::string_view FusedKindName(FusedKind kind);
// Empty unless `node` is a fused call whose function exists.
std::optional<FusedKind> FusedKindOf(const Node& node);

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
  // Facts for the body, of its inputs alone.
  Shapes OperandFacts(const Shapes& outer) const;
  // With those that follow from them. `fuse` may have known more, so a kernel checks its sizes.
  Shapes Facts(const Shapes& outer) const;

 private:
  const Node* call_;
  Graph* body_;
};

// OpDef::layout, for fused calls too.
LayoutRule LayoutRuleOf(const Node& node);

// Generating a oneDNN primitive takes as long as tens of convolutions of this many products.
inline constexpr double kLeastCpuConvolutionWork = 1 << 17;

}  // namespace onnxopt

#endif  // ONNXOPT_PASSES_FUSION_FUSED_H_
