#include <limits>

#include "ir/onnx/schemas.h"
#include "ir/support/op_list.h"
#include "onnxopt/elements.h"
#include "passes/legalize/opset.h"
#include "passes/legalize/rewrites.h"
#include "passes/prepare/normalize.h"
#include "passes/rewrite/disputes.h"

namespace onnxopt {
namespace {

// Of the rest, some overflow, cancel or round where kernels do not (Softplus, Selu, ReduceL2, most
// normalisations), some differ at an edge (Celu, Clip, DynamicQuantizeLinear), some draw other
// random numbers, and some are loops.
constexpr std::string_view kSoundBodies =
    "CastLike CenterCropPad GreaterOrEqual LessOrEqual ReduceL1 ReduceSumSquare Relu";
// Some of these take integers too, and would cast a fractional attribute to them.
constexpr std::string_view kSoundBodiesOfFloats =
    "Attention Elu Gelu HardSigmoid HardSwish LeakyRelu LogSoftmax Mish NegativeLogLikelihoodLoss "
    "ReduceLogSum RotaryEmbedding Shrink Softmax SoftmaxCrossEntropyLoss "
    "Softsign Swish ThresholdedRelu";

// Bodies serve every type, so they are full of casts that the types at hand settle.
std::optional<Value*> SettleCast(const Node& node, const Shapes& shapes, Value* operand,
                                 Draft& draft) {
  if (!node.Is("Cast") && !node.Is("CastLike") && !node.Is("Identity")) return std::nullopt;
  const DType to = shapes[*node.output()].dtype;
  if (to == DType::kUndefined || (IsFloat(to) && BitWidth(to) <= 8)) return std::nullopt;
  return shapes[*node.input(0)].dtype == to ? operand : draft.Cast(operand, to);
}

bool HasSoundBody(const Node& node, DType dtype) {
  if (IsAmong(node.op, kSoundBodies)) return !IsHalf(dtype) || !node.op.starts_with("Reduce");
  return IsAmong(node.op, kSoundBodiesOfFloats) && IsFloat(dtype) && !IsHalf(dtype);
}

// ONNX Runtime's kernel for float hides a key with the lowest number, so a row that a boolean mask
// hides whole gives no NaN.
Tensor WithFiniteMask(const Tensor& constant) {
  using Limits = std::numeric_limits<float>;
  if (constant.dtype() != DType::kFloat32 || constant.size() != 1 ||
      LoadDouble(constant.dtype(), constant.data(), 0) != -Limits::infinity()) {
    return constant;
  }
  return Tensor::Of<float>(DType::kFloat32, constant.dims(), {Limits::lowest()});
}

}  // namespace

std::optional<Draft> ExpandByFunction(const Node& node, const Shapes& shapes, int opset) {
  const Operands in(node, shapes);
  if (!HasSoundBody(node, in[0].dtype) || FindDispute(in)) return std::nullopt;
  const bool masks_finitely = node.Is("Attention") && in[0].dtype == DType::kFloat32;
  const auto expanded = ExpandFunctionOp(node, InferredInputTypes(node, shapes));
  PassContext context;
  if (!expanded.ok() || !Normalize(**expanded, context).ok()) return std::nullopt;
  const Graph& body = (*expanded)->graph();
  const absl::StatusOr<Shapes> inner = InferShapes(**expanded);
  if (!inner.ok()) return std::nullopt;

  Draft draft(node, shapes, (*expanded)->opset());
  ValueMapping mapping;
  size_t formal = 0;
  for (Value* input : draft.inputs()) {
    if (input != nullptr && formal < body.inputs().size()) mapping[body.inputs()[formal++]] = input;
  }
  for (const Value* weight : body.initializers()) {
    const Tensor& constant = *weight->initializer();
    mapping[weight] = draft.Constant(masks_finitely ? WithFiniteMask(constant) : constant);
  }
  const auto mapped = [&](absl::Span<Value* const> values) {
    std::vector<Value*> result;
    for (const Value* value : values) result.push_back(mapping[value]);
    return result;
  };
  for (const Node& member : body.nodes()) {
    if (!member.domain.empty() || !member.subgraphs().empty()) return std::nullopt;
    // Bodies compute their axes from the rank, which no provider should be left to do.
    if (member.num_outputs() == 1 && (*inner)[*member.output()].constant) {
      mapping[member.output()] = draft.Constant(*(*inner)[*member.output()].constant);
      continue;
    }
    if (const auto value = SettleCast(member, *inner, mapping[member.input(0)], draft)) {
      mapping[member.output()] = *value;
      continue;
    }
    const Node& copy = draft.AddLike(member, mapped(member.inputs()));
    for (int slot = 0; slot < copy.num_outputs(); ++slot) {
      mapping[member.output(slot)] = copy.output(slot);
    }
  }
  draft.Return(mapped(body.outputs()));

  if (draft.opset() == opset) return draft;
  const absl::StatusOr<Shapes> drafted = InferShapes(draft.model());
  if (!drafted.ok() || !MoveToOpset(draft.model(), *drafted, opset, Missing::kExpand).ok()) {
    return std::nullopt;
  }
  return draft;
}

}  // namespace onnxopt
